"""Causal attention within a packed chunk of prompts, and over what their rows hold in the pages.

It is an op of the prompt's graph, but which tokens belong together is no part of that graph. So one trace, one plan and
one tape serve any requests with any past. A library runs it, but for the chunks of `turn_attention.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.nn.functional import scaled_dot_product_attention

from ..ir.expr.index import round_up
from ..ir.expr.scalar import HALF_TYPES
from ..runtime.stream_capture import Start
from ..runtime.tape import HostOp
from .packing import Chunk
from .pages import PAGE_TOKENS, Span, Stored
from .turn_attention import MAX_TURN_TOKENS, Turn

TURN_DEVICES = ("cuda",)
_MAX_FLASH_HEAD_SIZE = 256
_BIAS_ALIGNMENT = 16  # elements, of each row


def _takes_flash(query: Tensor, values: Tensor) -> bool:
    size = query.shape[-1]
    fits = size == values.shape[-1] and size <= _MAX_FLASH_HEAD_SIZE and size % 8 == 0
    return fits and query.is_cuda and query.dtype in HALF_TYPES


def _flash(*arguments: Any) -> Tensor:
    """Takes the tensors, the spans' ends and greatest lengths, the scale and the window.

    Its mask ends in the lower right.
    """
    *spans, scale, window = arguments
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward.default(*spans, 0.0, True, False, scale=scale, **sides)[0]


def _masked(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Not with cuDNN, which would make a plan for each length. `sdpa_kernel` would turn that off for every thread."""
    rows, length = mask.shape
    bias = query.new_zeros(rows, round_up(length, _BIAS_ALIGNMENT))[:, :length].masked_fill_(~mask, -torch.inf)
    inputs = query, keys, values, bias.expand(*query.shape[:2], rows, length)
    if can_use_efficient_attention(SDPAParams(*inputs, 0.0, False, False)):
        return torch.ops.aten._scaled_dot_product_efficient_attention.default(*inputs, False, scale=scale)[0]
    return scaled_dot_product_attention(*inputs, scale=scale)


class Past(Protocol):
    def read(self, layer: int) -> Sequence[Tensor]:
        """A copy of some spans' keys and values, as `[head, token, :]`. Those not yet written are arbitrary."""

    def stored(self, layer: int) -> Stored | None:
        """Where they lie, unless the layer has none."""


FindPast = Callable[[list[Span]], Past]


