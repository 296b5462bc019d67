"""The model's step for the first rows of buffers that never move, so that each size of step is one CUDA graph."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast
from weakref import proxy

import numpy as np
import torch
from torch import Tensor, fx
from torch._dynamo.exc import BackendCompilerFailed

from ...decoding.compiled import GRAPH_BREAKS, Compiled, equate_shapes, mark_varying
from ...decoding.hf.allow_list import NotServed, refuse_side_effects
from ...decoding.hf.masks import RowMasks
from ...decoding.hf.mixers import mixer_of
from ...decoding.hf.recurrent import Rings, layers_with_states, states_in
from ...decoding.hf.step import Rows, depends_on_first_rows_length, forward, layers_of
from ...decoding.hf.traceable import traceable
from ...decoding.pages import MIN_TABLE_PAGES, PAGE_TOKENS, PagedCache
from ...decoding.replay import ReplayedCall
from ...decoding.states import RecurrentStates
from ...ir.expr.index import ceil_div
from ...runtime.executable import Executable
from ..code import Code
from ..request import Row
from ..runner import KEPT_GRAPHS, RowsCannotDiffer
from ..sampler import Sampler
from .model import Model

log = logging.getLogger("vdc_compiler")


class Steps:
    def __init__(
        self, model: Model, cache: PagedCache, context: int, most_tokens: int, sampler: Sampler, code: Code,
        lengths_of: Callable[[int], Tensor],
    ) -> None:  # fmt: skip
        """A step reads each row's tokens from the sampler's history, at the length that `lengths_of` its rows gives."""
        rows, width, device = len(cache.lengths), _width(context), model.device
        cache.states = RecurrentStates(state_versions(most_tokens))
        for name, state in model.states.items():
            cache.states.load(name, state.expand(rows, *state.shape[1:]), 0)
        recurrent = layers_with_states(cache.states)
        if most_tokens > 1 and recurrent and not recurrent <= set(map(mixer_of, model.module.modules())):
            raise NotServed("recurrent layers whose mixers were not found, so that a step takes no draft")
        self._model, self._cache, self._sampler, self.lengths_of = model, cache, sampler, lengths_of
        self._module = lru_cache(lambda has_several: traceable(model.module, recurrent if has_several else ()))
        self._layers, self._code = layers_of(cache, model.layers), code
        takes_masks = "attention_mask" in model.takes and RowMasks.serve(model.module, only_text=True)
        self._masks = RowMasks(self._module(False)) if takes_masks else None
        self._zeros = torch.zeros(rows, dtype=torch.int64, device=device)
        self._tables = [torch.zeros(rows * width, dtype=torch.int32, device=device) for _ in cache.pools]
        self._uploaded: list[np.ndarray] = [np.empty(0) for _ in cache.pools]
        self._unpadded = torch.ones(rows * width * PAGE_TOKENS, dtype=torch.bool, device=device)
        compiler = partial(Executable, options=code.options)
        check = _check if model.role == "target" else refuse_side_effects
        self._forward = code.once((model.role, "step"), partial(Compiled, _step, compiler, check, must_be_whole=True))
        weakly = cast(Steps, proxy(self))  # A cycle would hold the cache.
        self._step = lru_cache(KEPT_GRAPHS)(partial(Steps._new_step, weakly))

    def enter(self, index: int, row: Row, length: int) -> None:
        states, layers = self._cache.states, row.state.get(self._model.role, {})
        given = dict(states_in([layers.get(number) for number in range(len(self._layers))]))
        for name in self._model.states:
            state = states.after(name, length)[index]
            state.copy_(given[name][0]) if length else state.zero_()
        self._model.enter(index, row)

    def copy(self, source: int, to: int) -> None:
        if tensors := [*self._cache.states.rings.values(), *self._model.row_tensors]:
            torch._foreach_copy_([x[to] for x in tensors], [x[source] for x in tensors])

    def __call__(self, slots: Sequence[int], tokens: int) -> Tensor:
        cache = self._cache
        width = _width(max(cache.lengths[slot] for slot in slots)) if cache.pools else 0
        for number, pool in enumerate(cache.pools):
            pool.clear_new_pages()
            if not np.array_equal(table := pool.table[slots, :width], self._uploaded[number]):
                self._tables[number][: table.size].copy_(torch.from_numpy(table.ravel()), non_blocking=True)
                self._uploaded[number] = table
        try:
            return self._step(len(slots), tokens, width)()[:, :, : self._model.vocabulary]
        except GRAPH_BREAKS as error:
            raise NotServed(f"a graph break ({str(error).splitlines()[0]})") from None
        except BackendCompilerFailed as error:
            raise error.inner_exception from None

    def _new_step(self, count: int, tokens: int, width: int) -> Callable[[], Tensor]:
        def first(buffer: Tensor, *shape: int) -> Tensor:
            """Detached from its base, on whose shape Dynamo would otherwise guard."""
            return mark_varying(buffer[: np.prod(shape)].view(shape).detach(), *range(min(len(shape), 2)))

        model, tables = self._model, [first(table, count, width) for table in self._tables]
        is_masked = tables and "attention_mask" in model.takes
        rows = Rows(
            self._sampler.of_step(count, 1).history,
            self.lengths_of(count),
            {"position_ids": first(self._zeros, count, 1)} if "position_ids" in model.takes else {},
            first(self._unpadded, count, width, PAGE_TOKENS) if is_masked else None,
            tables,
            [layer.first_rows(count) if type(layer) is Rings else layer for layer in self._layers],
            self._masks,
            model.cache_name,
            self._cache.states.versions,
        )
        module, inputs = model.for_step(self._module(tokens > 1), count)
        return _SteadyCall(partial(self._forward, module, inputs, rows, tokens), self._code)


class _SteadyCall:
    """A step whose logits stay at one address, as the replay of its choice needs."""

    def __init__(self, step: Callable[[], Tensor], code: Code) -> None:
        self._step, self._replay, self._findings = step, ReplayedCall(), code.findings
        self._logits: Tensor | None = None

    def __call__(self) -> Tensor:
        logits = self._replay(self._step)
        if not (obstacle := self._replay.obstacle):
            return logits
        if obstacle not in self._findings:
            self._findings[obstacle] = True
            log.warning("vdcores: the host starts each launch, because %s. That is slower.", obstacle)
        self._logits = logits.clone() if self._logits is None else self._logits.copy_(logits)
        return self._logits


def state_versions(most_tokens: int) -> int:
    """Of each recurrent state. Only a step of several tokens is taken back."""
    return most_tokens + 1 if most_tokens > 1 else 1


def _step(model: Any, inputs: dict[str, Any], rows: Rows, count: int) -> Tensor:
    """`rows.tokens` is their whole history."""
    equate_shapes([rows.tokens, rows.lengths], axes=1)
    at = rows.lengths[:, None] + torch.arange(count, device=rows.lengths.device)
    return forward(model, inputs, replace(rows, tokens=rows.tokens.gather(1, at)))


def _check(trace: fx.GraphModule) -> None:
    refuse_side_effects(trace)
    if depends_on_first_rows_length(trace):
        raise RowsCannotDiffer


def _width(tokens: int) -> int:
    """Of a page table. A narrow one makes a short mask."""
    return max(1 << (ceil_div(tokens, PAGE_TOKENS) - 1).bit_length(), MIN_TABLE_PAGES)
