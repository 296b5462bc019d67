"""Launches inside `ablated(...)` use a plan with some of the compiler's levers off."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..passes.levers import Levers

levers: ContextVar[Levers] = ContextVar("levers", default=Levers())  # noqa: B039 (it is frozen)


@contextmanager
def ablated(lever: str) -> Iterator[None]:
    token = levers.set(Levers(**{lever: False}))
    try:
        yield
    finally:
        levers.reset(token)
