"""Causal attention within a packed chunk of prompts, and over what their rows hold in the pages. A library runs it.

It is an op of the prompt's graph, but which tokens belong together is no part of that graph. So one trace, one plan and
one tape serve any requests with any past.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from functools import cache, partial
from itertools import pairwise
from struct import pack
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..ir.expr.index import ceil_div
from ..ir.expr.scalar import HALF_TYPES
from ..runtime.standalone import Standalone
from ..runtime.stream_capture import Start
from ..runtime.tape import HostOp
from .packing import Chunk
from .pages import Span

_MAX_FLASH_HEAD_SIZE = 256
_MERGE_THREADS = 256
MERGE_KERNELS = {
    dtype: Standalone(
        "attention/merge_past.cuh", "merge_past", _MERGE_THREADS, IS_BFLOAT16=int(dtype == torch.bfloat16)
    )
    for dtype in HALF_TYPES
}


def _takes_flash(query: Tensor, values: Tensor) -> bool:
    size = query.shape[-1]
    fits = size == values.shape[-1] and size <= _MAX_FLASH_HEAD_SIZE and size % 8 == 0
    return fits and query.is_cuda and query.dtype in HALF_TYPES


def _flash(*arguments: Any, is_causal: bool = True) -> tuple[Tensor, Tensor]:
    """Takes the tensors, the spans' ends and greatest lengths, the scale and the window.

    Its mask ends in the lower right. It returns the result and each row's log-sum-exp.
    """
    *spans, scale, window = arguments
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward.default(*spans, 0.0, is_causal, False, scale=scale, **sides)[:2]


def _flash_of_one(
    query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """A single span is a batch of one, whose keys FlashAttention can split among SMs."""
    batch = query[None], keys[None], values[None]
    return _flash(*batch, None, None, query.shape[0], keys.shape[0], scale, window)


class Past(Protocol):
    def read(self, layer: int) -> Sequence[Tensor]:
        """The keys and the values of some spans, as `[head, token, :]`."""


FindPast = Callable[[list[Span]], Past]


class _Keys:
    """What the spans of a chunk attend to under one window: for each in turn, its row's past and then itself."""

    def __init__(self, chunk: Chunk, firsts: Sequence[int], window: int | None, find_past: FindPast | None) -> None:
        pasts = [
            Span(row, range(max(firsts[row], tokens.start - window + 1 if window else 0), tokens.start))
            for row, tokens in chunk.live
        ]
        self.window, self.query_ends = window, [0, *chunk.ends]
        past_ends = np.cumsum([0, *(len(span.tokens) for span in pasts)])
        self.key_ends = (past_ends + self.query_ends).tolist()
        self._past = find_past(pasts) if find_past and past_ends[-1] else None
        self._order, self._uploaded = None, list[Tensor]()
        if self._past and len(pasts) > 1:
            runs = zip(pairwise(past_ends), pairwise(past_ends[-1] + self.query_ends), strict=True)
            self._order = np.concatenate([np.arange(*run) for both in runs for run in both])

    def past(self, layer: int, dtype: torch.dtype) -> list[Tensor]:
        """The keys and the values, as `[head, token, :]`."""
        assert self._past
        return [rows.to(dtype).contiguous() for rows in self._past.read(layer)]

    def with_past(self, layer: int, keys: Tensor, values: Tensor) -> Sequence[Tensor]:
        """All are `[token, head, :]`."""
        if not self._past:
            return keys, values
        pairs = zip(self.past(layer, keys.dtype), (keys, values), strict=True)
        joined = [torch.cat([old, new.transpose(0, 1).contiguous()], 1).transpose(0, 1) for old, new in pairs]
        return joined if self._order is None else [x.index_select(0, self._on(x.device)[2]) for x in joined]

    def _on(self, device: torch.device) -> list[Tensor]:
        if not self._uploaded:
            arrays: Sequence[Any] = self.query_ends, self.key_ends, [] if self._order is None else self._order
            self._uploaded = [torch.tensor(x, dtype=torch.int32).to(device, non_blocking=True) for x in arrays]
        return self._uploaded

    def by_flash(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        if len(self.query_ends) == 2:
            return _flash_of_one(query, keys, values, scale, self.window)[0][0]
        query_ends, key_ends, _ = self._on(query.device)
        queries, most = (max(b - a for a, b in pairwise(ends)) for ends in (self.query_ends, self.key_ends))
        return _flash(query, keys, values, query_ends, key_ends, queries, most, scale, self.window)[0]

    def by_masks(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Not with cuDNN, which would make a plan for each length."""
        results, group = [], query.shape[1] // keys.shape[1]
        for (start, stop), span in zip(pairwise(self.query_ends), pairwise(self.key_ends), strict=True):
            key, value = (x[slice(*span)].repeat_interleave(group, 1) for x in (keys, values))
            past = len(key) - (stop - start)
            mask = query.new_ones(stop - start, len(key), dtype=torch.bool).tril(past)
            mask = mask.triu(past - self.window + 1) if self.window else mask
            rows, key, value = (x.transpose(0, 1)[None] for x in (query[start:stop], key, value))
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                results.append(scaled_dot_product_attention(rows, key, value, mask, scale=scale)[0].transpose(0, 1))
        return torch.cat(results)


class _Kind(Enum):
    FRESH = auto()  # requests that start in the chunk
    CONTINUED = auto()  # one request, with a past
    MIXED = auto()


class ChunkAttention:
    """Enter it around the graph of one chunk."""

    def __init__(
        self,
        chunk: Chunk,
        firsts: Sequence[int],
        windows: Sequence[int | None],
        find_past: FindPast | None,
        ends: Tensor,
        spare: Callable[[torch.Size, torch.dtype], Tensor],
    ) -> None:
        """`firsts` has each row's first live token, and `windows` each layer's. `ends` is zero, then `chunk.ends`.

        `spare` gives room for a tensor of some shape for each token. It is the same for every layer and chunk.
        """
        self.windows, self.ends, self.spare = windows, ends, spare
        self.keys = cache(lambda window: _Keys(chunk, firsts, window, find_past))
        has_past = any(tokens.start > firsts[row] for row, tokens in chunk.live)
        is_mixed = chunk.padding or (has_past and len(chunk.live) > 1)
        self.kind = _Kind.MIXED if is_mixed else _Kind.CONTINUED if has_past else _Kind.FRESH
        self.setting = tuple(windows), self.kind

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


_current: ContextVar[ChunkAttention] = ContextVar("chunk")


def _start(query: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float | None, out: Tensor) -> Start | None:
    """Does what is the same for all chunks of a kind, and returns the rest. All tensors are `[token, head, :]`.

    The tokens that fill the chunk up may get garbage, which stays in their rows.
    """
    chunk, length, is_flash = _current.get(), query.shape[0], _takes_flash(query, values)
    if is_flash and chunk.kind is _Kind.FRESH:
        out.copy_(_flash(query, keys, values, chunk.ends, chunk.ends, length, length, scale, chunk.windows[layer])[0])
        return None
    if is_flash and chunk.kind is _Kind.CONTINUED and not chunk.windows[layer]:
        own, log_sums = _flash_of_one(query, keys, values, scale)
        out.copy_(own[0])
        return _merging_past(query, out, log_sums, keys.shape[1], layer, scale)
    return partial(_attend_by_spans, query, keys, values, layer, scale, out)


def _merging_past(query: Tensor, out: Tensor, log_sums: Tensor, groups: int, layer: int, scale: float | None) -> Start:
    """`out` has attended to the chunk alone. The host runs the rest in every layer, so all that can be is done here.

    The past is read where it lies. It needs no mask, so the heads of a group count as more tokens, and share its keys.
    """
    tokens, heads, size = query.shape
    by_group = query.unflatten(1, (groups, -1)).transpose(1, 2)
    rows = _current.get().spare(query.shape[1:], query.dtype)[:tokens].view(by_group.shape).copy_(by_group)
    rows, log_sums = rows.flatten(0, 1)[None], log_sums.contiguous()
    kernel, blocks = MERGE_KERNELS[out.dtype], ceil_div(out.numel(), 8 * _MERGE_THREADS)
    assert out.is_contiguous()

    def merge() -> None:
        keys, values = (x[None].transpose(1, 2) for x in _current.get().keys(None).past(layer, rows.dtype))
        lengths = rows.shape[1], keys.shape[1]
        past, past_log_sums = _flash(rows, keys, values, None, None, *lengths, scale, None, is_causal=False)
        tensors = out, past.contiguous(), log_sums, past_log_sums.contiguous()
        parameter = pack("4Q4I", *map(Tensor.data_ptr, tensors), tokens, groups, heads // groups, size)
        kernel.launch(out.get_device(), blocks, parameter)

    return merge


def _attend_by_spans(query: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float | None, out: Tensor) -> None:
    """Padding gets zeros, as a row with no live key does in eager mode."""
    chunk = _current.get()
    spans = chunk.keys(chunk.windows[layer])
    if (live := spans.query_ends[-1]) < query.shape[0]:
        out[live:].zero_()
        query, keys, values, out = query[:live], keys[:live], values[:live], out[:live]
    if live:
        attend = spans.by_flash if _takes_flash(query, values) else spans.by_masks
        keys, values = spans.with_past(layer, keys, values)
        out.copy_(attend(query, keys, values, scale))


def _result_for(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], values.shape[2])


@torch.library.custom_op("vdcores::prompt_attention", mutates_args=())
def prompt_attention(query: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float | None) -> Tensor:
    if rest := _start(query, keys, values, layer, scale, out := _result_for(query, keys, values)):
        rest()
    return out


prompt_attention.register_fake(_result_for)
PROMPT_ATTENTION = torch.ops.vdcores.prompt_attention.default
ON_TAPE = HostOp(PROMPT_ATTENTION, _start)
