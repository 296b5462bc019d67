"""Recognises a matmul's weight: its format, where it is stored, and the index that chooses it, as for experts.

Such a weight is never gathered or widened in memory. The load engine fetches it from where it lies.
"""

from functools import partial
from math import gcd

import torch

from ...ir.expr.index import affine, axes, fixed
from ...ir.expr.scalar import HALF_TYPES, Buffer, Read, as_int32, buffers
from ...ir.expr.size import planned, varies
from ...ir.expr.view import Strided, View
from ...ir.formats import Float32, Half
from ...ir.target import MAX_MMA_ROWS
from ...ir.weight import Weight, WeightIndex
from ..lowering.table import Context
from .experts import grouped, is_worth_grouping
from .quantized import Stored, quantized_readings

# An indexed matmul gives each block of rows to other SMs. Past these limits an SM would get too little work at a time,
# and scalar loops, which spread over the whole GPU, are quicker.
_MIN_MATRIX_BYTES = 4096
_MIN_ROW_BYTES = 64
_MIN_ROW_BYTES_WITHOUT_GATHER = 512  # for a plain batch of matrices, where scalar loops need no gather either
_MAX_BLOCKS = 1024
_MAX_SLENDER_BYTES = 4 << 20

MAX_LOW_RANK = 64
"""Up to this depth, one thread sums an adapter's second matmul in the epilogue of the base's."""


def is_slender(columns: int, depth: int) -> bool:
    """Like an adapter's first matrix. If it were streamed, most SMs would get no tile while a few fell behind."""
    return columns <= 64 and depth >= 1024


def ungathered(cx: Context, x: View) -> View:
    """A view of a gather's result as a view of what it gathers from."""
    while (source := cx.definition(x)) != x and isinstance(source.element, Read):
        x = source
    return x


def find_weight(cx: Context, x: View, weight: View) -> Weight | None:
    """For `x[block, row, :] @ weight[block, column, :]`, if the load engine can stream it."""
    if not weight.size or x.dtype not in (*HALF_TYPES, torch.float32):
        return None
    plain = Half() if x.dtype in HALF_TYPES else Float32()
    readings = [*(quantized_readings(cx, weight) if x.dtype in HALF_TYPES else ()), Stored(weight, plain)]
    for stored in readings:
        block = axes(weight.shape)[0]
        scales_differ = stored.scales and any(block in view.element.free for view in stored.scales.values)
        may_transpose = stored.format.is_plain_half and not stored.scales
        if indexed := _indexed(cx, ungathered(cx, stored.values), x.shape[1], may_transpose, not stored.scales):
            return Weight(indexed[0], stored.format, stored.scales, indexed[1])
        is_shared = block not in stored.values.element.free and not scales_differ
        if is_shared and (storage := _first_matrix(stored.values, may_transpose)):
            return Weight(storage, stored.format, stored.scales)
    return None


def _first_matrix(values: View, may_transpose: bool) -> Strided | None:
    matrix, (columns, depth) = View.of(values.shape[1:], partial(values.at, fixed(0))), values.shape[1:]
    layouts = [matrix]
    if may_transpose and depth % 16 == 0 and depth > MAX_LOW_RANK and not is_slender(columns, depth):
        layouts.append(matrix.permute([1, 0]))
    return matrix.strided if any(x.strided and x.strided.streams for x in layouts) else None


def _indexed(
    cx: Context, values: View, rows: int, may_transpose: bool, may_group: bool
) -> tuple[Strided, WeightIndex] | None:
    (blocks, columns, depth), itemsize, element = values.shape, values.dtype.itemsize, values.element
    if planned(blocks) > _MAX_BLOCKS or varies(rows) or not 0 < rows <= MAX_MMA_ROWS:
        return None
    if columns * depth * itemsize < _MIN_MATRIX_BYTES:
        return None
    if is_slender(columns, depth) and planned(values.size) * itemsize <= _MAX_SLENDER_BYTES:
        return None
    if not (isinstance(element, Read) and isinstance(element.source, Buffer)):
        return None
    block, *inner = axes(values.shape)
    moving = [(atom, factor) for atom, factor in element.offset.terms if atom not in inner]
    if not moving or any(factor < 0 or not atom.free <= {block} for atom, factor in moving):
        return None
    stride, shift = gcd(*(factor for _, factor in moving)), affine(moving)
    storage = _first_matrix(View(values.shape, Read(element.source, element.offset - shift)), may_transpose)
    if not storage or stride * itemsize % 16 or shift.bounds[1] // stride >= 1 << 31:
        return None
    row_bytes = (depth if storage.strides[1] == 1 else columns) * itemsize
    if row_bytes < (_MIN_ROW_BYTES if buffers(shift) else _MIN_ROW_BYTES_WITHOUT_GATHER):
        return None
    chosen = cx.define(View((blocks,), as_int32(shift // stride)))
    matrices, matrix_bytes = shift.bounds[1] // stride + 1, columns * depth * itemsize
    if may_group and rows == 1 and buffers(shift) and is_worth_grouping(planned(blocks), matrices, matrix_bytes):
        return storage, grouped(cx, chosen, matrices, stride)
    assert chosen.buffer
    return storage, WeightIndex(chosen.buffer, stride, blocks)
