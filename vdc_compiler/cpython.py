"""Tracing and planning make millions of objects on a deep stack. This spares them what CPython charges for both."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def on_a_roomy_stack(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """CPython maps 16 KB for frames at a time, and unmaps them on return, which tracing does some 200,000 times.

    This function's frame is huge, so it gets a chunk with as much room again for the frames that follow.
    """
    return function(*args, **kwargs)


on_a_roomy_stack.__code__ = on_a_roomy_stack.__code__.replace(co_stacksize=1 << 16)


def compiler_work(function: Callable[P, R]) -> Callable[P, R]:
    """Runs on a roomy stack, with the collector paused: it would walk the whole heap many times, to free little."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if pauses := gc.isenabled():  # or else it is for the program, or another call, to resume it
            gc.disable()
        try:
            return on_a_roomy_stack(function, *args, **kwargs)
        finally:
            if pauses:
                gc.enable()

    return call
