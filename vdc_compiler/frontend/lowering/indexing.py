"""Gathers and scatters. An index that is data is checked on the device; only `x[i]` lets it be negative."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ir.graph import Scatter
from ...ir.index import Checked, Index, axes, fixed
from ...ir.scalar import apply
from ...ir.view import View
from .table import CannotLower, Context, Operand, aten, filled, lowers

Coordinates = tuple[Index, ...]
Picks = tuple[tuple[int, ...], Coordinates]
"""The shape of a selection, and where each of its elements lies in the indexed tensor."""


def _checked(index: View, at: Sequence[Index], extent: int, wraps: bool = False) -> Index:
    value = index.at(*at).to(torch.int64)
    return Checked(apply("where", apply("lt", value, 0), value + extent, value) if wraps else value, extent)


def _advanced(x: View, indices: Sequence[View | None], wraps: bool) -> Picks:
    """NumPy's rule: the index tensors' common shape takes their place if they are adjacent, else it comes first."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise CannotLower("it is indexed by a mask")
    if not x.rank:
        raise CannotLower("it indexes a tensor with no axes")
    common = tuple(torch.broadcast_shapes(*(index.shape for index in given.values())))
    rest = [extent for axis, extent in enumerate(x.shape) if axis not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*rest[:start], *common, *rest[start:])
    i = axes(shape)
    inside, outside = i[start : start + len(common)], iter(i[:start] + i[start + len(common) :])
    return shape, tuple(
        _checked(given[axis].broadcast(common), inside, extent, wraps) if axis in given else next(outside)
        for axis, extent in enumerate(x.shape)
    )


def _along(x: View, dim: int, index: View) -> Picks:
    return _advanced(x, [None] * (dim % max(x.rank, 1)) + [index], wraps=False)


def _pointwise(x: View, dim: int, index: View) -> Picks:
    if not x.rank or index.rank != x.rank:
        raise CannotLower("it indexes with a tensor that has no axes")
    i, dim = axes(index.shape), dim % x.rank
    return index.shape, (*i[:dim], _checked(index, i, x.shape[dim]), *i[dim + 1 :])


def _gather(cx: Context, x: View, picks: Picks) -> View:
    shape, coordinates = picks
    return cx.define(View(shape, x.at(*coordinates))).reshape(cx.out.shape)


def _scatter(cx: Context, x: View, picks: Picks, source: View) -> View:
    shape, coordinates = picks
    source = source.to(x.dtype).broadcast(shape)
    return cx.add(x.shape, x.dtype, lambda result: Scatter(result, x, coordinates, source, cx.origin))


@lowers(aten.embedding.default)
def embedding(cx: Context, weight: View, indices: View, *_: Any) -> View:
    return _gather(cx, weight, _along(weight, 0, indices))


@lowers(aten.index_select.default)
def index_select(cx: Context, x: View, dim: int, index: View) -> View:
    return _gather(cx, x, _along(x, dim, index))


@lowers(aten.index.Tensor)
def index(cx: Context, x: View, indices: Sequence[View | None]) -> View:
    return _gather(cx, x, _advanced(x, indices, wraps=True))


@lowers(aten.gather.default)
def gather(cx: Context, x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    return _gather(cx, x, _pointwise(x, dim, index))


@lowers(aten.index_copy.default)
def index_copy(cx: Context, x: View, dim: int, index: View, source: View) -> View:
    picks = _along(x, dim, index.reshape([index.size]))
    return _scatter(cx, x, picks, source.reshape(picks[0]))


@lowers(aten.index_put.default)
def index_put(cx: Context, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    if accumulate:
        raise CannotLower("it accumulates, which takes atomics or a sort")
    picks = _advanced(x, indices, wraps=True)
    return _scatter(cx, x, picks, values.reshape(values.shape[max(values.rank - len(picks[0]), 0) :]))


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(cx: Context, x: View, dim: int, index: View, source: Operand) -> View:
    picks = _pointwise(x, dim, index)
    return _scatter(
        cx, x, picks, View.of(index.shape, source.at) if isinstance(source, View) else filled(source, x.dtype)
    )


@lowers(aten.slice_scatter.default)
def slice_scatter(
    cx: Context, x: View, source: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View:
    if source.shape == x.shape:
        return source.to(x.dtype)
    i, dim, first = axes(source.shape), dim % x.rank, range(x.shape[dim])[start:end].start
    return _scatter(cx, x, (source.shape, (*i[:dim], i[dim] * step + first, *i[dim + 1 :])), source)


@lowers(aten.select_scatter.default)
def select_scatter(cx: Context, x: View, source: View, dim: int, index: int) -> View:
    i, dim = axes(source.shape), dim % x.rank
    return _scatter(cx, x, (source.shape, (*i[:dim], fixed(index % x.shape[dim]), *i[dim:])), source)
