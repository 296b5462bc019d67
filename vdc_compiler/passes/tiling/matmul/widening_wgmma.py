"""The tiling for `wgmma` with a quantized weight. The scales of a whole K split wait in the arena."""

from collections.abc import Callable, Sequence
from functools import partial
from math import gcd

from ....ir.loop import Loop
from ....ir.routines.wgmma import GROUP_COLUMNS, INSTRUCTION_ROWS, Wgmma, padded_rows
from ....ir.routines.widening_wgmma import WideningWgmma, widening_us
from ....ir.stages import Branch
from ....ir.target import CONTROL_BYTES, HELD_TILES, PIECE_BYTES, PIECES, SLOT_BYTES
from ....ir.tiles import WeightTiling
from ..task import Task
from .scales import ChunkScales
from .wgmma import STAGE_BYTES, WgmmaTiling

_STAGES = 3  # of the input. Each lasts long enough for the next to arrive.
_MIN_SLOTS = 2 * HELD_TILES


class WideningWgmmaTiling(WgmmaTiling):
    def _suits_stage(self) -> bool:
        """With no more rows than the smallest instruction has, mma is as quick."""
        if self.format.bits not in (4, 8) or self.all_rows <= INSTRUCTION_ROWS[0]:
            return False
        has_outliers = any(map(ChunkScales.of_outliers, self.stage.weights))  # which need the input in the arena
        return not has_outliers and self.max_columns >= PIECES * self._most_weights

    @property
    def max_columns(self) -> int:
        room_bytes = self.target.smem_bytes - CONTROL_BYTES - _MIN_SLOTS * SLOT_BYTES - _STAGES * STAGE_BYTES
        sums_bytes = 4 * self.rows * (self._most_weights - 1) // self._most_weights
        return min(super().max_columns, room_bytes // max(self.scales_column_bytes + sums_bytes, 1))

    def compute_us(self, branch: Branch, columns: int) -> float:
        return sum(
            widening_us(self.depth, columns, self.rows, self.group_of(weight), bool(weight.table))
            for weight in branch.weights
        )

    def _tiles(self, branch: Branch, columns: int) -> WeightTiling:
        """The longest pieces for which the tiles that a routine may hold cover its warps' columns."""
        tile_columns = GROUP_COLUMNS if columns > GROUP_COLUMNS else GROUP_COLUMNS // HELD_TILES
        piece = self.format.values_in(PIECES * PIECE_BYTES // tile_columns)
        return self.tiles(branch, columns, self.depth, piece, tile_columns)

    def _pipeline(self, tiling: WeightTiling) -> tuple[int, int]:
        """The stages divide the depth, so that none is ragged."""
        return _STAGES, gcd(padded_rows(self.rows) * self.depth * self.stage.x.dtype.itemsize, STAGE_BYTES)

    def _routines(self, task: Task, branch: Branch, columns: int, split: int) -> Sequence[Callable[..., Wgmma]]:
        fills: list[Loop] = []
        dequantizers = [self.staged_dequantizer(task, branch, weight, columns, fills) for weight in branch.weights]
        task.run_loops(fills, split)
        return [partial(WideningWgmma, dequantizer=dequantizer) for dequantizer in dequantizers]
