"""Runs prompts of plain tokens straight into the pages, in packed chunks of one compiled graph."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from ...frontend.capture import AtenGraph, Boxed
from ...runtime.executable import Executable
from ...runtime.options import Options
from ..compiled import GRAPH_BREAKS, WHILE_NOTHING_IS_TRACED, Compiled, watching
from ..packing import CHUNK_TOKENS, Chunk, Prompts, chunks
from ..pages import KvFormat, PagedCache, Places, reserve
from ..prompt_attention import FindPast
from ..prompt_buffers import PromptBuffers, Staged, run_from_tape, staged
from .allow_list import NotServed
from .eager import agree
from .prompt_graph import forward, with_prompt_attention
from .traceable import traceable

log = logging.getLogger("vdc_compiler")

_PROOF_TOKENS = 6


class PromptCode:
    """The traces of one model's prompts, in every thread."""

    def __init__(self, options: Options) -> None:
        compiler = partial(_taped, replace(options, fallback="aten"))
        self.forward = Compiled(forward, compiler, with_prompt_attention, must_be_whole=True)
        self.is_proven: dict[Boxed, bool] = {}
        self.refusals: dict[int, str] = {}  # for a version of the model's code


def _taped(options: Options, graph: AtenGraph) -> Boxed:
    return partial(run_from_tape, Executable(graph, options, is_prompt=True))


class Prefilled(NamedTuple):
    logits: Tensor  # [row, vocabulary]
    pages: Callable[[], PagedCache]  # Call it once. It writes the last rows, so that the first token need not wait.


NewPages = Callable[[list[KvFormat | None]], PagedCache]
"""Makes the cache with whatever went before the prompt, once the model has shown what each layer stores."""


class PackedPrompt:
    def __init__(
        self, model: Any, inputs: dict[str, Any], cache_name: str, windows: Sequence[int | None], code: PromptCode,
        buffers: PromptBuffers,
    ) -> None:  # fmt: skip
        """`inputs` are those of the model that never change, and `windows` those of its layers' attention."""
        self._model, self._code, self._buffers, self._windows = model, code, buffers, windows
        self._arguments = traceable(model), inputs, cache_name, len(windows)
        self._graphs: set[Boxed] = set()  # that have run
        kinds = getattr(model.config, "layer_types", None)
        self._causal = dict.fromkeys(kinds, buffers.causal) if kinds else buffers.causal

    def run(self, prompts: Prompts, new_pages: NewPages, find_past: FindPast | None, first: Staged | None) -> Prefilled:
        """`first` is the first chunk, if it is staged already. It raises `NotServed` unless the graph proves right."""
        if not self._code.is_proven:
            log.info("Tracing the model's prompt")
        prefilled = self._run(prompts, CHUNK_TOKENS, new_pages, find_past, first)
        is_proven, graphs = self._code.is_proven, set(self._graphs)
        if not graphs <= is_proven.keys():
            prefilled = Prefilled(prefilled.logits.clone(), cache(prefilled.pages))
            prefilled.pages()  # before the proof overwrites the rows that are still to be written
            is_proven |= dict.fromkeys(graphs, self._agrees_with_eager())
        if not all(map(is_proven.get, graphs)):
            raise NotServed("a compiled prompt whose logits differ from those of the model's own forward")
        return prefilled

    def _run(
        self, prompts: Prompts, length: int, new_pages: NewPages, find_past: FindPast | None, first: Staged | None
    ) -> Prefilled:
        logits, pages, finish = list[Tensor](), None, None
        for chunk in chunks(prompts, length):
            if finish:
                pages, logits[-1], first = finish(), logits[-1].clone(), None
                find_past = partial(Places, pages)
            after_spans, rows = self.forward(first or self._buffers.stage(prompts, chunk, self._windows, find_past))
            logits.append(after_spans[: sum(span.tokens.stop == prompts.tokens.stop for span in chunk.live)])
            finish = partial(_write, chunk, rows, pages, new_pages)
        assert finish
        return Prefilled(torch.cat(logits) if len(logits) > 1 else logits[0], finish)

    def forward(self, chunk: Staged) -> tuple[Tensor, list[Any]]:
        """The logits after each span, and each layer's keys and values. The next call overwrites them."""
        token = staged.set(chunk)
        try:
            with watching() as watch:
                results = self._code.forward(*self._arguments, chunk.packed, chunk.last, self._causal)
            self._graphs.update(call.executable for call in watch.calls)
            return results
        except GRAPH_BREAKS as error:
            raise NotServed(f"a graph break ({str(error).splitlines()[0]})") from None
        except BackendCompilerFailed as error:
            raise error.inner_exception if isinstance(error.inner_exception, NotServed) else error from None
        finally:
            staged.reset(token)

    def _agrees_with_eager(self) -> bool:
        """On two made-up prompts, of which the second shares a chunk with the first and ends in the next."""
        positions = np.tile(np.arange(_PROOF_TOKENS), (2, 1))
        ids = (
            np.arange(1, 1 + positions.size).reshape(2, -1)
            % self._model.config.get_text_config(decoder=True).vocab_size
        )
        device = self._buffers.causal.device

        def new_pages(formats: list[KvFormat | None]) -> PagedCache:
            return reserve(formats, 2, _PROOF_TOKENS, _PROOF_TOKENS, device)

        ours = self._run(Prompts(np.stack([ids, positions]), 0, [0, 0]), 3 * _PROOF_TOKENS // 2, new_pages, None, None)
        with WHILE_NOTHING_IS_TRACED:
            expected = self._model(input_ids=torch.from_numpy(ids).to(device), **self._arguments[1], return_dict=True)
        return agree(ours.logits, expected.logits[:, -1], self._model.dtype)


def _write(chunk: Chunk, rows: Sequence[Any], pages: PagedCache | None, new_pages: NewPages) -> PagedCache:
    pages = pages or new_pages([None if keys is None else KvFormat.of(keys, values) for keys, values in rows])
    for row, tokens in chunk.spans:
        pages.extend(row, max(tokens.stop, pages.lengths[row]))
    write_rows(chunk, rows, pages)
    return pages


def write_rows(chunk: Chunk, rows: Sequence[Any], pages: PagedCache, pause: Callable[[], None] = lambda: None) -> None:
    places, count = Places(pages, chunk.spans), chunk.tokens
    for layer in pages.pool_of:
        pause()
        places.write(layer, *(x[:, :count] for x in rows[layer]))
