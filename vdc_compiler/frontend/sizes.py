"""Dynamo's symbols, as the compiler's sizes.

Dynamo gives each layer's cache a separate symbol. Symbols of like tensors whose values are equal when a plan is made
are merged, so that the layers share their code. Each call checks that those values are still equal.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from math import gcd
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions

from ..ir.expr.scalar import Layout
from ..ir.expr.size import (
    SYMBOL_RANGE,
    Extent,
    Size,
    Values,
    Varies,
    bounds,
    evaluator,
    greater,
    is_narrow,
    lesser,
    symbol,
    tree,
)

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ALIGNMENT = 16  # In elements. A plan assumes that a stride keeps its alignment, up to this, and each call checks.
_OPERATIONS: dict[Any, Any] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: greater,
    functions.Min: lesser,
}


Ranges = Mapping[int, range]
"""The values that one plan serves of some symbols, by the symbol's position among the given values."""


class Unknown(Exception):
    """A size or a number depends on the contents of a tensor."""


def is_empty(value: object) -> bool:
    """Whether a node's value is a layout with no elements, or several of them."""
    if isinstance(value, tuple):
        return bool(value) and all(map(is_empty, value))
    return isinstance(value, Layout) and 0 in value.shape


def symbols_in(values: Iterable[Any]) -> set[sympy.Symbol]:
    return {name for value in values if isinstance(value, SYMBOLIC) for name in value.node.expr.free_symbols}


class Symbols:
    """Where each of a graph's symbols is found among its arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        # The argument's position, "size" or "stride" (None if the argument is the symbol itself), and the axis.
        self.places: dict[sympy.Symbol, tuple[int, str | None, int]] = {}
        self.kinds: dict[sympy.Symbol, Hashable] = {}  # the same for one axis of tensors of one type and rank
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        for position, value in enumerate(examples):
            found: list[tuple[Any, str | None, int]] = [(value, None, 0)]
            if isinstance(value, torch.Tensor):
                found = [
                    (getattr(value, how)(axis), how, axis) for how in ("size", "stride") for axis in range(value.dim())
                ]
            for size, how, axis in found:
                if isinstance(size, SYMBOLIC) and size.node.expr.is_Symbol:
                    self.places.setdefault(size.node.expr, (position, how, axis))
                    if isinstance(value, torch.Tensor):
                        self.kinds.setdefault(size.node.expr, (value.dtype, value.dim(), how, axis))
        tensors = [value for value in examples if isinstance(value, torch.Tensor) and value.layout == torch.strided]
        in_shapes = symbols_in(n for tensor in tensors for n in tensor.shape)
        self.only_in_strides = symbols_in(n for tensor in tensors for n in tensor.stride()) - in_shapes

    def given(self, args: Sequence[Any]) -> list[Any]:
        """The value that a call with these arguments gives to each symbol."""
        return [getattr(args[at], how)(axis) if how else args[at] for at, how, axis in self.places.values()]


class _Source(NamedTuple):
    value: int
    unit: int  # its alignment
    served: range
    kind: Hashable


class Sizes:
    """What each of a graph's symbols stands for in one plan: a size that varies, or the value that it was given."""

    def __init__(
        self,
        symbols: Symbols,
        given: Sequence[Any],
        ranges: Ranges,
        joined: Collection[int] = (),
        pinned: Collection[int] = (),
    ) -> None:
        """A symbol whose given value is in `pinned`, or whose range has one value, becomes that constant.

        All whose value is in `joined` count the same rows, though Dynamo has not had to equate them.
        """
        self._given = dict(zip(symbols.places, given, strict=True))
        self.ranges = ranges
        # One entry for each of the plan's symbols: from what its merged ones have in common to a position in `given`.
        self._sources: dict[_Source, int] = {}
        self._sizes: dict[sympy.Symbol, Size] = {}
        self._constants: dict[sympy.Symbol, sympy.Basic] = {}
        for position, (name, value) in enumerate(self._given.items()):
            unit = gcd(value, _ALIGNMENT) if name in symbols.only_in_strides else 1
            served, kind = ranges.get(position, SYMBOL_RANGE), symbols.kinds.get(name)
            if value in joined:
                served, kind = next(rows for rows in ranges.values() if is_narrow(rows) and value in rows), None
            if type(value) is int and value // unit in served and len(served) > 1 and value not in pinned:
                self._sources.setdefault(source := _Source(value, unit, served, kind), position)
                self._sizes[name] = Size(symbol(list(self._sources).index(source), served)) * unit
            else:
                self._constants[name] = sympy.sympify(value)
        self._varying = [name in self._sizes for name in self._given]
        self._expected = evaluator(map(tree, self._sizes.values()))

    @property
    def count(self) -> int:
        return len(self._sources)

    def values(self, given: Sequence[Any]) -> Values | None:
        """The values of the plan's symbols in a call, or None if the plan does not serve that call.

        The caller has checked that the call has the same `ranges`.
        """
        values = tuple([given[position] // source.unit for source, position in self._sources.items()])
        sizes = iter(self._expected(values))
        expected = [next(sizes) if varies else n for varies, n in zip(self._varying, self._given.values(), strict=True)]
        return values if expected == given and all(map(SYMBOL_RANGE.__contains__, values)) else None

    @property
    def given_rows(self) -> set[int]:
        """The given values of the bounded symbols."""
        return {source.value for source in self._sources if is_narrow(source.served)}

    def given_in_examples(self, examples: Any) -> set[int]:
        """The given values that the varying sizes and strides of these example values depend on."""
        numbers = [
            (*value.shape, *value.stride())
            if isinstance(value, torch.Tensor) and value.layout == torch.strided
            else value
            for value in tree_leaves(examples)
        ]
        return {self._given[name] for name in symbols_in(tree_leaves(numbers)) if name in self._sizes}

    def of(self, value: Any) -> Any:
        """A node's example value with numbers or sizes for its symbols, and a `Layout` for each tensor."""
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                raise Unknown
            layout = Layout(self.of(value.shape), self.of(value.stride()), value.dtype)
            if any(isinstance(n, Size) and bounds(n)[0] < 1 for n in (*layout.shape, *layout.strides)):
                raise Varies  # The tensor might be empty.
            return layout
        if isinstance(value, list | tuple):
            return tuple(map(self.of, value))
        if not isinstance(value, SYMBOLIC):
            return value
        number = sympy.sympify(value.node.expr.xreplace(self._constants))
        if not number.free_symbols:
            return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](number)
        if not number.free_symbols <= self._sizes.keys():
            raise Unknown
        if not isinstance(value, torch.SymInt):
            raise Varies
        return self._size(number)

    def _size(self, expr: sympy.Expr) -> Extent:
        if expr.is_Integer or expr.is_Symbol:
            return int(expr) if expr.is_Integer else self._sizes[expr]
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return reduce(operator.mul, [self._size(expr.base)] * int(expr.exp))
        if type(expr) not in _OPERATIONS:
            raise Varies
        return reduce(_OPERATIONS[type(expr)], map(self._size, expr.args))
