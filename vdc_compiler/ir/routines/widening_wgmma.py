"""A matmul on `wgmma` whose weight has four or eight bits, and is widened to the input's type in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..expr.index import ceil_div
from ..expr.view import View
from ..timing import L2_READ_US
from .base import CudaWriter, Effects, Estimate, SimulatedSm
from .dequantizer import Dequantizer
from .wgmma import GROUP_COLUMNS, Wgmma, padded_rows

# For 256 values of the depth. Both the turn and each warpgroup's columns take longer with more rows.
_TURN_US, _WIDENING_US, _ROW_US = 0.18, 0.38, 0.004
_READING_US = 0.16  # more for the columns, where a table or the scales of short groups are read for every few steps
_LONG_GROUP = 64


def widening_us(depth: int, columns: int, rows: int, group: int, has_table: bool) -> float:
    rows_us = _ROW_US * padded_rows(rows)
    columns_us = _WIDENING_US + rows_us + _READING_US * (has_table or group < _LONG_GROUP)
    return depth / 256 * (_TURN_US + rows_us + columns_us * ceil_div(columns, GROUP_COLUMNS))


@dataclass(frozen=True)
class WideningWgmma(Wgmma):
    dequantizer: Dequantizer

    header = "matmul/widening_wgmma.cuh"

    @property
    def depth(self) -> int:
        return self.dequantizer.format.values_in(self.tiling.depth_bytes)

    def declare_effects(self) -> Effects:
        return replace(super().declare_effects(), arena_reads=self.dequantizer.sources)

    @property
    def needs_most_registers(self) -> bool:
        return True

    def duration_us(self, estimate: Estimate) -> float:
        group, table = self.dequantizer.group, self.dequantizer.table
        return L2_READ_US + widening_us(self.depth, self.tiling.item_columns, self.rows, group, bool(table))

    def _weight_parameters(self, cuda: CudaWriter) -> dict[str, View | str | int]:
        cuda.include(self.dequantizer.format.header)
        return {**self.dequantizer.parameters, "scales_sums": False}

    def _held_tiles(self, work_item: int) -> Iterator[list[tuple[slice, slice]]]:
        return self.tiling.tile_groups(work_item)

    def _weight(self, sm: SimulatedSm, stored: np.ndarray) -> Tensor:
        dtype = self.x.buffer.dtype
        return self.dequantizer.values(sm, stored, dtype, torch.float32).to(dtype)
