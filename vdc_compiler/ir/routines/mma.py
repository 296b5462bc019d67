"""A matmul on `mma.sync`, for few rows and any weight format. Its input lies in the arena."""

from dataclasses import asdict, dataclass

import numpy as np
import torch

from ..expr.index import ceil_div
from ..expr.scalar import Local
from ..formats import WeightFormat
from ..target import COMPUTE_WARPS, HELD_TILES, PIECES
from ..tiles import WeightTiling
from ..timing import DISPATCH_US, TILE_PAIR_US
from .base import ComputeRoutine, CudaWriter, Effects, Estimate, SimulatedSm, Steps


def pairs_us(tiling: WeightTiling) -> float:
    """The time to multiply a work item's tiles, a pair at a time."""
    return DISPATCH_US + TILE_PAIR_US * ceil_div(tiling.item_columns, HELD_TILES * PIECES) * tiling.depth_pieces


def empty_weight(tiling: WeightTiling, work_item: int) -> np.ndarray:
    """Room for the bytes that a simulated work item pops."""
    return np.empty((len(tiling.columns_of(work_item)), tiling.depth_bytes), np.uint8)


@dataclass(frozen=True)
class Mma(ComputeRoutine):
    """`sums[row, column] (+)= x[row, :] @ weight[column, :]`, with the weight popped from the ring."""

    tiling: WeightTiling
    rows: int
    x: Local  # [rows, pitch]
    sums: Local  # [rows, item_columns]
    partials: Local  # [warp, rows, some columns]: the warps divide the depth, and their sums meet here
    accumulate: bool
    format: WeightFormat
    scales: tuple[Local, ...]  # the factors and perhaps the zeros, each [item_columns, pitch]
    group: int  # values along the depth that share a scale
    has_rows: Local | None = None  # an int32: where it is zero, no tiles come

    header = "matmul/mma.cuh"

    def declare_effects(self) -> Effects:
        sources = self.x, *self.scales, *[self.sums] * self.accumulate, *filter(None, [self.has_rows])
        return Effects(arena_reads=sources, arena_writes=(self.sums, self.partials), tiling=self.tiling)

    def duration_us(self, estimate: Estimate) -> float:
        return pairs_us(self.tiling)

    def describe(self) -> str:
        assigns = "+=" if self.accumulate else "="
        return f"mma {self.sums}[{self.rows}, {self.tiling.item_columns}] {assigns} {self.x} @ tiles"

    def emit_cuda(self, cuda: CudaWriter) -> None:
        if self.has_rows:
            cuda.line(f"if (!*{cuda.pointer(self.has_rows)}) return;")
        cuda.include(self.format.header)
        parameters = cuda.parameters(
            type=self.x.dtype,
            format=type(self.format).__name__,
            **asdict(self.tiling),
            rows=self.rows,
            x_pitch_bytes=self.x.size // self.rows * self.x.dtype.itemsize,
            batched=self.partials.size // (COMPUTE_WARPS * self.rows),
            accumulate=self.accumulate,
            group=self.group,
            scale_pitch=self.scales[0].size // self.tiling.item_columns if self.scales else 0,
            has_zeros=len(self.scales) > 1,
        )
        x, sums, partials, *scales = map(cuda.pointer, (self.x, self.sums, self.partials, *self.scales))
        arguments = f"ptx::shared_address({x}), {sums}, {partials}, {{{', '.join(scales)}}}"
        cuda.line(f"Mma<{parameters}>{{engine, {arguments}}}.run();")

    def simulate(self, sm: SimulatedSm) -> Steps:
        if self.has_rows and not sm.elements(self.has_rows)[0]:
            return
        stored = empty_weight(self.tiling, sm.work_item)
        for pair in self.tiling.tile_groups(sm.work_item):
            yield from sm.pop([stored[tile] for tile in pair])
        weight = self.format.widen(torch.from_numpy(stored), self.x.dtype)
        columns, depth = weight.shape
        if self.scales:
            by_group = (sm.elements(local).view(self.tiling.item_columns, -1) for local in self.scales)
            factor, *zero = (values[:columns, torch.arange(depth) // self.group] for values in by_group)
            weight = ((weight - sum(zero)) * factor).to(self.x.dtype)
        x = sm.elements(self.x).view(self.rows, -1)[:, :depth]
        sums = sm.elements(self.sums).view(self.rows, -1)[:, :columns]
        sums.copy_(x.float() @ weight.float().T + (sums if self.accumulate else 0))
