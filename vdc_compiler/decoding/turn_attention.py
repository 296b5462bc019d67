"""Attention of a turn: a short chunk of one request that has a past.

A library's kernel takes the past's address and length as arguments, so the host would have to start it in every layer,
and a short chunk would wait for that. Ours reads them from memory, and can be part of the chunk's CUDA graph.
"""

from collections.abc import Sequence
from functools import cache
from math import e, log2
from struct import pack

import torch
from torch import Tensor

from ..ir.expr.index import ceil_div
from ..ir.expr.scalar import HALF_TYPES
from ..runtime.standalone import Standalone
from .pages import KvFormat, Stored

MAX_TURN_TOKENS = 512
"""A longer chunk keeps the GPU busy while the host starts FlashAttention, which is then quicker."""

PAST_FIELDS = 6  # of the template's `Past`

_MAX_HEAD_SIZE = 256
_BLOCKS = 256  # The keys are split until there are about two blocks for each SM of a large GPU.
_THREADS, _BLOCK_ROWS, _TILE_KEYS, _STAGES, _MERGED_RUN = 128, 64, 32, 3, 4
_COPY_BYTES = 16
_NO_WINDOW = (1 << 31) - 1


@cache
def kernels(size: int, dtype: torch.dtype) -> tuple[Standalone, Standalone]:
    pitch_bytes = size * dtype.itemsize + _COPY_BYTES  # Eight neighbouring keys then lie in different banks.
    constants = {"IS_BFLOAT16": int(dtype == torch.bfloat16), "SIZE": size, "PITCH_BYTES": pitch_bytes}
    constants |= {"THREADS": _THREADS, "BLOCK_ROWS": _BLOCK_ROWS, "TILE_KEYS": _TILE_KEYS, "STAGES": _STAGES}
    constants["MERGED_RUN"], smem_bytes = _MERGED_RUN, _STAGES * 2 * _TILE_KEYS * pitch_bytes
    attend = Standalone("attention/turn.cuh", "attend_split", _THREADS, smem_bytes, **constants)
    return attend, Standalone("attention/turn.cuh", "merge_splits", _THREADS, 0, **constants)


def _fields(past: Stored, device: torch.device) -> list[int] | None:
    """None unless the kernel can read it."""
    keys, values, places = past
    shape, strides, dtype = keys.shape, keys.stride(), keys.dtype
    is_alike = (values.shape, values.stride(), values.dtype) == (shape, strides, dtype)
    if not (is_alike and keys.device == values.device == device and dtype in HALF_TYPES and len(shape) == 4):
        return None
    if (size := shape[3]) % 16 or size > _MAX_HEAD_SIZE or strides[2:] != (size, 1):
        return None
    if isinstance(places, Tensor):
        first, table, count = 0, places.data_ptr(), places.shape[1]
    elif 0 <= places.start <= places.stop <= shape[2]:
        first, table, count = places.start, 0, len(places)
    else:
        return None
    starts = [rows.data_ptr() + first * size * dtype.itemsize for rows in (keys, values)]
    if any(offset % _COPY_BYTES for offset in (*starts, strides[0] * dtype.itemsize, strides[1] * dtype.itemsize)):
        return None
    return [*starts, table, count, *strides[:2]]


class Turn:
    def __init__(self, pasts: Sequence[Stored | None], described: Tensor) -> None:
        """It describes each layer's past in a row of `described`, which graphs may hold."""
        self._pasts, self._described = pasts, described  # The kernel needs them alive.
        fields = [past and _fields(past, described.device) for past in pasts]
        described.copy_(torch.tensor([row or [0] * PAST_FIELDS for row in fields]), non_blocking=True)
        self.formats = tuple(
            KvFormat.of(past.keys, past.values) if past and row else None
            for past, row in zip(pasts, fields, strict=True)
        )
        """Of each layer whose past the kernel can read."""

    def takes(self, layer: int, keys: Tensor, values: Tensor) -> bool:
        """Both are `[token, head, :]`."""
        return self.formats[layer] == KvFormat.of(keys.transpose(0, 1), values.transpose(0, 1))

    def attend(
        self, inputs: Sequence[Tensor], layer: int, scale: float | None, window: int | None, out: Tensor
    ) -> None:
        """`inputs` are the query, the keys and the values. They and `out` are `[token, head, :]`."""
        query, keys, values = (x.contiguous() for x in inputs)
        (tokens, heads, size), kv_heads = query.shape, keys.shape[1]
        group = heads // kv_heads
        row_blocks = kv_heads * ceil_div(tokens * group, _BLOCK_ROWS)
        splits = max(_BLOCKS // row_blocks, 1)
        results, logs = (query.new_empty(splits, tokens, heads, n, dtype=torch.float32) for n in (size, 1))
        pointers = map(Tensor.data_ptr, (self._described[layer], query, keys, values, out, results, logs))
        sizes = tokens, kv_heads, group, splits, min(window or _NO_WINDOW, _NO_WINDOW)
        parameter = pack("7Q5if", *pointers, *sizes, log2(e) * (size**-0.5 if scale is None else scale))
        attend_split, merge_splits = kernels(size, query.dtype)
        attend_split.launch(out.get_device(), row_blocks * splits, parameter)
        merge_splits.launch(out.get_device(), ceil_div(out.numel(), _MERGED_RUN * _THREADS), parameter)
