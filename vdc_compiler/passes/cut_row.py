"""Products of one row, whose weights stream in the order in which they lie. A quick memory gives that sooner."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch

from ..ir.index import Index, axes
from ..ir.routines import Dot, LoadWeights, Loop, Panel
from ..ir.scalar import HALF_TYPES, Local, Read, Scalar, folded
from ..ir.stages import Branch, ProductStage
from ..ir.target import PIECE_BYTES, SEGMENT_BYTES, Target
from .cut_narrow import NarrowCut
from .product_cut import Sums
from .script import Script

_SEGMENT_SUMS = 1024  # of one part: what the arena takes, the ring loses


class RowCut(NarrowCut):
    @staticmethod
    def of(stage: ProductStage, target: Target) -> RowCut | None:
        cut, (rows, depth), dtype = RowCut(stage, 1, target), stage.x.shape, stage.x.dtype
        if not (target.quick_memory and rows == 1 and dtype in HALF_TYPES) or stage.picks:
            return None
        weights = [weight for branch in stage.branches for _, weight in branch.weights]
        dense = all(own.strides[0] == depth and own.buffer.dtype == dtype for own in weights)
        plain = dense and not any(branch.scales for branch in stage.branches)
        return cut if plain and depth * dtype.itemsize % SEGMENT_BYTES == 0 and cut.chunks == 1 else None

    @property
    def segments(self) -> int:
        return self.depth * self.weight_type.itemsize // SEGMENT_BYTES

    def most_columns(self, branches: Collection[Branch]) -> int:
        return min(super().most_columns(branches), _SEGMENT_SUMS) // self.segments

    def multiply(self, script: Script, branch: Branch, share: int, split: int) -> Sums:
        x, piece = self.stage.x, PIECE_BYTES // self.weight_type.itemsize
        staged, (row, at) = script.local(x.dtype, self.depth), axes(x.shape)
        sums = {name: script.local(torch.float32, share * self.segments) for name, _ in branch.weights}
        script.run_loops([Loop(staged, (row, at), at + 0, x.element)])
        pieces = self.depth // piece
        panel = Panel(branch.columns * pieces, share * pieces, PIECE_BYTES, PIECE_BYTES)
        for name, weight in branch.weights:
            script.run(LoadWeights(panel, replace(weight, shape=(panel.columns, piece), strides=(piece, 1)), None))
            script.run(Dot(panel, staged, sums[name]))
        return sums, share

    def total(self, sums: Local, at: Index) -> Scalar:
        return folded("add", [Read(sums, at * self.segments + segment) for segment in range(self.segments)])
