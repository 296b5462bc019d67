"""Builds the engine's loop for a model, compiles all that it can need, and proves that against the model's forward."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ...decoding.compiled import WHILE_NOTHING_IS_TRACED
from ...decoding.hf.allow_list import NotServed
from ...decoding.hf.eager import agree
from ...decoding.hf.prefill import PACKING_DEVICES
from ...decoding.packing import CHUNK_TOKENS
from ...decoding.pages import PagedCache, free_bytes
from ...frontend.rows import row_counts_to_plan
from ...runtime.ahead import dry_run
from ...runtime.faults import finish
from ..code import Code
from ..loop import Loop
from ..pacing import ChunkSize, Pacing, time_chunks, time_step
from ..prefixes import KEPT_STATES, PrefixCache
from ..rehearsal import SHORT_CHUNK, Rehearsal
from ..runner import Drafter, Prompts, RowsCannotDiffer, Runner
from ..sampler import Form, Sampler
from ..scheduler import Scheduler
from ..speculation.assistant import CATCH_UP_TOKENS, Assistant, BothPrompts
from ..speculation.lookup import Lookup
from ..speculation.sizes import StepSizes, fits
from .model import Model
from .models import Models
from .prompts import EagerPrompts, PackedPrompts
from .steps import Steps, state_versions

log = logging.getLogger("vdc_compiler")

COMPILING_DEVICES = ("cuda",)
"""The simulator needs no kernel."""

_SPARE_SHARE = 0.1  # of a GPU's memory, for the activations of prompts and the logits of steps
_CPU_CACHE_BYTES = 1 << 30
_LEAST_HISTORY = 1 << 15  # tokens. Its length is a constant of the traces, which shorter contexts then share.


def warm_loop(models: Models, rows: int, context: int, cache_bytes: int | None, code: Code, is_paced: bool) -> Loop:
    """With `is_paced`, a prompt's chunks are short while others wait. What `code` has proven before stands."""
    if not code.findings.get(RowsCannotDiffer):
        with suppress(RowsCannotDiffer):
            return _WarmUp(models, rows, context, cache_bytes, code).loop(is_paced)
        code.findings[RowsCannotDiffer], name = True, type(models.target.module).__name__
        log.warning("vdcores: requests take turns, because %s knows one position for a batch. That is slower.", name)
        gc.collect()  # The failed trace holds the cache.
    return _WarmUp(models, 1, context, cache_bytes, code).loop(is_paced)


