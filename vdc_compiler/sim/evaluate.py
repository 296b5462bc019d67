"""Runs a loop of scalar code at all of its points at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..ir.expr.argument import ARGUMENT
from ..ir.expr.constants import applied
from ..ir.expr.index import Affine, Checked, Given, Quotient, Remainder, Times, Var, axes
from ..ir.expr.scalar import Apply, Buffer, Cast, Const, Local, Position, Read, Reduce, Scalar
from ..ir.expr.size import Extent, Values, value_of
from ..ir.expr.tree import Expr, rewrite, walk
from ..ir.expr.view import View
from ..ir.loop import Loop
from .state import BadIndex, gather, poll, publishable

Elements = Callable[[Buffer | Local], Tensor]

_FOLDS: dict[str, Any] = {"add": torch.sum, "mul": torch.prod, "maximum": torch.amax, "minimum": torch.amin}


@dataclass(frozen=True)
class Evaluation:
    """Points lie along the first axis of every value, and a reduction's terms along the second."""

    scalars: Mapping[str, int]
    symbols: Values
    elements: Elements

    def run(self, loop: Loop) -> None:
        variables = {name: _constant(value) for name, value in self.scalars.items()}
        grid = _grid(*(self._size(axis.extent) for axis in loop.axes))
        points = {axis.name: values for axis, values in zip(loop.axes, grid, strict=True)}
        for guard in loop.guards:
            live = self._evaluate([guard.index], variables | points)[0] < self._size(guard.limit)
            if not live.any():
                return
            if not live.all():
                points = {name: values[live.expand_as(values)].reshape(-1, 1) for name, values in points.items()}
        offset, value = torch.broadcast_tensors(*self._evaluate([loop.offset, loop.value], variables | points))
        self.elements(loop.target)[_addresses(offset)] = publishable(value) if loop.target.polled else value

    def tabulate(self, view: View) -> Tensor:
        points = {axis.name: values for axis, values in zip(axes(view.shape), _grid(*view.shape), strict=True)}
        return self._evaluate([view.element], points)[0].expand(view.size, 1).reshape(view.shape)

    def _size(self, extent: Extent) -> int:
        return value_of(extent, self.symbols)

    def _evaluate(self, roots: list[Expr], variables: Mapping[str, Tensor]) -> list[Tensor]:
        values: dict[Expr, Tensor] = {}
        for expr in _in_order(*roots):
            values[expr] = self._value(expr, [values[child] for child in expr.children], variables)
        return [values[root] for root in roots]

    def _value(self, expr: Expr, args: list[Tensor], variables: Mapping[str, Tensor]) -> Tensor:
        match expr:
            case Apply():
                return applied(expr, args)
            case Cast(dtype=dtype):
                return args[0].to(dtype)
            case Read(source):
                return (poll if source.polled else gather)(self.elements(source), args[0])
            case Const():
                return _constant(expr)
            case Var(name, extent):
                return variables[name] if name in variables else torch.arange(self._size(extent)).reshape(1, -1)
            case Affine(terms, constant):
                total = _constant(constant)
                for arg, (_, factor) in sorted(zip(args, terms, strict=True), key=lambda term: term[0].numel()):
                    total = total.add(arg, alpha=factor)
                return total
            case Given(size):
                return torch.tensor([[self._size(size)]])
            case Times(size=size):
                return args[0] * self._size(size)
            case Quotient(divisor=divisor):
                return args[0] // self._size(divisor)
            case Remainder(divisor=divisor):
                return args[0] % self._size(divisor)
            case Position():
                return args[0]
            case Checked(extent=extent):
                if len(bad := args[0][(args[0] < 0) | (args[0] >= self._size(extent))]):
                    raise BadIndex(int(bad[0]))
                return args[0]
            case Reduce(op, var):
                return _FOLDS[op](args[0].expand(-1, self._size(var.extent)), dim=1, keepdim=True).to(expr.dtype)
        raise AssertionError(expr)


def apply_function(function: Scalar, values: Tensor) -> Tensor:
    """An expression in `ARGUMENT`, at each of the values."""
    source = Local(0, values.dtype, values.numel())
    each = rewrite(function, {ARGUMENT: Read(source, Var("element", source.size) + 0)}.get)
    return Evaluation({}, (), lambda _: values.flatten())._evaluate([each], {})[0].view(values.shape)


@lru_cache(maxsize=1 << 12)
def _constant(value: Const | int) -> Tensor:
    return torch.full((1, 1), value) if isinstance(value, int) else torch.full((1, 1), value.value, dtype=value.dtype)


@lru_cache(maxsize=1 << 6)
def _grid(*extents: int) -> list[Tensor]:
    """Each coordinate of every point."""
    grid = torch.meshgrid(list(map(torch.arange, extents)), indexing="ij") if extents else ()
    return [coordinates.reshape(-1, 1) for coordinates in grid]


@lru_cache(maxsize=1 << 12)
def _in_order(*roots: Expr) -> tuple[Expr, ...]:
    return tuple(walk(*roots))


def _addresses(offset: Tensor) -> Tensor:
    # torch refuses an offset that is too great, but would wrap this one.
    if offset.numel() and offset.numpy().min() < 0:
        raise IndexError(f"generated code addresses element {int(offset.min())}")
    return offset
