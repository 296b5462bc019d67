"""A matmul on `mma.sync`, for few rows and any weight format. Its input lies in the arena."""

from dataclasses import asdict, dataclass

import numpy as np
import torch

from ..expr.index import ceil_div
from ..expr.scalar import Local
from ..formats import Lookup4
from ..target import COMPUTE_WARPS, HELD_TILES, PIECE_BYTES, PIECES
from ..tiles import WeightTiling
from ..timing import DISPATCH_US, TILE_PAIR_US
from ..transform import memories
from .base import ComputeRoutine, CudaWriter, Effects, Estimate, SimulatedSm, Steps
from .dequantizer import Dequantizer
from .digits import Digits

# A pair of 4-bit tiles takes as long as so many of halves:
_WIDENED_PAIRS = 5.7
_DIGITS_PAIRS = {128: (1.0, 0.38), 32: (1.8, 0.7)}  # by span: for the weights, and for each row
_LOOKUP_PAIRS = 0.7  # more, to look the integers up


def pairs_us(tiling: WeightTiling, pair_us: float = TILE_PAIR_US) -> float:
    """The time to multiply a work item's tiles, a pair at a time."""
    return DISPATCH_US + pair_us * ceil_div(tiling.item_columns, HELD_TILES * PIECES) * tiling.depth_pieces


def empty_weight(tiling: WeightTiling, work_item: int) -> np.ndarray:
    """Room for the bytes that a simulated work item pops."""
    return np.empty((len(tiling.columns_of(work_item)), tiling.depth_bytes), np.uint8)


@dataclass(frozen=True)
class Mma(ComputeRoutine):
    """`sums[row, column] (+)= x[row, :] @ weight[column, :]`, with the weight popped from the ring."""

    tiling: WeightTiling
    rows: int
    x: Local  # [rows, pitch]
    sums: Local | None  # [rows, item_columns]; or none, if the epilogue adds up the partials
    partials: Local  # [warp, rows, some columns]: the warps divide the depth, and their sums meet here
    accumulate: bool
    dequantizer: Dequantizer
    pairs: Local | None = None  # [byte, copy] of int32: room for a table's pairs, if the factor goes to the sums
    digits: Digits | None = None  # which has turned `x` into integers, if the weight is not to be widened
    has_rows: Local | None = None  # an int32: where it is zero, no tiles come

    header = "matmul/mma.cuh"

    def declare_effects(self) -> Effects:
        read = self.x, self.dequantizer, self.digits, self.sums if self.accumulate else None, self.has_rows
        sources = tuple(dict.fromkeys(local for local in memories(read) if isinstance(local, Local)))
        written = tuple(filter(None, (self.sums, self.partials, self.pairs)))
        return Effects(arena_reads=sources, arena_writes=written, tiling=self.tiling)

    @property
    def scales_sums(self) -> bool:
        """Whether a widened weight has only a factor, which is shared widely enough to be applied to the sums."""
        form, group = self.dequantizer.format, self.dequantizer.group
        is_shared = group % form.sweep_values == 0 or form.bytes_of(group) >= self.tiling.depth_bytes
        return bool(self.pairs) or (form.bits >= 8 and len(self.dequantizer.scales) == 1 and is_shared)

    @property
    def needs_most_registers(self) -> bool:
        return bool(self.dequantizer.scales) and self.rows > 8

    def duration_us(self, estimate: Estimate) -> float:
        if self.dequantizer.format.bits > 4:
            return pairs_us(self.tiling)
        pairs = _WIDENED_PAIRS
        if self.digits:
            weights, row = _DIGITS_PAIRS[self.digits.span]
            # Beyond eight rows, the arena has room only for shorter pieces.
            rows = self.rows * (self.tiling.piece_bytes / PIECE_BYTES if self.rows > 8 else 1)
            pairs = weights + row * rows + _LOOKUP_PAIRS * isinstance(self.dequantizer.format, Lookup4)
        return pairs_us(self.tiling, pairs * TILE_PAIR_US)

    def describe(self) -> str:
        assigns = "+=" if self.accumulate else "="
        return f"mma {self.sums or self.partials}[{self.rows}, {self.tiling.item_columns}] {assigns} {self.x} @ tiles"

    def emit_cuda(self, cuda: CudaWriter) -> None:
        if self.has_rows:
            cuda.line(f"if (!*{cuda.pointer(self.has_rows)}) return;")
        cuda.include(self.dequantizer.format.header)
        parameters = cuda.parameters(
            type=self.x.dtype,
            **asdict(self.tiling),
            rows=self.rows,
            x_pitch_bytes=self.x.size // self.rows * self.x.dtype.itemsize,
            batched=self.partials.size // (COMPUTE_WARPS * self.rows),
            accumulate=self.accumulate,
            adds_up=self.sums is not None,
            scales_sums=self.scales_sums,
            **self.dequantizer.parameters,
            **self._optional_parameters(),
        )
        x, sums, partials = (cuda.pointer(at) if at else "nullptr" for at in (self.x, self.sums, self.partials))
        accumulator = f", DigitAccumulator<{parameters}>" if self.digits else ""
        if self.pairs:
            cuda.include("matmul/table.cuh")
            accumulator = f", TableAccumulator<{parameters}>"
        cuda.line(f"Mma<{parameters}{accumulator}>{{engine, ptx::shared_address({x}), {sums}, {partials}}}.run();")

    def _optional_parameters(self) -> dict[str, int]:
        found: dict[str, int] = {}
        if self.pairs:
            found |= {"pairs_start": self.pairs.start_bytes, "pair_copies": self.pairs.size // 256}
        if digits := self.digits:
            found |= {"span": digits.span, "units_start": digits.units.start_bytes, "units_pitch": digits.units_pitch}
        return found

    def simulate(self, sm: SimulatedSm) -> Steps:
        if self.has_rows and not sm.elements(self.has_rows)[0]:
            return
        stored = empty_weight(self.tiling, sm.work_item)
        for pair in self.tiling.tile_groups(sm.work_item):
            yield from sm.pop([stored[tile] for tile in pair])
        weight = self.dequantizer.values(sm, stored, self.x.dtype, torch.bfloat16 if self.pairs else torch.float32)
        columns, depth = weight.shape
        if not (self.digits or self.scales_sums):
            weight = weight.to(self.x.dtype).float()
        x = self.digits.values(sm) if self.digits else sm.elements(self.x).view(self.rows, -1)[:, :depth].float()
        results = sm.elements(self.sums) if self.sums else sm.elements(self.partials).zero_().view(COMPUTE_WARPS, -1)[0]
        sums = results.view(self.rows, -1)[:, :columns]
        sums.copy_(x @ weight.T + (sums if self.accumulate else 0))
