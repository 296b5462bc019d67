"""Copies a weight that arrives from a pool into the staging buffer, where it waits for its matmul."""

from dataclasses import asdict, dataclass
from itertools import chain

from ..expr.index import Var
from ..expr.scalar import Buffer
from ..loop import STEP
from ..tiles import WeightTiling
from .base import Access, ComputeRoutine, CudaWriter, Effects, Estimate, SimulatedSm, Steps


@dataclass(frozen=True)
class StageWeights(ComputeRoutine):
    """Stores the rows that it pops from the ring one after another, from row number `step` of `staging` on."""

    tiling: WeightTiling
    staging: Buffer

    header = "engine/stage_weights.cuh"

    def declare_effects(self) -> Effects:
        row_bytes = self.tiling.depth_bytes
        first_row = Var(STEP, self.staging.size // row_bytes + 1)
        offset = first_row * row_bytes + Var("byte", self.tiling.columns * row_bytes)
        return Effects((Access(self.staging, offset, writes=True, exclusive=True),), tiling=self.tiling)

    @property
    def is_store(self) -> bool:
        return True

    def duration_us(self, estimate: Estimate) -> float:
        """It always keeps up with the link."""
        return 0.0

    def describe(self) -> str:
        return f"stage {self.tiling.item_columns} rows of tiles in {self.staging}"

    def emit_cuda(self, cuda: CudaWriter) -> None:
        cuda.line(f"stage_weights<{cuda.parameters(**asdict(self.tiling))}>(engine, {cuda.pointer(self.staging)});")

    def simulate(self, sm: SimulatedSm) -> Steps:
        tiling = self.tiling
        weight = sm.elements(self.staging).numpy()[sm.step * tiling.depth_bytes :][
            : tiling.columns * tiling.depth_bytes
        ]
        rows = weight.reshape(tiling.columns, -1)[sm.work_item * tiling.item_columns :][: tiling.item_columns]
        for tile in chain.from_iterable(tiling.tile_groups(sm.work_item)):
            yield from sm.pop([rows[tile]])
