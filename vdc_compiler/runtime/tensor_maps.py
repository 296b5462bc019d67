"""Tensor maps that name no tensor, so that a kernel needs no new ones when its weights move.

A map has five dimensions: a box's runs, its two loops, and two that reach any address from the table's own, modulo
2^64. Where a tile is smaller than its box, the copy starts further in, and the rest is out of bounds.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..ir.target import FAR_SHIFT, TENSOR_MAP_BYTES
from ..ir.tiles import Box, is_swizzled

Encode = Callable[[int, Sequence[int], Sequence[int], Sequence[int], int], bytes]
"""Takes the arguments of `driver.tensor_map`."""

_OUT_OF_BOUNDS_WINDOW_BYTES = 128 << 10
"""What is out of bounds arrives as zeros, but the GPU still fetches for it, up to this far from the map's address."""


def table_of(boxes: Sequence[Box], device: torch.device, encode: Encode) -> torch.Tensor:
    rows = len(boxes) and max(len(boxes), _OUT_OF_BOUNDS_WINDOW_BYTES // TENSOR_MAP_BYTES)
    table = torch.empty(rows, TENSOR_MAP_BYTES, dtype=torch.uint8, device=device)[: len(boxes)]
    maps = bytearray()
    for run_bytes, pitch_bytes, counts, strides_bytes in boxes:
        shape = run_bytes // 2, *counts, 1 << FAR_SHIFT - 4, 1 << 64 - FAR_SHIFT
        strides, copied = (*strides_bytes, 16, 1 << FAR_SHIFT), (pitch_bytes // 2, *counts, 1, 1)
        maps += encode(table.data_ptr(), shape, strides, copied, pitch_bytes * is_swizzled(pitch_bytes))
    return table.copy_(torch.from_numpy(np.frombuffer(maps, np.uint8)).view_as(table))
