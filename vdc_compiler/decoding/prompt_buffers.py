"""A chunk's inputs on the device, at the addresses that its tapes hold."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..frontend.capture import Boxed
from ..runtime.tape import Tapes
from .compiled import mark_varying
from .packing import CHUNK_TOKENS, Chunk, TokenSource
from .prompt_attention import ON_TAPE, ChunkAttention, FindPast
from .turn_attention import PAST_FIELDS


class Staged(NamedTuple):
    chunk: Chunk
    packed: Tensor  # [2, token]: the tokens and their positions
    last: Tensor  # where each live span's last token is
    attention: ChunkAttention
    tapes: Tapes

    @property
    def sizes(self) -> tuple[int, int]:
        return self.packed.shape[1], self.last.shape[0]

    def start_early(self) -> None:
        with self.attention:
            self.tapes.start_early(self.sizes, self.attention.setting)


staged: ContextVar[Staged] = ContextVar("staged")
"""The chunk that the prompt's graph is being called for."""


def run_from_tape(graph: Boxed, args: list[Any]) -> Sequence[Any]:
    chunk = staged.get()
    with chunk.attention:
        return chunk.tapes(graph, args, chunk.sizes, chunk.attention.setting)


class PromptBuffers:
    def __init__(self, device: torch.device) -> None:
        self._integers = torch.empty(4 * CHUNK_TOKENS + 4, dtype=torch.int64, device=device)
        self._views: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        self._pasts = cache(lambda layers: torch.empty(layers, PAST_FIELDS, dtype=torch.int64, device=device))
        self.causal = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        self.tapes = Tapes(device, ON_TAPE)
        self.windows: Sequence[int | None] | None = None
        """Of each layer, in the last prompt that was packed."""

    def stage(
        self, prompts: TokenSource, chunk: Chunk, windows: Sequence[int | None], find_past: FindPast | None
    ) -> Staged:
        """The number of spans is padded too, with empty ones, and to at least two: Dynamo would trace again for one."""
        sizes = chunk.padded_tokens, max(1 << (len(chunk.live) - 1).bit_length(), 2)
        ends = [0, *chunk.ends]
        ends += ends[-1:] * (sizes[1] + 2 - len(ends))
        last = np.maximum(np.array(ends[1:-1]) - 1, 0)
        host = np.concatenate([chunk.packed(prompts).ravel(), last, np.array(ends, np.int32).view(np.int64)])
        whole, *views = self._views.get(sizes) or self._views.setdefault(sizes, self._split(*sizes))
        whole.copy_(torch.from_numpy(host), non_blocking=True)
        attention = ChunkAttention(chunk, prompts.firsts, windows, find_past, views[2], self._pasts(len(windows)))
        return Staged(chunk, views[0], views[1], attention, self.tapes)

    def _split(self, tokens: int, spans: int) -> tuple[Tensor, ...]:
        """Detached from their base, on whose shape Dynamo would otherwise guard."""
        lengths = [2 * tokens, spans, spans // 2 + 1]
        packed, last, ends = (whole := self._integers[: sum(lengths)]).split(lengths)
        packed, last = mark_varying(packed.view(2, -1).detach(), 1), mark_varying(last.detach(), 0)
        return whole, packed, last, ends.view(torch.int32)[: spans + 1]
