"""Matmuls: a `Matmul` node where the weight can be streamed to the tensor cores, and else scalar loops."""

from contextlib import suppress
from math import prod
from typing import Any

import torch

from ...ir.expr.index import Checked, Index, ceil_div
from ...ir.expr.scalar import HALF_TYPES, Cast, Number, Position, Scalar, apply, const, type_name
from ...ir.expr.size import Varies, bounds, is_bounded, planned, typical, varies
from ...ir.expr.view import View
from ...ir.graph import Matmul
from ...ir.target import MAX_LAUNCH_ROWS, MAX_MMA_ROWS
from ...ir.weight import Weight
from ..patterns.attention import written_attention
from ..patterns.quantized import in_stored_order
from ..patterns.weights import MAX_LOW_RANK, find_weight, is_slender
from .attention import attention_node, has_many_tokens, obstacle_to_tensor_cores
from .library import library_is_faster
from .scalar_matmul import is_transposed, scalar_matmul
from .table import SMALL_WORK, CannotLower, Context, aten, check_rows, lowers, widened


def _matmul(cx: Context, x: View, weight: View) -> View:
    """`x @ weight.mT`, not yet rounded. Both may have a leading axis of blocks."""
    rows, (columns, depth) = x.shape[-2], weight.shape[-2:]
    check_rows(*x.shape[:-1])
    if varies(columns, depth):
        return _on_scalar_loops(cx, x, weight, "its weight's size varies")
    x, weight = _before_widening(cx, x, weight)
    if x.dtype not in (*HALF_TYPES, torch.float32):
        return _on_scalar_loops(cx, x, weight, f"no matmul routine takes {type_name(x.dtype)}")
    x, weight = in_stored_order(cx, x, weight)
    blocked_x, blocked_weight = (operand.broadcast([1, *operand.shape][-3:]) for operand in (x, weight))
    if (
        not varies(rows) and rows > columns and (found := find_weight(cx, blocked_weight, blocked_x)) and found.index
    ):  # as in `W[ids] @ x`
        return _transposed(_node(cx, blocked_weight, found)).reshape([*x.shape[:-1], columns])
    if x.rank == 3 and (varies(rows) or rows > MAX_MMA_ROWS) and (result := _in_fixed_blocks(cx, x, weight)):
        return result
    found, (all_rows, _) = find_weight(cx, blocked_x, blocked_weight), bounds(prod(x.shape[:-1]))
    shares_weight = not found.index if found else x.rank == 2
    if shares_weight and depth > 1 and library_is_faster(all_rows, columns, depth, x.dtype):
        cx.prefer_library(f"cuBLAS is faster at its {all_rows}{' or more' * varies(*x.shape)} rows")
    if found:
        return _node(cx, blocked_x, found).reshape([*x.shape[:-1], columns])
    if depth > 1 and is_transposed(cx, weight):
        return _on_scalar_loops(
            cx, x, weight, "its weight lies as [in, out], and is not a half type in whole squares of 16"
        )
    small = "it is a batch of small matrices, or " * (x.rank > 2)
    return _on_scalar_loops(cx, x, weight, f"{small}its weight does not lie in [out, in] rows on 16-byte boundaries")


