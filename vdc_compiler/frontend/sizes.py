"""Symbolic sizes, made concrete. A plan is built for one value of every symbol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unknown(Exception):
    """A size or a number depends on the contents of a tensor."""


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))


def is_empty(value: object) -> bool:
    """Whether a node's value is a layout with no elements, or several of them."""
    if isinstance(value, tuple):
        return bool(value) and all(map(is_empty, value))
    return isinstance(value, Layout) and 0 in value.shape


class Symbols:
    """Where each of a graph's symbols is found among its arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._places: dict[sympy.Symbol, tuple[int, str | None, int]] = {}
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            value = node.meta.get("val")
            found: list[tuple[Any, str | None, int]] = [(value, None, 0)]
            if isinstance(value, torch.Tensor):
                found = [
                    (getattr(value, how)(axis), how, axis) for how in ("size", "stride") for axis in range(value.dim())
                ]
            for size, how, axis in found:
                if isinstance(size, SYMBOLIC) and size.node.expr.is_Symbol:
                    self._places.setdefault(size.node.expr, (position, how, axis))

    def values(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([getattr(args[at], how)(axis) if how else args[at] for at, how, axis in self._places.values()])

    def bind(self, values: Sequence[Any]) -> Sizes:
        return Sizes({symbol: sympy.sympify(value) for symbol, value in zip(self._places, values, strict=True)})


@dataclass(frozen=True)
class Sizes:
    _values: dict[sympy.Symbol, sympy.Basic]

    def concrete(self, value: Any) -> Any:
        """A node's example value with numbers for symbols, and a `Layout` for each tensor."""
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                raise Unknown
            return Layout(self.concrete(value.shape), self.concrete(value.stride()), value.dtype)
        if isinstance(value, list | tuple):
            return tuple(map(self.concrete, value))
        if not isinstance(value, SYMBOLIC):
            return value
        number = value.node.expr.xreplace(self._values)
        if number.free_symbols:
            raise Unknown
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](number)