class _Keys:
    """What the spans of a chunk attend to under one window: for each in turn, its row's past and then itself."""

    def __init__(self, chunk: Chunk, firsts: Sequence[int], window: int | None, find_past: FindPast | None) -> None:
        self._pasts = [
            Span(row, range(max(firsts[row], tokens.start - window + 1 if window else 0), tokens.start))
            for row, tokens in chunk.live
        ]
        self.window, self.query_ends = window, [0, *chunk.ends]
        self._past_ends = np.cumsum([0, *(len(span.tokens) for span in self._pasts)])
        self.key_ends = (self._past_ends + self.query_ends).tolist()
        self._stops = [span.tokens.stop for span in chunk.live]
        self._find_past = find_past if self._past_ends[-1] else None
        self._uploaded = list[Tensor]()

    @cached_property
    def _past(self) -> Past | None:
        return self._find_past(self._pasts) if self._find_past else None

    @cached_property
    def _past_with_room(self) -> Past | None:
        """The last span goes on to the end of its page, since a gather is quicker in long runs."""
        stops = *self._stops[:-1], round_up(self._stops[-1], PAGE_TOKENS)
        spans = [Span(row, range(past.start, stop)) for (row, past), stop in zip(self._pasts, stops, strict=True)]
        return self._find_past(spans) if self._find_past else None

    def stored(self, layer: int) -> Stored | None:
        return self._past.stored(layer) if self._past else None

    def with_past(self, layer: int, *news: Tensor) -> Sequence[Tensor]:
        """Takes and gives keys and values, as `[token, head, :]`. The past is copied once, with room for them."""
        if not self._past_with_room:
            return news
        pairs, own = zip(self._past_with_room.read(layer), news, strict=True), self._on(news[0].device)[2]
        return [rows.to(new.dtype).transpose(0, 1)[: self.key_ends[-1]].index_copy_(0, own, new) for rows, new in pairs]

    def _on(self, device: torch.device) -> list[Tensor]:
        """The ends of the queries and of the keys, and the place of each query among the keys."""
        if not self._uploaded:
            own = np.arange(self.query_ends[-1]) + self._past_ends[1:].repeat(np.diff(self.query_ends))
            arrays = np.array(self.query_ends, np.int32), np.array(self.key_ends, np.int32), own
            self._uploaded = [torch.from_numpy(x).to(device, non_blocking=True) for x in arrays]
        return self._uploaded

    def by_flash(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        if len(self.query_ends) == 2:  # a batch of one, whose keys FlashAttention can split among SMs
            batch = query[None], keys[None], values[None]
            return _flash(*batch, None, None, query.shape[0], keys.shape[0], scale, self.window)[0]
        query_ends, key_ends, _ = self._on(query.device)
        queries, most = (max(b - a for a, b in pairwise(ends)) for ends in (self.query_ends, self.key_ends))
        return _flash(query, keys, values, query_ends, key_ends, queries, most, scale, self.window)

    def by_masks(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        results, group = [], query.shape[1] // keys.shape[1]
        for (start, stop), span in zip(pairwise(self.query_ends), pairwise(self.key_ends), strict=True):
            key, value = (x[slice(*span)].repeat_interleave(group, 1) for x in (keys, values))
            past = len(key) - (stop - start)
            mask = query.new_ones(stop - start, len(key), dtype=torch.bool).tril(past)
            mask = mask.triu(past - self.window + 1) if self.window else mask
            rows, key, value = (x.transpose(0, 1)[None] for x in (query[start:stop], key, value))
            results.append(_masked(rows, key, value, mask, scale)[0].transpose(0, 1))
        return torch.cat(results)


class ChunkAttention:
    """Enter it around the graph of one chunk."""

    def __init__(
        self,
        chunk: Chunk,
        firsts: Sequence[int],
        windows: Sequence[int | None],
        find_past: FindPast | None,
        ends: Tensor,
        pasts: Tensor,
    ) -> None:
        """`firsts` has each row's first live token, and `windows` each layer's. `ends` is zero, then `chunk.ends`.

        `pasts` has room for a turn to describe each layer's past.
        """
        self.windows, self.ends = windows, ends
        self.keys = cache(lambda window: _Keys(chunk, firsts, window, find_past))
        has_past = any(tokens.start > firsts[row] for row, tokens in chunk.live)
        self.is_fresh = not (has_past or chunk.padding)  # all its requests start in it
        is_turn = has_past and len(chunk.spans) == 1 and chunk.padded_tokens <= MAX_TURN_TOKENS
        self.turn = None
        if is_turn and pasts.device.type in TURN_DEVICES:
            self.turn = Turn([self.keys(window).stored(layer) for layer, window in enumerate(windows)], pasts)
        self.setting = tuple(windows), self.is_fresh, self.turn and self.turn.formats

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


_current: ContextVar[ChunkAttention] = ContextVar("chunk")


def _start(query: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float | None, out: Tensor) -> Start | None:
    """Does what is the same for all chunks of a setting, and returns the rest. All tensors are `[token, head, :]`.

    The tokens that fill the chunk up may get garbage, which stays in their rows.
    """
    chunk, length = _current.get(), query.shape[0]
    if chunk.is_fresh and _takes_flash(query, values):
        out.copy_(_flash(query, keys, values, chunk.ends, chunk.ends, length, length, scale, chunk.windows[layer]))
    elif chunk.turn and chunk.turn.takes(layer, keys, values):
        chunk.turn.attend((query, keys, values), layer, scale, chunk.windows[layer], out)
    else:
        return partial(_attend_by_spans, query, keys, values, layer, scale, out)
    return None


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
