"""A matmul on Hopper's `wgmma`, for up to 64 rows in one pass over the weight. Its input streams from memory."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from math import nan

import numpy as np
import torch
from torch import Tensor

from ..expr.index import ceil_div
from ..expr.scalar import Local
from ..expr.view import Strided, View
from ..target import MAX_WGMMA_ROWS
from ..tiles import WeightTiling
from ..timing import L2_READ_US
from .base import Access, ComputeRoutine, CudaWriter, Effects, Estimate, SimulatedSm, Steps
from .mma import empty_weight

GROUP_COLUMNS = 64
"""Those of one warpgroup. If a work item has no more, both warpgroups take them, and divide the depth."""
INSTRUCTION_ROWS = 16, 32, MAX_WGMMA_ROWS
_TURN_US, _INPUT_BYTES_PER_US = 0.3, 64e3  # for one piece of the depth


def padded_rows(rows: int) -> int:
    """Those of the smallest instruction that takes so many."""
    return next(size for size in INSTRUCTION_ROWS if size >= rows)


def pieces_us(tiling: WeightTiling, rows: int) -> float:
    piece_us = _TURN_US + padded_rows(rows) * tiling.piece_bytes / _INPUT_BYTES_PER_US
    return tiling.depth_pieces * piece_us * ceil_div(tiling.item_columns, GROUP_COLUMNS)


@dataclass(frozen=True)
class Wgmma(ComputeRoutine):
    """`sums[row, column] = x[row, :] @ weight[column, :]`, over split number `step` of the depth."""

    tiling: WeightTiling
    rows: int
    x: Strided  # the whole input, of all work items and splits
    pipeline: Local  # the stages that `x` passes through
    stages: int
    stage_bytes: int
    sums: Local  # [rows, sums_pitch]; it may be `pipeline`
    sums_pitch: int

    header = "matmul/wgmma.cuh"

    @property
    def depth(self) -> int:
        return self.tiling.depth_bytes // self.x.buffer.dtype.itemsize

    def declare_effects(self) -> Effects:
        return Effects((Access(self.x.buffer),), arena_writes=(self.pipeline, self.sums), tiling=self.tiling)

    @property
    def needs_most_registers(self) -> bool:
        return padded_rows(self.rows) == MAX_WGMMA_ROWS

    def duration_us(self, estimate: Estimate) -> float:
        return L2_READ_US + pieces_us(self.tiling, self.rows)

    def describe(self) -> str:
        return f"wgmma {self.sums}[{self.rows}, {self.tiling.item_columns}] = {self.x.buffer} @ tiles"

    def emit_cuda(self, cuda: CudaWriter) -> None:
        x = self.x
        parameters = cuda.parameters(
            type=x.buffer.dtype,
            **asdict(self.tiling),
            rows=self.rows,
            padded_rows=padded_rows(self.rows),
            x_stride_bytes=x.strides[0] * x.buffer.dtype.itemsize,
            x_depth_bytes=self.depth * x.buffer.dtype.itemsize,
            stages=self.stages,
            stage_bytes=self.stage_bytes,
            sums_pitch=self.sums_pitch,
            **self._weight_parameters(cuda),
        )
        start, pipeline, sums = cuda.pointer(x.buffer), cuda.pointer(self.pipeline), cuda.pointer(self.sums)
        arguments = f"{start} + {x.offset}, int({cuda.size(x.shape[0])}), ptx::shared_address({pipeline}), {sums}"
        cuda.line(f"{type(self).__name__}<{parameters}>{{{{engine, {arguments}}}}}.run();")

    def _weight_parameters(self, cuda: CudaWriter) -> dict[str, View | str | int]:
        return {}

    def simulate(self, sm: SimulatedSm) -> Steps:
        """Half of the input is read before the weight and half after it, so that a race on either side shows."""
        memory, depth = sm.elements(self.x.buffer), self.depth
        x = memory.as_strided(list(map(sm.size, self.x.shape)), self.x.strides, memory.storage_offset() + self.x.offset)
        x = x[self.tiling.row_block_of(sm.work_item) * self.rows :][: self.rows, sm.step * depth :][:, :depth]
        stored, first_half = empty_weight(self.tiling, sm.work_item), x[:, : depth // 2].clone()
        for tiles in self._held_tiles(sm.work_item):
            yield from sm.pop([stored[tile] for tile in tiles])
        x, weight = torch.cat([first_half, x[:, depth // 2 :]], 1), self._weight(sm, stored)
        sm.elements(self.pipeline).fill_(nan)
        sums = sm.elements(self.sums)[: len(x) * self.sums_pitch].view(len(x), -1)
        sums[:, : len(weight)] = x.float() @ weight.float().T

    def _held_tiles(self, work_item: int) -> Iterator[list[tuple[slice, slice]]]:
        return ([tile] for tile in chain.from_iterable(self.tiling.tile_groups(work_item)))

    def _weight(self, sm: SimulatedSm, stored: np.ndarray) -> Tensor:
        return torch.from_numpy(stored).view(self.x.buffer.dtype)
