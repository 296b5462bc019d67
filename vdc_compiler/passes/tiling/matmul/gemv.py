"""The tiling for one row whose weight streams in memory order, which the memory delivers sooner."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import torch

from ....ir.expr.index import Index, round_up
from ....ir.expr.scalar import Local, Read, Scalar, folded
from ....ir.routines.gemv import MAX_PRELOADED_PAIRS, Gemv
from ....ir.routines.loads import LoadWeights
from ....ir.stages import Branch
from ....ir.target import COMPUTE_WARPS, GEMV_FRAGMENT_BYTES, GEMV_WARP_BYTES, HELD_TILES, PIECE_BYTES, PIECES
from ....ir.tiles import WeightTiling
from ....ir.timing import TILE_PAIR_US
from ..task import Task
from .mma import MmaTiling

_MAX_SPAN_SUMS = 1024  # of one work item: what the arena takes, the ring loses
_SPAN_US = 0.03  # to add up one span's sum across a warp


class GemvTiling(MmaTiling):
    def is_possible(self) -> bool:
        """The weight must be one run of whole pieces, and no ldmatrix may cross the end of one of its rows."""
        stage, row_bytes = self.stage, self.format.bytes_of(self.depth)
        if not (stage.x.shape[0] == stage.k_splits == 1 and self.format.is_plain_half and not self.index):
            return False
        if any(
            w.scales or w.storage.strides[0] != self.depth or w.columns * row_bytes % PIECE_BYTES for w in stage.weights
        ):
            return False
        return row_bytes % GEMV_FRAGMENT_BYTES == 0 and self.chunks == 1 and self.max_columns >= PIECES

    @property
    def span_bytes(self) -> int:
        return gcd(self.format.bytes_of(self.depth), GEMV_WARP_BYTES)

    @property
    def row_spans(self) -> int:
        return self.format.bytes_of(self.depth) // self.span_bytes

    @property
    def max_columns(self) -> int:
        return min(super().max_columns, _MAX_SPAN_SUMS) // self.row_spans

    @property
    def memory_share(self) -> float:
        return 1.0

    def compute_us(self, branch: Branch, columns: int) -> float:
        spans_per_warp = len(branch.weights) * columns * self.row_spans / COMPUTE_WARPS
        # Preloading gains time only where the ring is full before a hop is over.
        preloaded_us = MAX_PRELOADED_PAIRS * TILE_PAIR_US * self.target.high_bandwidth
        return super().compute_us(branch, columns) + _SPAN_US * spans_per_warp - preloaded_us

    def multiply(self, task: Task, branch: Branch, columns: int, split: int) -> tuple[Sequence[Local], int]:
        x, row_bytes = self.stage.x, self.format.bytes_of(self.depth)
        staged, fill = task.staged(x)
        pair_spans = HELD_TILES * PIECES * PIECE_BYTES // self.span_bytes  # the template writes a whole pair's
        sums = [task.local(torch.float32, round_up(columns * self.row_spans, pair_spans)) for _ in branch.weights]
        task.run_loops([fill])
        pieces, item_pieces = (count * row_bytes // PIECE_BYTES for count in (branch.columns, columns))
        tiling = WeightTiling(pieces, item_pieces, PIECE_BYTES, PIECE_BYTES, swizzled=self.swizzles())
        piece = self.format.values_in(PIECE_BYTES)
        for weight, its_sums in zip(branch.weights, sums, strict=True):
            task.run(LoadWeights(tiling, replace(weight.storage, shape=(pieces, piece), strides=(piece, 1))))
            task.run(Gemv(tiling, staged, its_sums, self.span_bytes))
        return sums, columns

    def total(self, sums: Local, at: Index, columns: int) -> Scalar:
        return folded("add", [Read(sums, at * self.row_spans + span) for span in range(self.row_spans)])
