"""The tiling for `wgmma`. The input streams through the arena, while a work item's sums stay in registers."""

from collections.abc import Sequence

import torch

from ....ir.expr.index import ceil_div
from ....ir.expr.scalar import Local
from ....ir.routines.loads import LoadWeights
from ....ir.routines.wgmma import Wgmma
from ....ir.stages import Branch
from ....ir.target import COMPUTE_WARPS, MAX_WGMMA_ROWS, PIECE_BYTES, PIECES, SWIZZLE_BYTES
from ....ir.timing import L2_BYTES_PER_CYCLE
from ..task import Task
from .tiling import MatmulTiling

_MAX_ITEM_COLUMNS = 16 * COMPUTE_WARPS
_PIECE_BYTES = PIECE_BYTES // 4  # so that a tile has more columns
_STAGES, _STAGE_BYTES = 4, 16384
_MIN_SMEM_BYTES = 160 * 1024  # for the input's stages and the sums, and a useful ring beside them
_INSTRUCTION_ROWS = MAX_WGMMA_ROWS // 2, MAX_WGMMA_ROWS


class WgmmaTiling(MatmulTiling):
    streams_input = True

    def is_possible(self) -> bool:
        """It costs the whole launch its prefetch, so it must fill more than half of its smallest instruction."""
        stage, target = self.stage, self.target
        plain = self.format.is_plain_half and not self.index and not stage.weights[0].scales
        whole_lines = stage.x.shape[1] % stage.k_splits == 0 and self.swizzles(self.format.bytes_of(self.depth))
        fills_rows = 2 * self.all_rows > _INSTRUCTION_ROWS[0]
        return plain and whole_lines and fills_rows and target.has_wgmma and target.smem_bytes >= _MIN_SMEM_BYTES

    @property
    def rows(self) -> int:
        return ceil_div(self.all_rows, ceil_div(self.all_rows, MAX_WGMMA_ROWS))

    @property
    def chunks(self) -> int:
        return 1

    @property
    def max_columns(self) -> int:
        return _MAX_ITEM_COLUMNS * min(max(len(branch.weights) for branch in self.stage.branches), 2)

    def columns_of(self, branch: Branch, weight_rows: int) -> int:
        return min(super().columns_of(branch, weight_rows), _MAX_ITEM_COLUMNS)

    @property
    def memory_share(self) -> float:
        return 1.0

    def input_bytes(self, branch: Branch) -> int:
        padded_rows = next(rows for rows in _INSTRUCTION_ROWS if rows >= self.rows)
        return len(branch.weights) * padded_rows * self.depth * self.stage.x.dtype.itemsize

    def compute_us(self, branch: Branch, columns: int) -> float:
        """The tensor cores keep up with the input."""
        return self.input_bytes(branch) / (L2_BYTES_PER_CYCLE * self.target.clock_mhz)

    def multiply(self, task: Task, branch: Branch, columns: int, split: int) -> tuple[Sequence[Local], int]:
        x, pitch = self.stage.x.strided, columns + 4  # padded against bank conflicts
        assert x, "fusion has put it in memory"
        pipeline = task.local(torch.float32, max(_STAGES * _STAGE_BYTES // 4, self.rows * pitch), SWIZZLE_BYTES)
        # The last weight's sums take the place of the stages, which are no longer needed by then.
        sums = [*(task.local(torch.float32, self.rows * pitch) for _ in branch.weights[:-1]), pipeline]
        piece = self.format.values_in(_PIECE_BYTES)
        tiling = self.tiles(branch, columns, self.depth, piece, PIECES * PIECE_BYTES // _PIECE_BYTES)
        for weight, its_sums in zip(branch.weights, sums, strict=True):
            task.run(LoadWeights(tiling, self.stored(weight, split * self.depth, self.depth)))
            task.run(Wgmma(tiling, self.rows, x, pipeline, _STAGES, _STAGE_BYTES, its_sums, pitch), split)
        return sums, pitch
