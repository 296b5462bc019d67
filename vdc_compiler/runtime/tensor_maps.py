"""Tensor maps that name no tensor, so that a kernel needs no new ones when its weights move.

A map has five dimensions: a line's bytes, a box's rows, its lines, and two that reach any address from the table's own,
modulo 2^64. Where a tile is smaller than its box, the copy starts further in. The rest is then out of bounds,
and is not read.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..ir.target import FAR_SHIFT, LINE_BYTES, TENSOR_MAP_BYTES
from ..ir.tiles import Box

Encode = Callable[[int, Sequence[int], Sequence[int], Sequence[int]], bytes]
"""Takes a tensor of bytes: its address, its shape, all strides but the first, and the shape of a copy."""


def table_of(boxes: Sequence[Box], device: torch.device, encode: Encode) -> torch.Tensor:
    table = torch.empty(len(boxes), TENSOR_MAP_BYTES, dtype=torch.uint8, device=device)
    maps = bytearray()
    for stride_bytes, rows, lines in boxes:
        shape = LINE_BYTES, rows, lines, 1 << FAR_SHIFT - 4, 1 << 64 - FAR_SHIFT
        maps += encode(table.data_ptr(), shape, (stride_bytes, LINE_BYTES, 16, 1 << FAR_SHIFT), (*shape[:3], 1, 1))
    return table.copy_(torch.from_numpy(np.frombuffer(maps, np.uint8)).view_as(table))
