"""Chooses attention's blocks of keys and of query rows, and how many KV splits a request may have."""

from ...ir.expr.index import ceil_div, round_up
from ...ir.expr.size import capacity, planned, typical
from ...ir.expr.view import View
from ...ir.graph import Attention
from ...ir.routines.attend import MAX_QUERY_REGISTERS, SLICE_ROWS, Attend, key_block_us, merge_rounds
from ...ir.target import COMPUTE_THREADS, HELD_TILES, MAX_PIECE_KEYS, PIECE_BYTES, PIECES, SLOT_BYTES, Target
from ...ir.tiles import KvTiling
from ...ir.timing import L2_READ_US, MERGE_US

_BLOCK_ROWS = 8, 16, 32, 64, 128
_MMA_ROWS = 16
_MAX_SUMS, _MAX_SCORES = 64, 32  # in the registers of a thread
_ROWS_SMEM = 0.4  # the most of shared memory that a block's queries, scores and new KV rows may take
_MIN_SLOTS = HELD_TILES + 1  # that they must leave to the ring
SHORTEST_SPLIT = 2  # blocks, while the splits are few
_MIN_SPLIT_BLOCKS = 3  # With many splits, shorter ones take longer to merge than the blocks that they save.


def kv_tiling(node: Attention, target: Target) -> KvTiling:
    """All rows share one pass over the keys if they fit, unless there are SMs to spare for a block of each sixteen.

    There are if those blocks keep all their splits, or if the shared pass would leave half of the SMs idle.
    """
    tilings = [_tiling(node, rows, target) for rows in _BLOCK_ROWS]
    fitting = [tiling for tiling in tilings if _fits(node, tiling, target)] or tilings[:1]
    narrow = [tiling for tiling in fitting if tiling.block_rows <= _MMA_ROWS][-1]
    splits = _worthwhile_splits(node, narrow.block_keys, narrow.whole_blocks)
    wide = min(fitting[fitting.index(narrow) :], key=lambda tiling: tiling.row_blocks)
    narrow_items, wide_items = (tiling.requests * tiling.items_per_split for tiling in (narrow, wide))
    leaves_half_idle = max(2 * wide_items * wide.splits, narrow_items) <= target.sms
    return narrow if narrow_items * splits <= target.sms or leaves_half_idle else wide


def _tiling(node: Attention, block_rows: int, target: Target) -> KvTiling:
    heads, (requests, query_heads, tokens) = node.key.shape[1], map(planned, node.query.shape[:3])
    rows = query_heads // heads * tokens
    row_blocks = ceil_div(rows, block_rows)
    row_bytes = node.key.shape[3] * node.key.dtype.itemsize, node.value.shape[3] * node.value.dtype.itemsize
    piece_keys = min(
        PIECE_BYTES // max(row_bytes) // 2 * 2, MAX_PIECE_KEYS, _MAX_SCORES * COMPUTE_THREADS // (PIECES * block_rows)
    )
    even_keys = 1 << piece_keys.bit_length() - 1  # so that a block divides a page
    in_one_page = bool(node.pages and node.pages.keys >= PIECES * even_keys and _has_adjacent_rows(node.key))
    piece_keys = even_keys if in_one_page else piece_keys

    whole_blocks = SHORTEST_SPLIT + _blocks_in_a_merge(min(rows, block_rows), node.result_size)
    worthwhile = _worthwhile_splits(node, PIECES * piece_keys, whole_blocks)
    splits = max(min(target.sms // (requests * heads * row_blocks), worthwhile), 1)
    slices = ceil_div(min(rows, block_rows), SLICE_ROWS)
    slices = slices if _MMA_ROWS // SLICE_ROWS < slices <= splits else 1
    return KvTiling(
        heads, row_blocks, block_rows, row_bytes, piece_keys, _MIN_SPLIT_BLOCKS, whole_blocks, slices, in_one_page,
        requests, splits, typical(node.keys),
    )  # fmt: skip


def _blocks_in_a_merge(rows: int, size: int) -> int:
    """How many an SM could take in the time of one. Where a merge has many rounds, three splits share them."""
    rounds = merge_rounds(rows, size)
    merge_us = MERGE_US + L2_READ_US * (min(rounds, 1 + ceil_div(rounds, 3)) - 1)
    return int(merge_us / key_block_us(rows))


def _worthwhile_splits(node: Attention, block_keys: int, whole_blocks: int) -> int:
    """Of a request whose every key is live."""
    blocks = ceil_div(capacity(node.keys), block_keys)
    return ceil_div(blocks, _MIN_SPLIT_BLOCKS) if blocks > whole_blocks else 1


def _fits(node: Attention, tiling: KvTiling, target: Target) -> bool:
    rows, size = tiling.block_rows, node.query.shape[3]
    arena_bytes = 2 * rows * size + Attend.work_bytes(rows, size, tiling)
    if new := node.new_rows:
        requests = 1 + tiling.requests * bool(new.shared)
        arena_bytes += requests * planned(new.key.shape[2]) * sum(tiling.row_bytes)
    return (
        rows * round_up(node.result_size, 64) <= _MAX_SUMS * COMPUTE_THREADS
        and rows * size // 2 <= MAX_QUERY_REGISTERS * COMPUTE_THREADS
        and arena_bytes <= min(_ROWS_SMEM * target.smem_bytes, target.smem_bytes - _MIN_SLOTS * SLOT_BYTES)
    )


def _has_adjacent_rows(x: View) -> bool:
    return bool(x.strided and x.strided.strides[2] == x.shape[3])