def _in_fixed_blocks(cx: Context, x: View, weight: View) -> View | None:
    """A batch of matrices takes a fixed number of rows for each, and at most one mma's. More rows read it again."""
    (blocks, rows, depth), columns = x.shape, weight.shape[1]
    if planned(rows) > MAX_LAUNCH_ROWS:
        return None
    block_rows = ceil_div(planned(rows), parts := ceil_div(planned(rows), MAX_MMA_ROWS))
    padded = x.padded(1, 0, parts * block_rows, const(0, x.dtype)).reshape([blocks * parts, block_rows, depth])
    found = find_weight(cx, padded, weight.along(0, blocks * parts, lambda block: block // parts))
    if not (found and found.index):
        return None
    return _node(cx, padded, found).reshape([blocks, parts * block_rows, columns]).along(1, rows, lambda row: row)


def _before_widening(cx: Context, x: View, weight: View) -> tuple[View, View]:
    """A router may cast both factors to float32. Products of halves are exact in that, so no copy need be made."""
    match [cx.definition(factor).element for factor in (x, weight)]:
        case [Cast(a, torch.float32), Cast(b, torch.float32)] if a.dtype == b.dtype and a.dtype in HALF_TYPES:
            if (stored := View(weight.shape, b).strided) and stored.streams and weight.rank == 2:
                return View(x.shape, a), View(weight.shape, b)
    return x, weight


def _node(cx: Context, x: View, weight: Weight) -> View:
    blocks, rows, depth = x.shape
    flat = x.reshape((blocks * rows, depth))
    result = cx.add((blocks * rows, weight.columns), torch.float32, lambda to: Matmul(to, flat, weight, cx.origin))
    return result.reshape((blocks, rows, weight.columns))


def _on_scalar_loops(cx: Context, x: View, weight: View, obstacle: str) -> View:
    result, (columns, depth) = scalar_matmul(cx, x, weight), map(typical, weight.shape[-2:])
    terms = typical(x.shape[-2] * weight.size)
    is_computed_matvec = x.rank > 2 and columns == 1 and cx.definition(x) != x  # a library would need it stored
    if terms > SMALL_WORK and depth > 1 and not is_computed_matvec:
        cx.prefer_library(f"{obstacle}, so cuBLAS is faster")
    is_adapter = x.rank > 2 and terms <= SMALL_WORK and (is_slender(columns, depth) or depth <= MAX_LOW_RANK)
    if depth > 1 and not is_adapter:  # for an outer product or an adapter, scalar loops are the quickest way
        cx.note_scalar_loops(result, obstacle, terms)
    return result


def _transposed(x: View) -> View:
    return x.permute([*range(x.rank - 2), -1, -2])


@lowers(aten.mm.default)
def matmul(cx: Context, a: View, b: View) -> View:
    return cx.define(_matmul(cx, a, _transposed(b)).to(cx.out.dtype))


@lowers(aten.bmm.default)
def batched_matmul(cx: Context, a: View, b: View) -> View:
    if is_bounded(*a.shape[:2]) and not varies(b.shape[2]):
        with suppress(Varies):
            found = written_attention(cx, a, b)
            if found and not obstacle_to_tensor_cores(found) and not has_many_tokens(found.query):
                return attention_node(cx, found).reshape(cx.out.shape)
    result = matmul(cx, a, b)
    cx.factors[result.buffer] = a, b
    return result


@lowers(aten.mv.default)
def matvec(cx: Context, weight: View, x: View) -> View:
    return cx.define(_matmul(cx, x.reshape([1, x.size]), weight).to(cx.out.dtype)).reshape(cx.out.shape)


@lowers(aten.dot.default, aten.vdot.default)
def dot(cx: Context, a: View, b: View) -> View:
    return cx.as_result(scalar_matmul(cx, a.reshape([1, a.size]), b.reshape([1, b.size])))


def _biased(cx: Context, total: View, bias: View, beta: Number, alpha: Number) -> View:
    def element(value: Scalar, bias: Scalar) -> Scalar:
        value = value if alpha == 1 else value * alpha
        return (value if beta == 0 else value + (bias if beta == 1 else bias * beta)).to(cx.out.dtype)

    return cx.map(element, total, widened(bias))


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(cx: Context, bias: View, a: View, b: View, beta: Number = 1, alpha: Number = 1) -> View:
    return _biased(cx, _matmul(cx, a, _transposed(b)), bias, beta, alpha)


@lowers(aten.addmv.default)
def addmv(cx: Context, bias: View, weight: View, x: View, beta: Number = 1, alpha: Number = 1) -> View:
    return _biased(cx, _matmul(cx, x.reshape([1, x.size]), weight).reshape(cx.out.shape), bias, beta, alpha)


@lowers(aten.addbmm.default)
def addbmm(cx: Context, bias: View, a: View, b: View, beta: Number = 1, alpha: Number = 1) -> View:
    (rows, columns), depth = cx.out.shape, a.shape[0] * a.shape[2]
    return addmm(cx, bias, a.permute([1, 0, 2]).reshape([rows, depth]), b.reshape([depth, columns]), beta, alpha)


@lowers(aten._grouped_mm.default)
def grouped_matmul(
    cx: Context, x: View, weights: View, offs: View | None = None, bias: View | None = None, out_dtype: Any = None
) -> View:
    """Each row takes the weight of the group whose end, in `offs`, is the first beyond it."""
    if offs is None or bias is not None or (x.rank, weights.rank) != (2, 3) or not offs.size:
        raise CannotLower("it is not groups of rows, each with one weight")
    (rows, depth), (groups, _, columns) = x.shape, weights.shape
    check_rows(rows)
    if planned(rows) > 2 * groups and planned(rows) * depth * columns > SMALL_WORK:
        cx.prefer_library(f"its {rows} rows share {groups} weights, which ATen reads once each")
    ended = View.of((rows, groups), lambda row, group: apply("le", offs.at(group).to(torch.int64), Position(row)))
    passed = cx.reduce("add", ended.to(torch.int32), [1]).reshape([rows])

    def chosen(row: Index, column: Index, k: Index) -> Scalar:
        group = apply("minimum", passed.at(row), groups - 1)  # what rows after the last group give is not defined
        return weights.at(Checked(group.to(torch.int64), groups), k, column)

    return cx.as_result(_matmul(cx, x.reshape([rows, 1, depth]), View.of((rows, columns, depth), chosen)))
