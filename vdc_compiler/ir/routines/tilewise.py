"""The base of routines that work on small tensors in the arena. The compiler gives them their loads and stores."""

from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from ..expr.scalar import Local
from ..timing import DISPATCH_US, ELEMENTS_PER_US
from .base import ComputeRoutine, CudaWriter, Effects, Estimate, SimulatedSm


@dataclass(frozen=True)
class Tiles:
    """Some tiles of one tensor, dense in the arena. Half types are widened to float32 there."""

    local: Local
    shape: tuple[int, ...]  # [tile, ...]; a tensor that is the same for every tile has only one
    dtype: torch.dtype  # in global memory

    def pointer(self, cuda: CudaWriter, tile: str) -> str:
        return f"{cuda.pointer(self.local)} + {tile} * {prod(self.shape[1:]) * (self.shape[0] > 1)}"

    def tensor(self, sm: SimulatedSm) -> Tensor:
        return sm.elements(self.local).view(self.shape)


@dataclass(frozen=True)
class TileRoutine(ComputeRoutine, abstract=True):
    """What a `Tilewise` node runs. Tiling fills in `inputs` and `outputs`."""

    inputs: tuple[Tiles, ...] = field(default=(), kw_only=True)
    outputs: tuple[Tiles, ...] = field(default=(), kw_only=True)

    @property
    def tile_count(self) -> int:
        """Of one work item."""
        return self.outputs[0].shape[0]

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_harmless(self) -> bool:
        return False  # its code may take an index or a count from its inputs, unchecked

    def declare_effects(self) -> Effects:
        inputs, outputs = (tuple(tiles.local for tiles in side) for side in (self.inputs, self.outputs))
        return Effects(arena_reads=inputs, arena_writes=outputs)

    def duration_us(self, estimate: Estimate) -> float:
        return DISPATCH_US + sum(tiles.local.size for tiles in (*self.inputs, *self.outputs)) / ELEMENTS_PER_US

    def describe(self) -> str:
        inputs, outputs = (", ".join(str(tiles.local) for tiles in side) for side in (self.inputs, self.outputs))
        return f"{self.name} {outputs} = {self.tile_count} tiles of {inputs}"

    def call_on_each_tile(self, cuda: CudaWriter, function: str) -> None:
        """One warp calls it for each tile, with pointers to the inputs and then to the outputs."""
        pointers = ", ".join(tiles.pointer(cuda, "tile") for tiles in (*self.inputs, *self.outputs))
        cuda.line(f"for (int tile = warp(); tile < {self.tile_count}; tile += COMPUTE_WARPS) {function}({pointers});")
