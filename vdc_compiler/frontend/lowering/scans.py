"""Cumulative ops. Each element combines a reduction of its chunk's prefix with a scan of the earlier chunks."""

from functools import partial
from typing import Any

import torch

from ...ir.builder import chunked
from ...ir.expr.scalar import Position, Scalar, apply, is_nan, neutral
from ...ir.expr.size import planned
from ...ir.expr.view import View
from .table import Context, aten, from_rows, lowers, rows_of, widened

_CHUNK = 32  # one element for each lane of a warp
_DIRECT_PAIRS = 1 << 18  # Up to this many terms, reducing each prefix whole costs less than chunks' two extra stages.


def _scan(cx: Context, op: str, rows: View) -> View:
    cx.allow_pairs(rows.size * min(planned(rows.shape[-1]), _CHUNK))
    last, length, identity = rows.rank - 1, rows.shape[-1], neutral(op, rows.dtype)
    if planned(length) <= _CHUNK or planned(rows.size * length) <= _DIRECT_PAIRS:
        terms = View.of(
            (*rows.shape, length),
            lambda *i: apply("where", apply("le", Position(i[-1] - i[-2]), 0), rows.at(*i[:-2], i[-1]), identity),
        )
        return cx.reduce(op, terms, [rows.rank]).reshape(rows.shape)
    chunks = chunked(rows, _CHUNK, identity)
    totals = cx.reduce(op, chunks, [rows.rank]).reshape(chunks.shape[:-1])
    before = _scan(cx, op, totals).padded(last, 1, totals.shape[-1], identity).reshape([*totals.shape, 1])
    whole = cx.map(partial(apply, op), before, _scan(cx, op, chunks))
    return whole.reshape([*rows.shape[:-1], totals.shape[-1] * _CHUNK]).along(last, length, lambda i: i)


def _cumulative_total(op: str, aten_op: Any) -> None:
    @lowers(aten_op)
    def lower(cx: Context, x: View, dim: int, dtype: torch.dtype | None = None) -> View:
        terms = widened(x.to(cx.out.dtype))
        if op == "mul" and terms.dtype.is_floating_point:  # a chunk's product may overflow where no prefix does
            terms = terms.to(torch.float64)
        return cx.as_result(from_rows(_scan(cx, op, rows_of(terms, dim)), dim))


def _cumulative_extreme(op: str, aten_op: Any) -> None:
    @lowers(aten_op)
    def lower(cx: Context, x: View, dim: int) -> tuple[View, View]:
        """As in eager, the index is that of the last of equal extremes, or of the last NaN."""

        def candidate(value: Scalar, best: Scalar, position: Scalar) -> Scalar:
            return apply("where", apply("eq", value, best) | is_nan(value), position, 0)

        rows = rows_of(widened(x), dim)
        best = _scan(cx, op, rows)
        last = _scan(cx, "maximum", cx.map(candidate, rows, best, View.of(rows.shape[-1:], Position)))
        return cx.as_result(from_rows(best, dim)), cx.as_result(from_rows(last, dim), 1)


_cumulative_total("add", aten.cumsum.default)
_cumulative_total("mul", aten.cumprod.default)
_cumulative_extreme("maximum", aten.cummax.default)
_cumulative_extreme("minimum", aten.cummin.default)
