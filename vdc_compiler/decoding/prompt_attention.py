"""Causal attention within a packed chunk of prompts, and over what their rows hold in the pages. A library runs it.

It is an op of the prompt's graph, but which tokens belong together is no part of that graph. So one trace, one plan and
one tape serve any requests with any past.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..ir.expr.scalar import HALF_TYPES
from .packing import Chunk
from .pages import PagedCache, Places, Span

_MAX_FLASH_HEAD_SIZE = 256
_flash = torch.ops.aten._flash_attention_forward.default


class _Keys:
    """What the spans of a chunk attend to under one window: for each in turn, its row's past and then itself."""

    def __init__(self, chunk: Chunk, firsts: Sequence[int], window: int | None, pages: PagedCache | None) -> None:
        pasts = [
            Span(row, range(max(firsts[row], tokens.start - window + 1 if window else 0), tokens.start))
            for row, tokens in chunk.live
        ]
        self.window, self.query_ends = window, [0, *chunk.ends.tolist()]
        past_ends = np.cumsum([0, *(len(span.tokens) for span in pasts)])
        self.key_ends = (past_ends + self.query_ends).tolist()
        self._past = Places(pages, pasts) if pages and past_ends[-1] else None
        runs = zip(pairwise(past_ends), pairwise(past_ends[-1] + self.query_ends), strict=True)
        is_interleaved = self._past and len(pasts) > 1
        self._order = np.concatenate([np.arange(*run) for both in runs for run in both]) if is_interleaved else None
        self._uploaded: list[Tensor] = []

    def with_past(self, layer: int, keys: Tensor, values: Tensor) -> Sequence[Tensor]:
        """All are `[token, head, :]`."""
        if not self._past:
            return keys, values
        pairs = zip(self._past.read(layer), (keys, values), strict=True)
        joined = [torch.cat([old, new.transpose(0, 1)], 1).transpose(0, 1) for old, new in pairs]
        return joined if self._order is None else [x.index_select(0, self._on(x.device)[2]) for x in joined]

    def _on(self, device: torch.device) -> list[Tensor]:
        if not self._uploaded:
            arrays: Sequence[Any] = self.query_ends, self.key_ends, [] if self._order is None else self._order
            self._uploaded = [torch.tensor(x, dtype=torch.int32).to(device, non_blocking=True) for x in arrays]
        return self._uploaded

    def by_flash(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Its causal mask ends in the lower right corner. A single span is a batch of one, whose keys it can split."""
        options = {"scale": scale} | (
            {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}
        )
        if len(self.query_ends) == 2:
            spans = query[None], keys[None], values[None], None, None, len(query), len(keys)
            return _flash(*spans, 0.0, True, False, **options)[0][0]
        longest = (max(stop - start for start, stop in pairwise(ends)) for ends in (self.query_ends, self.key_ends))
        return _flash(query, keys, values, *self._on(query.device)[:2], *longest, 0.0, True, False, **options)[0]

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


_keys_of_layers: ContextVar[Sequence[_Keys]] = ContextVar("keys of layers")


@contextmanager
def attending(
    chunk: Chunk, firsts: Sequence[int], windows: Sequence[int | None], pages: PagedCache | None
) -> Iterator[None]:
    """`firsts` has each row's first live token, and `windows` each layer's. The pages hold all before the chunk."""
    by_window = {window: _Keys(chunk, firsts, window, pages) for window in set(windows)}
    token = _keys_of_layers.set([by_window[window] for window in windows])
    try:
        yield
    finally:
        _keys_of_layers.reset(token)


def attend_into(query: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float | None, out: Tensor) -> Tensor:
    """All are `[token, head, :]`. Padding gets zeros, as a row with no live key does in eager mode."""
    spans, result = _keys_of_layers.get()[layer], out
    if (live := spans.query_ends[-1]) < len(query):
        out[live:].zero_()
        query, keys, values, result = query[:live], keys[:live], values[:live], out[:live]
    if live:
        size = query.shape[-1]
        fits = size == values.shape[-1] and size <= _MAX_FLASH_HEAD_SIZE and size % 8 == 0
        attend = spans.by_flash if fits and query.is_cuda and query.dtype in HALF_TYPES else spans.by_masks
        keys, values = spans.with_past(layer, keys, values)
        result.copy_(attend(query, keys, values, scale))
    return out


def _result_for(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], values.shape[2])


@torch.library.custom_op("vdcores::prompt_attention", mutates_args=())
def prompt_attention(query: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float | None) -> Tensor:
    return attend_into(query, keys, values, layer, scale, _result_for(query, keys, values))


prompt_attention.register_fake(_result_for)
PROMPT_ATTENTION = torch.ops.vdcores.prompt_attention.default
