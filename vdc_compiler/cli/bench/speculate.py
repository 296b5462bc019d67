"""`vdc bench --speculate`: what a cycle costs, and what a draft costs that is never accepted.

Random weights accept next to nothing, and a cycle's time does not depend on that. So the length of its draft is pinned.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from ...runtime.options import Options
from ...serving.code import Code
from ...serving.hf.model import refusals_as_errors
from ...serving.hf.models import Models
from ...serving.hf.warm_up import warm_loop
from ...serving.request import Request
from ...serving.runner import Steps
from ...serving.settings import Settings
from ...serving.speculation.assistant import Assistant, draft_steps
from ...serving.speculation.sizes import StepSizes
from ...serving.stream import Stream
from ..drafting import LOOKUP_TOKENS
from ..errors import UsageError
from .answers import JUDGED_TOKENS, Answers
from .case import Case
from .decoder import random_model
from .results import Comparison
from .timing import timed_ms, wall_ms

_TOKENS, _ROUNDS = 256, 5
_LEAST_CYCLES = 8  # of whole drafts, which the context must hold after the prompt
_NOISE = 100.0  # At this temperature no token comes again, as a random model's greedy ones soon do.


class _Pinned(StepSizes):
    """Always the longest draft that fits. It notes which of the first row's tokens stay."""

    def __init__(self, most: int, prompt: int) -> None:
        super().__init__(most, price=lambda _: 0)
        self.staying, self._taken, self._most = list(range(prompt)), prompt, prompt + JUDGED_TOKENS - 1

    def observe(self, size: int, kept: Sequence[int]) -> None:
        self.staying[:] = [*self.staying, *range(self._taken, self._taken + sum(kept[:1]))][: self._most]
        self._taken += size


class _Run:
    def __init__(self, case: Case, model: Any, temperature: float, **drafting: Any) -> None:
        with refusals_as_errors():
            self.models = models = Models(model, **drafting)
            if case.prompt + (least := _LEAST_CYCLES * models.most_tokens) > models.context:
                raise UsageError(f"the prompt and {least} more tokens pass the context of {models.context:,}.")
            context = min(case.prompt + _TOKENS + 3 * models.most_tokens, models.context)
            self.loop = warm_loop(models, case.batch, context, None, Code(Options().for_decoding(case.device)), False)
        self._case, self._temperature = case, temperature

    def answer(self, prompts: list[list[int]], settings: dict[str, Any]) -> list[Stream]:
        requests = self._start(prompts, settings)
        self._finish()
        return [request.stream for request in requests]

    def turn_ms(self, is_pinned: bool = False) -> float:
        """Of a step or a cycle, over a whole answer from a hopeful start."""

        def once() -> float:
            with self._answering(is_pinned):
                turns, ms = timed_ms(self._finish)
            return ms / turns

        return median(once() for _ in range(_ROUNDS))

    def steps_ms(self, size: int) -> float:
        """The sum over a cycle's steps, each repeated by itself in the middle of an answer. No token is chosen."""
        runner = self.loop.runner
        calls = [(runner.steps, size)]
        if isinstance(runner.drafter, Assistant):
            calls += [(runner.drafter.steps, tokens) for tokens in draft_steps(size)]
        with self._answering(is_pinned=True) as requests:
            while 2 * requests[0].generated < requests[0].settings.max_tokens and not requests[0].has_ended:
                self.loop.turn()
            slots = [row.slot for row in self.loop.scheduler.next_step(2 * size)]
            return sum(_alone_ms(steps, slots, tokens) for steps, tokens in calls)

    @contextmanager
    def _answering(self, is_pinned: bool) -> Iterator[list[Request]]:
        most, case = self.models.most_tokens, self._case
        self.loop.sizes = _Pinned(most, case.prompt) if is_pinned else StepSizes(most, self.models.price)
        prompts = torch.randint(self.models.target.vocabulary, (case.batch, case.prompt)).tolist()
        yield (requests := self._start(prompts, {"max_tokens": min(_TOKENS, self.models.context - case.prompt)}))
        self._finish()
        for request in requests:
            list(request.stream)  # which raises if it has failed

    def _start(self, prompts: list[list[int]], settings: dict[str, Any]) -> list[Request]:
        """It returns once all have their first token."""
        chosen = Settings(temperature=self._temperature, **settings)
        requests = [Request(ids, replace(chosen, seed=ids[0]), None, Stream()) for ids in prompts]
        self.loop.scheduler.waiting.extend(requests)
        while not (requests[-1].generated or requests[-1].has_ended):
            self.loop.turn()
        return requests

    def _finish(self) -> int:
        """The steps that it has taken."""
        before = self.loop.steps
        while not self.loop.is_idle:
            self.loop.turn()
        return self.loop.steps - before


def _alone_ms(steps: Steps, slots: Sequence[int], tokens: int) -> float:
    before = (lengths := steps.lengths_of(len(slots))).clone()

    def step() -> None:
        steps(slots, tokens)
        lengths.copy_(before)

    return wall_ms(step, rewind=lambda: None)


@torch.no_grad()
def measure_speculation(case: Case, all_compiled: Any, gpu_lock: Any, draft: str, tokens: int | None) -> Comparison:
    """With no `draft`, prompt lookup."""
    try:
        model, temperature = random_model(case), 0 if draft else _NOISE
        runs = {"token": _Run(case, model, temperature)}
        drafting: dict[str, Any] = {"prompt_lookup_num_tokens": tokens or LOOKUP_TOKENS}
        if draft:
            assistant = random_model(replace(case, model=draft, weights=Case.weights))
            drafting = {"assistant_model": assistant, "num_assistant_tokens": tokens}
            runs["draft's token"] = _Run(case, assistant, temperature)
        runs["never accepted"] = ours = _Run(case, model, temperature, **drafting)
    finally:
        all_compiled.wait()
    with gpu_lock:
        ms = {name: run.turn_ms() for name, run in runs.items()}
        ms["cycle"], pinned = ours.turn_ms(is_pinned=True), _Pinned(ours.models.most_tokens, case.prompt)
        size = pinned.next(case.batch, ours.models.most_tokens)
        ms["its steps alone"] = ours.steps_ms(size)
        ms[f"token, were {size // 2} of {size - 1} accepted"] = ms["cycle"] / (size // 2 + 1)
        ours.loop.sizes = pinned
        error, accurate = Answers(model, ours.answer, case, pinned.staying).verdict()
    return Comparison(case, ms, error, accurate)
