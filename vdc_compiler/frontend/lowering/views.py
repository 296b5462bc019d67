"""Views, copies, constants and concatenation: ops that move elements and compute nothing."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from ...ir.expr.index import Division, Index, axes
from ...ir.expr.scalar import Number, Position, const, within
from ...ir.expr.size import Extent, greater, varies
from ...ir.expr.tree import walk
from ...ir.expr.view import View
from ...ir.graph import Scatter
from .table import CannotLower, Context, aten, filled, lowers

_MAX_DIVISIONS = 8


@lowers(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default)
@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def reshape(cx: Context, x: View, *_: Any) -> View:
    return x.reshape(cx.out.shape)


@lowers(aten.alias.default, aten.detach.default)
def alias(cx: Context, x: View) -> View:
    return x


@lowers(aten.clone.default, aten.lift_fresh_copy.default)
def clone(cx: Context, x: View, memory_format: Any = None) -> View:
    """A copy is normally elided. It is made after a chain of views whose index arithmetic has grown too long."""
    tangled = sum(isinstance(expr, Division) for expr in walk(x.element)) > _MAX_DIVISIONS
    return cx.define(x) if tangled else x


@lowers(aten.expand.default)
def expand(cx: Context, x: View, size: Any, implicit: bool = False) -> View:
    return x.broadcast(cx.out.shape)


@lowers(aten.permute.default)
def permute(cx: Context, x: View, dims: Sequence[int]) -> View:
    return x.permute(dims)


@lowers(aten.transpose.int, aten.t.default)
def transpose(cx: Context, x: View, dim0: int = 0, dim1: int = -1) -> View:
    order = list(range(x.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order)


def _sliced(x: View, dim: int, start: Extent, extent: Extent, step: int = 1) -> View:
    return x.along(dim % x.rank, extent, lambda i: within(i * step + start, x.shape[dim]) if extent != 0 else i)


def slice_start(start: Extent | None, length: Extent) -> Extent:
    """The first position of a slice that is not empty."""
    return 0 if start is None else greater(start + length, 0) if start < 0 else start


@lowers(aten.slice.Tensor)
def slice_(cx: Context, x: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> View:
    return _sliced(x, dim, slice_start(start, x.shape[dim]), cx.out.shape[dim], int(step))


@lowers(aten.select.int)
def select(cx: Context, x: View, dim: int, index: int) -> View:
    start = slice_start(index, x.shape[dim])
    return _sliced(x, dim, start, 1).reshape(cx.out.shape)


@lowers(aten.split.Tensor, aten.split_with_sizes.default)
def split(cx: Context, x: View, sizes: Any, dim: int = 0) -> tuple[View, ...]:
    ends = [0, *accumulate(piece.shape[dim] for piece in cx.results)]
    return tuple(_sliced(x, dim, start, end - start) for start, end in pairwise(ends))


@lowers(aten.unbind.int)
def unbind(cx: Context, x: View, dim: int = 0) -> tuple[View, ...]:
    return tuple(select(cx, x, dim, index) for index in range(x.shape[dim]))


@lowers(aten.unfold.default)
def unfold(cx: Context, x: View, dim: int, size: int, step: int) -> View:
    if not x.rank:
        return x.reshape(cx.out.shape)
    dim %= x.rank
    return View.of(cx.out.shape, lambda *i: x.at(*i[:dim], i[dim] * step + i[-1], *i[dim + 1 : -1]))


def on_diagonal(i: Sequence[Index], offset: int, dim1: int, dim2: int) -> tuple[Index, ...]:
    """Where an element of a diagonal lies in the whole."""
    rank, others = len(i) + 1, iter(i)
    crossing = {dim1 % rank: i[-1] + max(-offset, 0), dim2 % rank: i[-1] + max(offset, 0)}
    return tuple(crossing[axis] if axis in crossing else next(others) for axis in range(rank))


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(cx: Context, x: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    return View.of(cx.out.shape, lambda *i: x.at(*on_diagonal(i, offset, dim1, dim2)))


@lowers(operator.getitem)
def getitem(cx: Context, views: Sequence[View], index: int) -> View:
    return views[index]


@lowers(aten.flip.default)
def flip(cx: Context, x: View, dims: Sequence[int]) -> View:
    for dim in dims if x.rank else ():
        x = _sliced(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers(aten.roll.default)
def roll(cx: Context, x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> View:
    def rolled(x: View, shift: int, dim: int) -> View:
        return x.along(dim % x.rank, x.shape[dim], lambda i: (i + -shift % x.shape[dim]) % x.shape[dim])

    if not dims:
        return rolled(x.reshape([x.size]), shifts[0], 0).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = rolled(x, shift, dim)
    return x


@lowers(aten.repeat.default)
def repeat(cx: Context, x: View, repeats: Sequence[int]) -> View:
    def element(*i: Any) -> Any:
        return x.at(*(index % extent for index, extent in zip(i[len(i) - x.rank :], x.shape, strict=True)))

    return View.of(cx.out.shape, element)


@lowers(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def to_copy(cx: Context, x: View, *_: Any, **__: Any) -> View:
    return x if x.dtype == cx.out.dtype else cx.define(x.to(cx.out.dtype))


@lowers(aten.copy.default)
def copy(cx: Context, x: View, source: View, non_blocking: bool = False) -> View:
    return to_copy(cx, source).broadcast(x.shape)


@lowers(aten.fill.Tensor)
def fill(cx: Context, x: View, value: View) -> View:
    return copy(cx, x, value)


@lowers(aten.cat.default)
def cat(cx: Context, pieces: Sequence[View], dim: int = 0) -> View:
    pieces = [piece for piece in pieces if piece.size]
    if len(pieces) == 1:
        return to_copy(cx, pieces[0])
    left, right = cat(cx, pieces[: len(pieces) // 2], dim), cat(cx, pieces[len(pieces) // 2 :], dim)
    dim %= left.rank
    right = right.broadcast((*left.shape[:dim], right.shape[dim], *left.shape[dim + 1 :]))  # in the same symbols
    extent = left.shape[dim] + right.shape[dim]
    if varies(left.shape[dim]):  # a cache grows: its old rows need not wait for the new ones
        i, base = axes(right.shape), left.shifted(dim, 0, extent)
        at = (*i[:dim], i[dim] + left.shape[dim], *i[dim + 1 :])
        result = cx.add(base.shape, base.dtype, lambda to: Scatter(to, base, at, right, cx.origin))
    else:
        result = cx.define(left.padded(dim, 0, extent, right.shifted(dim, left.shape[dim], extent).element))
    if dim == left.rank - 1:
        cx.joined[result.buffer] = left, right
    return result


@lowers(aten.stack.default)
def stack(cx: Context, pieces: Sequence[View], dim: int = 0) -> View:
    shape = list(cx.out.shape)
    shape[dim] = 1
    return cat(cx, [piece.reshape(shape) for piece in pieces], dim)


@lowers(aten.constant_pad_nd.default)
def constant_pad(cx: Context, x: View, pad: Sequence[int], value: Number = 0) -> View:
    for axis, before in zip(reversed(range(x.rank)), pad[::2], strict=False):
        x = x.padded(axis, before, cx.out.shape[axis], const(value, x.dtype))
    return cx.define(x)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(cx: Context, *bounds: Number, **_: Any) -> View:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if isinstance(start, Extent) and isinstance(step, Extent):
        return View.of(cx.out.shape, lambda i: Position(i * step + start).to(cx.out.dtype))
    if not cx.out.dtype.is_floating_point:
        raise CannotLower("it makes integers from bounds that are not")
    return View.of(cx.out.shape, lambda i: (Position(i).to(torch.float64) * step + start).to(cx.out.dtype))


@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
@lowers(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
def zeros(cx: Context, *_: Any, **__: Any) -> View:
    return filled(0, cx.out.dtype, cx.out.shape)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(cx: Context, *_: Any, **__: Any) -> View:
    return filled(1, cx.out.dtype, cx.out.shape)


@lowers(aten.full.default, aten.full_like.default, aten.new_full.default, aten.fill.Scalar, aten.scalar_tensor.default)
def full(cx: Context, *args: Any, **_: Any) -> View:
    return filled(args[-1], cx.out.dtype, cx.out.shape)
