"""A matmul on `mma.sync` whose half weight lies as `[in, out]`. Its input lies in the arena."""

from dataclasses import dataclass

import numpy as np
import torch

from ..expr.index import ceil_div
from ..expr.scalar import Local
from ..target import COMPUTE_WARPS, HELD_TILES, PIECES
from ..tiles import STRIP_STEP, StripTiling, is_swizzled
from ..timing import DISPATCH_US, TILE_PAIR_US
from .base import ComputeRoutine, CudaWriter, Effects, Estimate, SimulatedSm, Steps


def depth_warps(item_columns: int) -> int:
    """Warps divide a strip's columns, sixteen at a time. Where it is narrow, this many also divide the depth."""
    return max(COMPUTE_WARPS >> (ceil_div(item_columns, STRIP_STEP) - 1).bit_length(), 1)


@dataclass(frozen=True)
class StripMma(ComputeRoutine):
    """`sum(sums[:, row, column]) (+)= x[row, :] @ weight[:, column]`, with the weight popped from the ring."""

    tiling: StripTiling
    rows: int
    x: Local  # [rows, pitch]
    sums: Local  # [depth_warps, rows, item_columns]
    accumulate: bool
    has_rows: Local | None = None  # an int32: where it is zero, no tiles come

    header = "matmul/strip_mma.cuh"

    def declare_effects(self) -> Effects:
        sources = self.x, *[self.sums] * self.accumulate, *filter(None, [self.has_rows])
        return Effects(arena_reads=sources, arena_writes=(self.sums,), tiling=self.tiling)

    def duration_us(self, estimate: Estimate) -> float:
        return DISPATCH_US + TILE_PAIR_US * self.tiling.tile_count(0) / HELD_TILES

    def describe(self) -> str:
        assigns = "+=" if self.accumulate else "="
        return f"strip mma {self.sums}[{self.rows}, {self.tiling.item_columns}] {assigns} {self.x} @ tiles"

    def emit_cuda(self, cuda: CudaWriter) -> None:
        if self.has_rows:
            cuda.line(f"if (!*{cuda.pointer(self.has_rows)}) return;")
        parameters = cuda.parameters(
            type=self.x.dtype,
            item_columns=self.tiling.item_columns,
            depth=self.tiling.depth,
            tile_rows=self.tiling.tile_rows,
            pitch_bytes=self.tiling.pitch_bytes,
            swizzled=is_swizzled(self.tiling.pitch_bytes),
            depth_warps=depth_warps(self.tiling.item_columns),
            rows=self.rows,
            x_pitch_bytes=self.x.size // self.rows * self.x.dtype.itemsize,
            accumulate=self.accumulate,
        )
        x, sums = map(cuda.pointer, (self.x, self.sums))
        cuda.line(f"multiply_strip<{parameters}>(engine, ptx::shared_address({x}), {sums});")

    def simulate(self, sm: SimulatedSm) -> Steps:
        if self.has_rows and not sm.elements(self.has_rows)[0]:
            return
        tiling, columns = self.tiling, len(self.tiling.columns_of(sm.work_item))
        stored = np.empty((tiling.depth, 2 * columns), np.uint8)
        for rows in tiling.tiles():
            yield from sm.pop([stored[rows.start : rows.stop].reshape(PIECES, -1)])
        x = sm.elements(self.x).view(self.rows, -1)[:, : tiling.depth]
        sums = sm.elements(self.sums).view(-1, self.rows, tiling.item_columns)[..., :columns]
        if not self.accumulate:
            sums.zero_()
        sums[0] += x.float() @ torch.from_numpy(stored).view(self.x.dtype).float()
