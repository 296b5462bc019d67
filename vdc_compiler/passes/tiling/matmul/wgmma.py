"""The tiling for `wgmma`. The input streams through the arena, while a work item's sums stay in registers."""

from collections.abc import Callable, Sequence

import torch

from ....ir.expr.index import ceil_div
from ....ir.expr.scalar import Local
from ....ir.routines.loads import LoadWeights
from ....ir.routines.wgmma import GROUP_COLUMNS, INSTRUCTION_ROWS, Wgmma, padded_rows, pieces_us
from ....ir.stages import Branch
from ....ir.target import MAX_WGMMA_ROWS, PIECE_BYTES, PIECES, SWIZZLE_BYTES
from ....ir.tiles import WeightTiling
from ..task import Task
from .tiling import MatmulTiling

STAGE_BYTES = 16384  # at most
_MAX_ITEM_COLUMNS = 2 * GROUP_COLUMNS
_PIECE_BYTES = PIECE_BYTES // 4  # so that a tile has more columns
_STAGES, _LONG_STAGES = 4, 3
_MIN_SMEM_BYTES = 160 * 1024  # for the input's stages and the sums, and a useful ring beside them
_MEMORY_SHARE = 0.98  # of the memory's speed, which tiles of such short pieces reach


class WgmmaTiling(MatmulTiling):
    streams_input = True

    def is_possible(self) -> bool:
        stage, target = self.stage, self.target
        divides = stage.x.shape[1] % (self.format.block_values * stage.k_splits) == 0
        whole_lines = divides and self.swizzles(self.format.bytes_of(self.depth))
        has_room = target.has_wgmma and target.smem_bytes >= _MIN_SMEM_BYTES
        return has_room and whole_lines and not self.index and self._suits_stage()

    def _suits_stage(self) -> bool:
        """It waits for signals where mma polls. That pays only if rows fill most of its smallest instruction."""
        plain = self.format.is_plain_half and not self.stage.weights[0].scales
        return plain and 2 * self.all_rows > INSTRUCTION_ROWS[0]

    @property
    def rows(self) -> int:
        return ceil_div(self.all_rows, ceil_div(self.all_rows, MAX_WGMMA_ROWS))

    @property
    def max_columns(self) -> int:
        return _MAX_ITEM_COLUMNS * min(self._most_weights, 2)

    @property
    def _most_weights(self) -> int:
        return max(len(branch.weights) for branch in self.stage.branches)

    def columns_of(self, branch: Branch, weight_rows: int) -> int:
        return min(super().columns_of(branch, weight_rows), _MAX_ITEM_COLUMNS)

    @property
    def memory_share(self) -> float:
        return _MEMORY_SHARE

    def input_bytes(self, branch: Branch) -> int:
        return len(branch.weights) * padded_rows(self.rows) * self.depth * self.stage.x.dtype.itemsize

    def compute_us(self, branch: Branch, columns: int) -> float:
        return len(branch.weights) * pieces_us(self._tiles(branch, columns), self.rows)

    def _tiles(self, branch: Branch, columns: int) -> WeightTiling:
        """Where the warpgroups divide the depth, their registers hold a longer piece. That halves their turns."""
        is_long = columns <= GROUP_COLUMNS and 2 * _PIECE_BYTES * padded_rows(self.rows) <= STAGE_BYTES
        piece_bytes = _PIECE_BYTES * (1 + is_long)
        piece, tile_columns = self.format.values_in(piece_bytes), PIECES * PIECE_BYTES // piece_bytes
        return self.tiles(branch, columns, self.depth, piece, tile_columns)

    def _pipeline(self, tiling: WeightTiling) -> tuple[int, int]:
        """How many stages the input passes through, and the bytes of each."""
        stages = _STAGES if tiling.piece_bytes == _PIECE_BYTES else _LONG_STAGES
        return stages, min(padded_rows(self.rows) * tiling.piece_bytes, STAGE_BYTES)

    def _routines(self, task: Task, branch: Branch, columns: int, split: int) -> Sequence[Callable[..., Wgmma]]:
        """What makes each weight's routine, once the task has all that it needs beside the input."""
        return [Wgmma] * len(branch.weights)

    def multiply(self, task: Task, branch: Branch, columns: int, split: int) -> tuple[Sequence[Local], int]:
        x, pitch = self.stage.x.strided, columns + 4  # padded against bank conflicts
        assert x, "fusion has put it in memory"
        tiling, routines = self._tiles(branch, columns), self._routines(task, branch, columns, split)
        stages, stage_bytes = self._pipeline(tiling)
        pipeline = task.local(torch.float32, max(stages * stage_bytes // 4, self.rows * pitch), SWIZZLE_BYTES)
        # The last weight's sums take the place of the stages, which are no longer needed by then.
        sums = [*(task.local(torch.float32, self.rows * pitch) for _ in branch.weights[:-1]), pipeline]
        for weight, its_sums, routine in zip(branch.weights, sums, routines, strict=True):
            task.run(LoadWeights(tiling, self.stored(weight, split * self.depth, self.depth)))
            task.run(routine(tiling, self.rows, x, pipeline, stages, stage_bytes, its_sums, pitch), split)
        return sums, pitch
