"""Scatters. An accumulating one needs no atomics: each target element reduces the values that are aimed at it."""

from collections.abc import Sequence
from math import prod

import torch

from ...ir.expr.index import Index, Var, axes, fixed, flatten
from ...ir.expr.scalar import Number, Position, Scalar, apply, buffers, folded, neutral, within
from ...ir.expr.tree import substitute
from ...ir.expr.view import View
from ...ir.graph import Scatter
from .division import floored
from .indexing import Selection, advanced_selection, element_selection, is_mask, slice_selection
from .pointwise import where
from .table import Context, Operand, aten, filled, in_type, lowers, widened, with_an_axis
from .views import on_diagonal, slice_start

_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def _scatter(
    cx: Context, x: View, selection: Selection, source: Operand, reduce: str | None = None, include_self: bool = True
) -> View:
    """With `reduce`, the values aimed at one element are combined, and with `include_self` so is its old value."""
    (shape, coordinates), base = selection, with_an_axis(x)
    if 0 in shape:
        return x
    values = in_type(source, x.dtype).broadcast(shape)
    coordinates = tuple(map(within, coordinates, base.shape))
    if reduce:
        return cx.as_result(_accumulated(cx, widened(base), selection, widened(values), reduce, include_self))
    is_constant = not buffers(cx.definition(base).element)
    if is_constant and values.size == base.size and flatten(coordinates, base.shape) is flatten(axes(shape), shape):
        return cx.define(values).reshape(x.shape)  # as in `out = zeros(...)`, then `out[:, 0] = values`
    result = cx.add(base.shape, x.dtype, lambda to: Scatter(to, base, coordinates, values, cx.origin))
    return result.reshape(x.shape)


def _accumulated(cx: Context, base: View, selection: Selection, values: View, reduce: str, include_self: bool) -> View:
    op = _REDUCTIONS[reduce]
    total = _reduce_by_target(cx, op, base.shape, selection, values)
    hits = _reduce_by_target(cx, "add", base.shape, selection, filled(1, torch.int64, values.shape))

    def element(before: Scalar, total: Scalar, hits: Scalar) -> Scalar:
        total = apply(op, before, total) if include_self else total
        if reduce == "mean":
            count = (hits + int(include_self)).to(total.dtype)
            total = total / count if total.dtype.is_floating_point else floored(total, count)
        return total if include_self else apply("where", apply("eq", hits, 0), before, total)

    return cx.map(element, base, total, hits)


def _reduce_by_target(cx: Context, op: str, targets: tuple[int, ...], selection: Selection, values: View) -> View:
    """For each target element, reduces the values aimed at it. Only the axes that an index maps are searched."""
    shape, coordinates = selection
    shared = {var: axis for axis, var in enumerate(coordinates) if isinstance(var, Var)}
    searched = [var for var in axes(shape) if var not in shared]
    whole = (*targets, *(var.extent for var in searched))
    cx.allow_pairs(prod(whole))

    def term(*i: Index) -> Scalar:
        point = {var: i[axis] % var.extent for var, axis in shared.items()}
        point |= dict(zip(searched, i[len(targets) :], strict=True))
        distances = [substitute(coordinate, point) - at for coordinate, at in zip(coordinates, i, strict=False)]
        hit = folded("bitwise_and", [apply("eq", Position(distance), 0) for distance in distances])
        return apply("where", hit, substitute(values.element, point), neutral(op, values.dtype))

    return cx.reduce(op, View.of(whole, term), range(len(targets), len(whole))).reshape(targets)


@lowers(aten.index_copy.default, aten.index_reduce.default)
def index_copy(
    cx: Context, x: View, dim: int, index: View, source: View, reduce: str | None = None, include_self: bool = True
) -> View:
    selection = slice_selection(x, dim, with_an_axis(index))
    return _scatter(cx, x, selection, source.reshape(selection.shape), reduce, include_self)


@lowers(aten.index_add.default)
def index_add(cx: Context, x: View, dim: int, index: View, source: View, alpha: Number = 1) -> View:
    scaled = source if alpha == 1 else View(source.shape, widened(source).element * alpha)
    return index_copy(cx, x, dim, index, scaled, "add")


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(cx: Context, x: View, dim: int, index: View, value: Operand) -> View:
    return _scatter(cx, x, slice_selection(x, dim, with_an_axis(index), wraps=True), value)


@lowers(aten.index_put.default)
def index_put(cx: Context, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    *skipped, last = indices
    masks = last and is_mask(last) and not any(skipped) and last.shape == x.shape[len(skipped) :][: last.rank]
    if last and masks and values.size == 1 and not accumulate:
        mask = last.reshape([*last.shape, *[1] * (x.rank - len(skipped) - last.rank)])
        return where(cx, mask, values.reshape([]), x)
    selection = advanced_selection(x, indices)
    values = values.reshape(values.shape[max(values.rank - len(selection.shape), 0) :])
    return _scatter(cx, x, selection, values, "add" if accumulate else None)


@lowers(aten.put.default)
def put(cx: Context, x: View, index: View, source: View, accumulate: bool = False) -> View:
    flat = x.reshape([x.size])
    selection = advanced_selection(flat, [index])
    return cx.as_result(_scatter(cx, flat, selection, source.reshape(index.shape), "add" if accumulate else None))


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(
    cx: Context, x: View, dim: int, index: View, source: Operand, reduce: str | None = None, include_self: bool = True
) -> View:
    if not index.size:
        return x
    selection = element_selection(x, dim, index)
    values = View.of(selection.shape, with_an_axis(source).at) if isinstance(source, View) else source
    return _scatter(cx, x, selection, values, reduce, include_self)


@lowers(aten.scatter_add.default)
def scatter_add(cx: Context, x: View, dim: int, index: View, source: View) -> View:
    return scatter(cx, x, dim, index, source, "add")


@lowers(aten.slice_scatter.default)
def slice_scatter(
    cx: Context, x: View, source: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View:
    if source.shape == x.shape:
        return source.to(x.dtype)
    i, dim, first = axes(source.shape), dim % x.rank, slice_start(start, x.shape[dim])
    return _scatter(cx, x, Selection(source.shape, (*i[:dim], i[dim] * step + first, *i[dim + 1 :])), source)


@lowers(aten.select_scatter.default)
def select_scatter(cx: Context, x: View, source: View, dim: int, index: int) -> View:
    i, dim, start = axes(source.shape), dim % x.rank, slice_start(index, x.shape[dim])
    return _scatter(cx, x, Selection(source.shape, (*i[:dim], fixed(start), *i[dim:])), source)


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(cx: Context, x: View, source: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    return _scatter(cx, x, Selection(source.shape, on_diagonal(axes(source.shape), offset, dim1, dim2)), source)
