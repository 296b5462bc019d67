"""Reductions, and the softmaxes and norms that are made of them."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from ...ir.builder import LONG_ROW, ROW_CHUNK, chunked
from ...ir.expr.index import Checked, fixed, row_major, strided_offset
from ...ir.expr.scalar import Position, Scalar, apply, is_nan, math_type, neutral
from ...ir.expr.size import greater, varies
from ...ir.expr.view import View
from ..patterns.written_matmul import is_written_matmul
from .table import Context, aten, filled, lowers, widened

Dims = int | Sequence[int] | None


def _axes(x: View, dims: Dims) -> list[int]:
    """No dims means all of them."""
    given = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in given) if given and x.rank else list(range(x.rank))


def _note_maxima(cx: Context, op: str, x: View, axes: Sequence[int], result: View) -> None:
    if op == "maximum" and list(axes) == [x.rank - 1]:
        cx.maxima[result.buffer] = x


def _fold(op: str, *ops: Any) -> None:
    @lowers(*ops)
    def lower(cx: Context, x: View, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> View:
        result = cx.reduce(op, widened(x.to(cx.out.dtype)), _axes(x, dim))
        _note_maxima(cx, op, x, _axes(x, dim), result)
        if op == "add" and is_written_matmul(cx, x, _axes(x, dim)):
            cx.note_scalar_loops(result, "it is a matmul that is written as a product and a sum", x.size)
        return cx.as_result(result)


_fold("add", aten.sum.default, aten.sum.dim_IntList)
_fold("mul", aten.prod.default, aten.prod.dim_int)
_fold("maximum", aten.amax.default, aten.max.default)
_fold("minimum", aten.amin.default, aten.min.default)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(cx: Context, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    return cx.as_result(cx.reduce("maximum", x.to(torch.bool), [] if dim == [] else _axes(x, dim)))


@lowers(aten.all.default, aten.all.dim, aten.all.dims)
def all_(cx: Context, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    return cx.as_result(cx.reduce("minimum", x.to(torch.bool), [] if dim == [] else _axes(x, dim)))


def _mean(cx: Context, x: View, axes: Sequence[int], correction: float = 0) -> View:
    count = prod(x.shape[axis] for axis in axes)
    count = greater(count - int(correction), 0) if correction == int(correction) else max(count - correction, 0)
    return cx.map(lambda total: total / count, cx.reduce("add", x, axes))


def _squared(x: View) -> View:
    return View(x.shape, x.element * x.element)


@lowers(aten.mean.default, aten.mean.dim)
def mean(cx: Context, x: View, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> View:
    return cx.as_result(_mean(cx, x.to(math_type(cx.out.dtype)), _axes(x, dim)))


def _spread(finish: Callable[[Scalar], Scalar], op: Any, op_with_mean: Any) -> None:
    @lowers(op_with_mean)
    def pair(
        cx: Context, x: View, dim: Dims = None, correction: float | None = None, keepdim: bool = False
    ) -> tuple[View, View]:
        x, axes = widened(x), _axes(x, dim)
        centre = _mean(cx, x, axes)
        variance = _mean(cx, _squared(cx.map(Scalar.__sub__, x, centre)), axes, 1 if correction is None else correction)
        return cx.as_result(cx.map(finish, variance)), cx.as_result(centre)

    lowers(op)(lambda *args, **kwargs: pair(*args, **kwargs)[0])


_spread(lambda variance: variance, aten.var.correction, aten.var_mean.correction)
_spread(partial(apply, "sqrt"), aten.std.correction, aten.std_mean.correction)


def _extreme(cx: Context, op: str, x: View, dim: int | None) -> tuple[View, View]:
    """The extreme value and its first position. NaN beats every number."""
    x, axes = widened(x), _axes(x, dim)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = x.permute([*kept, *axes]).reshape([*(x.shape[axis] for axis in kept), prod(x.shape[axis] for axis in axes)])
    if varies(rows.shape[-1]) or rows.shape[-1] <= LONG_ROW:
        _note_maxima(cx, op, x, axes, best := cx.reduce(op, x, axes))
        return cx.as_result(best), cx.as_result(_first_of(cx, x, best, axes), -1)
    # Only the first chunk that holds the extreme is searched. Padding comes last, so it is never the first position.
    chunks, last = chunked(rows, ROW_CHUNK, neutral(op, x.dtype)), [len(kept)]
    chunk_bests = cx.reduce(op, chunks, [rows.rank]).reshape(chunks.shape[:-1])
    best = cx.reduce(op, chunk_bests, last)
    _note_maxima(cx, op, x, axes, best)
    chunk = _first_of(cx, chunk_bests, best, last)
    inside = View.of(
        (*rows.shape[:-1], ROW_CHUNK),
        lambda *i: chunks.at(*i[:-1], Checked(chunk.at(*i[:-1], fixed(0)), chunks.shape[-2]), i[-1]),
    )
    first = cx.map(lambda chunk, at: chunk * ROW_CHUNK + at, chunk, _first_of(cx, inside, best, last))
    return cx.as_result(best), cx.as_result(first, -1)


def _first_of(cx: Context, x: View, best: View, axes: Sequence[int]) -> View:
    extents = [x.shape[axis] for axis in axes]
    positions = View.of(x.shape, lambda *i: Position(strided_offset([i[axis] for axis in axes], row_major(extents))))

    def candidate(value: Scalar, best: Scalar, position: Scalar) -> Scalar:
        return apply("where", apply("eq", value, best) | is_nan(value), position, prod(extents))

    return cx.reduce("minimum", cx.map(candidate, x, best, positions), axes)


def _selection(op: str, position_op: Any, pair_op: Any) -> None:
    @lowers(pair_op)
    def pair(cx: Context, x: View, dim: int | None = None, keepdim: bool = False) -> tuple[View, View]:
        return _extreme(cx, op, x, dim)

    lowers(position_op)(lambda *args, **kwargs: pair(*args, **kwargs)[1])


_selection("maximum", aten.argmax.default, aten.max.dim)
_selection("minimum", aten.argmin.default, aten.min.dim)


def _softmax_terms(cx: Context, x: View, dim: int) -> tuple[View, View, View]:
    x, axes = widened(x), _axes(x, dim)
    shifted = cx.map(Scalar.__sub__, x, cx.reduce("maximum", x, axes))
    powers = cx.map(lambda value: apply("exp", value), shifted)
    return shifted, powers, cx.reduce("add", powers, axes)


@lowers(aten._softmax.default)
def softmax(cx: Context, x: View, dim: int, half_to_float: bool) -> View:
    _, powers, total = _softmax_terms(cx, x, dim)
    result = cx.map(Scalar.__truediv__, powers, total)
    if x.rank and dim % x.rank == x.rank - 1:
        cx.logits[result.buffer] = x
    return cx.as_result(result)


@lowers(aten._log_softmax.default)
def log_softmax(cx: Context, x: View, dim: int, half_to_float: bool) -> View:
    shifted, _, total = _softmax_terms(cx, x, dim)
    return cx.as_result(cx.map(lambda value, total: value - apply("log", total), shifted, total))


def _normalised(
    cx: Context, x: View, axes: Sequence[int], weight: View | None, bias: View | None, eps: float
) -> tuple[View, View]:
    scale = cx.map(lambda power: apply("rsqrt", power + eps), _mean(cx, _squared(x), axes))
    result = cx.map(
        lambda value, scale, weight: value * scale * weight, x, scale, (weight or filled(1, x.dtype)).to(x.dtype)
    )
    return cx.as_result(cx.map(Scalar.__add__, result, bias.to(x.dtype)) if bias else result), scale


@lowers(aten.native_layer_norm.default)
def layer_norm(
    cx: Context, x: View, shape: Sequence[int], weight: View | None, bias: View | None, eps: float
) -> tuple[View, ...]:
    x, axes = widened(x), range(x.rank - len(shape), x.rank)
    centre = _mean(cx, x, axes)
    result, scale = _normalised(cx, cx.map(Scalar.__sub__, x, centre), axes, weight, bias, eps)
    return result, centre.to(cx.results[1].dtype), scale.to(cx.results[2].dtype)


@lowers(aten._fused_rms_norm.default)
def rms_norm(cx: Context, x: View, shape: Sequence[int], weight: View | None, eps: float | None) -> tuple[View, ...]:
    x, axes = widened(x), range(x.rank - len(shape), x.rank)
    result, scale = _normalised(cx, x, axes, weight, None, torch.finfo(x.dtype).eps if eps is None else eps)
    return result, scale.to(cx.results[1].dtype)
