"""Recognises a matmul's weight: its format, where it is stored, and the index that chooses it, as for experts.

Such a weight is never gathered or widened in memory. The load engine fetches it from where it lies.
"""

from functools import partial
from math import gcd

import torch

from ...ir.expr.index import Checked, Index, Var, affine, axes, fixed
from ...ir.expr.scalar import HALF_TYPES, Buffer, Read, apply, as_int32, buffers
from ...ir.expr.size import Extent, planned, typical, varies
from ...ir.expr.tree import rewrite, substitute
from ...ir.expr.view import Strided, View
from ...ir.formats import Float32, Half, WeightFormat
from ...ir.target import MAX_MMA_ROWS
from ...ir.tiles import STRIP_STEP
from ...ir.weight import Scales, Weight, WeightIndex
from ..lowering.table import SMALL_WORK, Context
from .experts import grouped, is_worth_grouping
from .quantized import Stored, as_quantized, ungathered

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


def find_weight(cx: Context, x: View, weight: View) -> Weight | None:
    """For `x[block, row, :] @ weight[block, column, :]`, if the load engine can stream it."""
    if not weight.size or x.dtype not in (*HALF_TYPES, torch.float32):
        return None
    plain = Half() if x.dtype in HALF_TYPES else Float32()
    quantized, block = as_quantized(cx, weight) if x.dtype in HALF_TYPES else None, axes(weight.shape)[0]
    for stored in filter(None, [quantized, Stored(weight, plain)]):
        scales_differ = stored.scales and any(block in view.element.free for view in stored.scales.views)
        if indexed := _indexed(cx, stored, x.shape[1]):
            return indexed
        is_shared = block not in stored.values.element.free and not scales_differ
        if is_shared and (storage := _first_matrix(stored.values, stored.format, x.shape[1])):
            return Weight(storage, stored.format, stored.scales, table=stored.table)
    return None


def _first_matrix(values: View, form: WeightFormat, rows: Extent) -> Strided | None:
    matrix, (columns, depth) = View.of(values.shape[1:], partial(values.at, fixed(0))), values.shape[1:]
    layouts = [matrix]
    is_adapter = is_slender(columns, depth) or (depth <= MAX_LOW_RANK and typical(rows * values.size) <= SMALL_WORK)
    if form.is_plain_half and depth % STRIP_STEP == 0 and not is_adapter:
        layouts.append(matrix.permute([1, 0]))
    return matrix.strided if any(x.strided and x.strided.streams for x in layouts) else None


def _indexed(cx: Context, stored: Stored, rows: int) -> Weight | None:
    values = ungathered(cx, stored.values)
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
    unshifted = View(values.shape, Read(element.source, element.offset - shift))
    storage = _first_matrix(unshifted, stored.format, rows)
    if not storage or stride * itemsize % 16 or shift.bounds[1] // stride >= 1 << 31:
        return None
    row_bytes = (depth if storage.strides[1] == 1 else columns) * itemsize
    if row_bytes < (_MIN_ROW_BYTES if buffers(shift) else _MIN_ROW_BYTES_WITHOUT_GATHER):
        return None
    chosen = cx.define(View((blocks,), as_int32(shift // stride)))
    matrices, matrix_bytes = shift.bounds[1] // stride + 1, columns * depth * itemsize
    if rows == 1 and buffers(shift) and is_worth_grouping(planned(blocks), matrices, matrix_bytes):
        by_matrix = stored.scales and _by_matrix(stored.scales, shift // stride, matrices)
        if by_matrix or not stored.scales:
            index = grouped(cx, chosen, matrices, stride)
            return Weight(storage, stored.format, by_matrix and _by_block(by_matrix, index), index, stored.table)
    assert chosen.buffer
    return Weight(storage, stored.format, stored.scales, WeightIndex(chosen.buffer, stride, blocks), stored.table)


def _by_matrix(scales: Scales, matrix: Index, matrices: int) -> Scales | None:
    """With a matrix in place of each block, if the scales depend on nothing else of the block."""
    free = Var("matrix", matrices)

    def by_matrix(view: View) -> View:
        element = rewrite(view.element, {matrix: free}.get)
        return View((matrices, *view.shape[1:]), substitute(element, {free: axes([matrices])[0] + 0}))

    if any(axes(scales.shape)[0] in rewrite(view.element, {matrix: free}.get).free for view in scales.views):
        return None
    return scales.mapped(by_matrix)


def _by_block(scales: Scales, index: WeightIndex) -> Scales:
    def matrix(block: Index) -> Index:
        return Checked(apply("maximum", Read(index.matrices, block), 0).to(torch.int64), scales.shape[0])

    return scales.mapped(lambda view: view.along(0, index.blocks, matrix))