def _default_cache_bytes(models: Models, rows: int) -> int:
    if (device := models.target.device).type != "cuda":
        return _CPU_CACHE_BYTES
    states = sum(
        (rows * state_versions(tokens) + KEPT_STATES) * state.nbytes
        for model, tokens in zip(models.all, (models.most_tokens, CATCH_UP_TOKENS), strict=False)
        for state in model.states.values()
    )
    left = free_bytes(device) - states
    return left - min(int(_SPARE_SHARE * torch.cuda.mem_get_info(device)[1]), left // 2)


class _WarmUp:
    def __init__(self, models: Models, rows: int, context: int, cache_bytes: int | None, code: Code) -> None:
        self._models, self._target, self._code, self._device = models, models.target, code, models.target.device
        formats = [form for model in models.all for form in model.formats]
        cache = PrefixCache(formats, rows, context, cache_bytes or _default_cache_bytes(models, rows), self._device)
        if cache.context < context:
            log.warning("vdcores: the KV cache holds only %s of the context's %s tokens.", cache.context, context)
        ends = accumulate((len(model.formats) for model in models.all), initial=0)
        self._caches = {
            model: cache.part(range(*layers)) for model, layers in zip(models.all, pairwise(ends), strict=True)
        }
        # A row gets in only if each other has a page and could take one more.
        self._rows = min([rows, *((pool.pages + 1) // 2 for pool in cache.pools)])
        self._scheduler = Scheduler(cache, self._rows, is_recurrent=any(model.states for model in models.all))
        self._sizes = StepSizes(most := min(models.most_tokens, cache.context // 2), models.price)
        history = min(models.context, max(1 << (context - 1).bit_length(), _LEAST_HISTORY))
        self._sampler = sampler = Sampler(rows, most, history, self._target.vocabulary, self._device, code)
        self._steps = self._steps_of(self._target, most, lambda count: sampler.of_step(count, 1).lengths)
        self._rehearsal = Rehearsal(self._scheduler, self._target.vocabulary)

    def loop(self, is_paced: bool) -> Loop:
        prompts, drafter = self._prompts_of(self._target), self._drafter()
        if draft := self._models.draft:
            prompts = BothPrompts(prompts, self._prompts_of(draft))
        runner = Runner(prompts, self._steps, self._sampler, drafter)
        sizes = [(count, tokens) for tokens in self._sizes.all for count in row_counts_to_plan(self._rows)]
        sizes = [size for size in sizes if fits(*size) and size not in self._code.findings]
        if sizes and self._device.type in COMPILING_DEVICES:
            self._compile_side_by_side(runner, sizes)
        for size in sizes:
            self._prove_step(runner, *size)
            self._code.findings[size] = True
        pace = self._pacing(runner) if is_paced else lambda *_: ChunkSize(CHUNK_TOKENS)
        self._rehearsal.clear(runner)
        return Loop(self._scheduler, runner, pace, self._sizes)

    def _steps_of(self, model: Model, most_tokens: int, lengths_of: Callable[[int], Tensor]) -> Steps:
        context = self._scheduler.cache.context
        return Steps(model, self._caches[model], context, most_tokens, self._sampler, self._code, lengths_of)

    def _drafter(self) -> Drafter | None:
        if draft := self._models.draft:
            make_steps = partial(self._steps_of, draft, CATCH_UP_TOKENS)
            return Assistant(make_steps, self._sampler, self._rows, self._code, draft.catches_up)
        return Lookup(self._sampler, self._code) if len(self._sizes.all) > 1 else None

    def _prompts_of(self, model: Model) -> Prompts:
        cache, findings, key = self._caches[model], self._code.findings, (model.role, "packs")
        if key not in findings:
            packs = self._device.type in PACKING_DEVICES and self._packs(model, cache)
            if not packs and model is self._target and not self._is_right(model, EagerPrompts(model, cache)):
                raise NotServed("a prompt that gives other logits in two parts")
            findings[key] = packs
        return PackedPrompts(model, cache, self._code) if findings[key] else EagerPrompts(model, cache)

    def _packs(self, model: Model, cache: PagedCache) -> bool:
        try:
            if not model.packs_prompts:
                raise NotServed("a head that drafts")
            log.info("Compiling the prompt")
            if self._is_right(model, PackedPrompts(model, cache, self._code)):
                return True
            raise NotServed("a compiled prompt whose logits differ from those of the model's own forward")
        except NotServed as cause:
            whose = "prompts" if model is self._target else "the draft's prompts"
            log.warning("vdcores: %s run in eager mode, because of %s. That is slower.", whose, str(cause))
            return False

    def _is_right(self, model: Model, prompts: Prompts) -> bool:
        try:
            part, logits = self._rehearsal.prompt(prompts, SHORT_CHUNK, SHORT_CHUNK)
            return _agree(model, logits[None], part.row.request.tokens)
        finally:
            self._rehearsal.clear()
            prompts.prepare()  # or its buffers would hold the cache

    def _compile_side_by_side(self, runner: Runner, sizes: Sequence[tuple[int, int]]) -> None:
        self._rehearsal.fill(runner, max(count for count, _ in sizes))
        rows = self._scheduler.next_step(self._sizes.all[-1])
        with dry_run():
            for count, tokens in sizes:
                log.info("Compiling the step for %d row(s) of %d, with %d token(s) each", count, self._rows, tokens)
                runner.batch = rows[:count]
                self._choose_in_each_form(runner, runner.step(tokens))
                if self._catches_up(tokens):
                    rows[0].lag = 1
                    runner.step(tokens)
                for row in rows:
                    row.lag = 0
            log.info("Waiting for NVRTC")

    def _prove_step(self, runner: Runner, count: int, tokens: int) -> None:
        log.info("Checking the step for %d row(s) of %d, with %d token(s) each", count, self._rows, tokens)
        self._rehearsal.fill(runner, count)
        state = self._sampler.of_step(count, tokens)
        self._scheduler.next_step(tokens)
        logits = runner.step(tokens)
        finish(self._device)
        for row in {0, count - 1}:  # In memory, dead rows lie beside both ends.
            if not _agree(self._target, logits[row], state.history[row, : int(state.lengths[row])].tolist()):
                raise NotServed("a compiled step whose logits differ from those of the model's own forward")
        self._choose_in_each_form(runner, logits)
        if self._catches_up(tokens):
            self._rehearsal.fill(runner, count)
            runner.batch[0].lag = 1
            self._scheduler.next_step(CATCH_UP_TOKENS)
            runner.step(tokens)

    def _choose_in_each_form(self, runner: Runner, logits: Tensor) -> None:
        lengths = self._sampler.of_step(*logits.shape[:2]).lengths
        before = lengths.clone()
        for form in Form:
            runner.choose(logits, form)
            lengths.copy_(before)

    def _catches_up(self, tokens: int) -> bool:
        """Whether a row that lags gives the draft another size of step."""
        return bool(self._models.draft and self._models.draft.catches_up) and tokens > 1

    def _pacing(self, runner: Runner) -> Pacing:
        log.info("Running prompts of each length")
        drafts = self._models.price(1) * (self._sizes.all[-1] - 1)
        step_s, chunks_s = time_step(self._rehearsal, runner, self._rows), time_chunks(self._rehearsal, runner)
        return Pacing(
            step_s * (1 + drafts), *chunks_s, self._models.step_bytes(self._rows), self._target.config.hidden_size
        )


def _agree(model: Model, logits: Tensor, tokens: list[int]) -> bool:
    """Whether they are those of the model's own forward, after each of the last tokens."""
    with WHILE_NOTHING_IS_TRACED:
        outputs = model.module(input_ids=torch.tensor([tokens], device=model.device), return_dict=True)
    return agree(logits, outputs.logits[0, -len(logits) :, : model.vocabulary], model.module.dtype)
