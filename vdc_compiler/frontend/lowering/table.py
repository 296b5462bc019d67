"""The lowering table: one small function for each ATen overload, from views to a view."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ...ir.builder import Builder
from ...ir.scalar import HALF_TYPES, Number, const
from ...ir.view import View
from ..sizes import Layout

aten = torch.ops.aten

Operand = View | Number
Lowering = Callable[..., View | tuple[View, ...]]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}


class CannotLower(Exception):
    """Its message completes the sentence "This op runs on ATen because ..."."""


@dataclass
class Context(Builder):
    hands_off: bool = False  # whether an op that we can lower may go to a library that is faster at it
    results: Any = None  # of the op being lowered: a layout, or a tuple of them

    @property
    def out(self) -> Layout:
        return self.results[0] if isinstance(self.results, tuple) else self.results

    def prefer_library(self, reason: str) -> None:
        if self.hands_off:
            raise CannotLower(reason)


def lowers(*ops: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def math_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def widened(view: View) -> View:
    return view.to(math_type(view.dtype))


def filled(value: Number, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> View:
    return View(shape, const(value, dtype))
