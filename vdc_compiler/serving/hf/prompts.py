"""Runs parts of prompts into the pages: packed and compiled, or else one at a time through the model's own forward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ...decoding.compiled import WHILE_NOTHING_IS_TRACED
from ...decoding.hf.cache import ReadOnlyLayer, window_of, without_rows
from ...decoding.hf.packed_prompt import PackedPrompt, PromptCode, write_rows
from ...decoding.hf.prefill import check_packing
from ...decoding.packing import CHUNK_TOKENS, Chunk
from ...decoding.pages import PAGE_TOKENS, PagedCache, Places, Span
from ...decoding.prompt_buffers import PromptBuffers
from ..code import Code
from ..runner import Pause
from ..sampler import upload
from ..scheduler import Part
from .model import Model

_MAX_PARTS = 16  # The host takes some time over each one's first token.
_MAX_EAGER_SCORES = 1 << 23  # of each head, which eager attention holds all at once


class PackedPrompts:
    most_parts = _MAX_PARTS

    def __init__(self, model: Model, cache: PagedCache, code: Code) -> None:
        """This or the first call raises `NotServed`, if the model's prompts cannot be packed."""
        check_packing(model.module, model.module.modules(), model.layers)
        self._cache, self._vocabulary = cache, model.vocabulary
        self._buffers: PromptBuffers = code.lend(model.role, partial(PromptBuffers, model.device), self)
        self._windows = list(map(window_of, model.layers))
        traces = code.once((model.role, "prompt"), partial(PromptCode, code.options))
        self._prompt = PackedPrompt(
            model.module, {"use_cache": True}, model.cache_name, self._windows, traces, self._buffers
        )

    def most_tokens(self, past: int) -> int:
        return CHUNK_TOKENS

    def __call__(self, parts: Sequence[Part], pause: Pause) -> tuple[Tensor, Callable[[], None]]:
        chunk = Chunk([Span(part.row.slot, part.tokens) for part in parts], [])
        source = _Tokens(parts, len(self._cache.lengths))
        staged = self._buffers.stage(source, chunk, self._windows, partial(Places, self._cache))
        staged.start_early()
        logits, rows = self._prompt.forward(staged)
        return logits[:, : self._vocabulary], partial(write_rows, chunk, rows, self._cache, partial(pause, 0))

    def prepare(self) -> None:
        self._buffers.tapes.prepare()


class _Tokens:
    def __init__(self, parts: Sequence[Part], slots: int) -> None:
        self._tokens, self.firsts = {part.row.slot: part.row.request.tokens for part in parts}, [0] * slots

    def of(self, span: Span) -> np.ndarray:
        return np.array([self._tokens[span.row][span.tokens.start : span.tokens.stop], span.tokens], np.int64)


class EagerPrompts:
    most_parts = 1

    def __init__(self, model: Model, cache: PagedCache) -> None:
        self._model, self._cache = model, cache

    def most_tokens(self, past: int) -> int:
        return min(max(_MAX_EAGER_SCORES // (past + CHUNK_TOKENS), PAGE_TOKENS), CHUNK_TOKENS)

    def __call__(self, parts: Sequence[Part], pause: Pause) -> tuple[Tensor, Callable[[], None]]:
        ((row, tokens),), model = parts, self._model
        past, new = (Places(self._cache, [Span(row.slot, each)]) for each in (range(tokens.start), tokens))
        if model.role not in row.state:
            empty = model.empty_layers()
            row.state[model.role] = {
                number: without_rows(empty, number) for number, form in enumerate(model.formats) if not form
            }
        layers = [
            _PagedLayer(past, new, number, tokens.start) if form else row.state[model.role][number]
            for number, form in enumerate(model.formats)
        ]
        ids, positions = upload([[row.request.tokens[tokens.start : tokens.stop]], [tokens]], torch.int64, model.device)
        inputs = {model.cache_name: _PausingCache(layers, pause), "use_cache": True}
        inputs |= {"position_ids": positions} if "position_ids" in model.takes else {}
        with WHILE_NOTHING_IS_TRACED:
            return model.logits_after(parts[0], ids, **inputs), lambda: None

    def prepare(self) -> None:
        pass


class _PausingCache(Cache):
    """Each layer of an unmodified model comes to its cache, and so gives the others their turn."""

    def __init__(self, layers: list[Any], pause: Pause) -> None:
        super().__init__(layers=layers)
        self._pause = pause

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._pause((layer_idx + 0.5) / len(self.layers))
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._pause((layer_idx + 0.5) / len(self.layers))
        return super().update_conv_state(conv_states, layer_idx, *args, **kwargs)


class _PagedLayer(ReadOnlyLayer):
    def __init__(self, past: Places, new: Places, number: int, length: int) -> None:
        super().__init__(lambda layer: [rows[None] for rows in past.read(layer)], number, length)
        self._new = new

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._new.write(self._number, keys[0], values[0])
        return super().update(keys, values)
