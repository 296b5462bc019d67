"""What the bytes of a weight's tiles mean to the matmul that pops them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..expr.scalar import Local
from ..expr.view import View
from ..formats import WeightFormat
from ..transform import memories
from .base import SimulatedSm


@dataclass(frozen=True)
class Dequantizer:
    """Its scales and its table lie in the arena."""

    format: WeightFormat
    group: int  # values along the depth that share their scales
    scales: tuple[View, ...] = ()  # the factor and perhaps the offset, each `[column, group]`
    table: View | None = None  # what each stored value stands for

    @property
    def sources(self) -> tuple[Local, ...]:
        return tuple(dict.fromkeys(x for x in memories((self.scales, self.table)) if isinstance(x, Local)))

    @property
    def parameters(self) -> dict[str, View | str | int]:
        """As the templates of `formats/` take them."""
        return {
            "format": self.format.c_type,
            "group": self.group,
            "scales": len(self.scales),
            "has_table": bool(self.table),
            **dict(zip(("factor", "offset"), self.scales, strict=False)),
            **({"table": self.table} if self.table else {}),
        }

    def values(self, sm: SimulatedSm, stored: np.ndarray, dtype: torch.dtype, table_type: torch.dtype) -> Tensor:
        """In float32, for an input of `dtype`. A table's entries are first rounded to `table_type`."""
        weight = self.format.widen(torch.from_numpy(stored), dtype)
        columns, depth = weight.shape
        if self.table:
            weight = sm.tabulate(self.table).to(table_type).float()[weight.int()]
        if self.scales:
            factor, *offset = (sm.tabulate(x)[:columns, torch.arange(depth) // self.group] for x in self.scales)
            weight = (weight.double() * factor + sum(offset)).float()
        return weight
