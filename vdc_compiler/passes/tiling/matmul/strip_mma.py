"""The tiling for weights that lie as `[in, out]`. A work item streams a strip of their columns."""

from collections.abc import Sequence

import torch

from ....ir.expr.index import Index
from ....ir.expr.scalar import Local, Read, Scalar, folded
from ....ir.expr.view import Strided
from ....ir.routines.loads import LoadStrip
from ....ir.routines.strip_mma import StripMma, depth_warps
from ....ir.stages import Branch
from ....ir.tiles import STRIP_STEP, StripTiling
from ....ir.timing import SHORT_COPY_SHARE
from ..task import Task
from .mma import MmaTiling

_MAX_STRIP_COLUMNS = 240  # The widest of which a slot holds 32 rows.


class StripMmaTiling(MmaTiling):
    takes_transposed = True

    @property
    def max_columns(self) -> int:
        return min(super().max_columns, _MAX_STRIP_COLUMNS)

    def columns_of(self, branch: Branch, weight_rows: int) -> int:
        return STRIP_STEP * max(weight_rows // STRIP_STEP // len(branch.weights), 1)

    @property
    def memory_share(self) -> float:
        return 1 if self.has_tensor_maps else SHORT_COPY_SHARE

    def multiply(self, task: Task, branch: Branch, columns: int, split: int) -> tuple[Sequence[Local], int]:
        staged, has_rows, fills = self.staged_input(task, branch, columns)
        prologue = task.prepare(fills)
        sums = [task.local(torch.float32, depth_warps(columns) * self.rows * columns) for _ in branch.weights]
        for number, depth, step in self.filled_chunks(task, fills, prologue, split):
            tiling = StripTiling(branch.columns, columns, depth, self.has_tensor_maps)
            first = split * self.depth + number * self.chunk
            for weight, its_sums in zip(branch.weights, sums, strict=True):
                whole, stride = weight.storage, weight.storage.strides[1]
                rows = Strided(whole.buffer, (depth, branch.columns), (stride, 1), whole.offset + first * stride)
                task.run(LoadStrip(tiling, rows, self.load_index))
                task.run(StripMma(tiling, self.rows, staged, its_sums, number > 0, has_rows), step)
        return sums, columns

    def total(self, sums: Local, at: Index, columns: int) -> Scalar:
        return folded("add", [Read(sums, at + first) for first in range(0, sums.size, self.rows * columns)])
