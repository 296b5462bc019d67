"""Chooses each request's next token on the device. It is plain PyTorch, which the backend makes one launch of.

A draw is a race of exponentials, as in `torch.multinomial`, and takes the same random numbers.
"""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum
from functools import partial
from math import inf, log
from types import SimpleNamespace

import torch
from torch import Tensor

from ..runtime.executable import Executable
from ..runtime.options import Options
from .compiled import Compiled, equate_shapes, mark_varying
from .rules import UNLIMITED, Form, Rules

KEPT_CHOICES = 4
_MAX_TOP_K = 256  # To rank more tokens than this, a full sort on ATen is quicker than our `topk`.


class Status(IntEnum):
    FINISHED = 0
    RUNNING = 1
    NO_DISTRIBUTION = 2
    UNDECIDED = 3  # Top-p ends among tied tokens that are not ranked. Nothing has been chosen, for any request.


def compile_choice(form: Form, options: Options) -> Compiled:
    """The code of a `Sampler`, which any number of them can share."""
    fallback = "aten" if form.ranked > _MAX_TOP_K else "error"  # our `topk` is stable, and ATen's is not
    return Compiled(_choose, partial(Executable, options=replace(options, fallback=fallback)))


class Sampler:
    """Puts each choice into `token`, which is the input of the model's next step.

    When every request has finished, or the choice is undecided, it leaves `token` as it is and subtracts one from the
    step's `counters`. A step that was queued ahead then repeats the last one, so it cannot index past any table.
    """

    def __init__(self, rules: Rules, choice: Compiled, token: Tensor, counters: Tensor) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=token.device)

        requests, vocabulary, form = len(token), rules.vocabulary, rules.form
        self._form, self._choice = form, choice
        self.choices = zeros(KEPT_CHOICES, 2, requests)
        """A ring of the last steps' tokens and statuses, for the host to read."""
        self.noise = zeros(requests, vocabulary * form.samples, dtype=torch.float32)
        """Fill it with exponential numbers before each choice. A replayed choice could not draw new ones itself."""
        self._state = SimpleNamespace(
            token=token,
            counters=counters,
            choices=self.choices,
            step=zeros(1),
            running=zeros(requests, dtype=torch.bool),
            integers=zeros(2),
            floats=zeros(4, dtype=torch.float32),
            is_end=zeros(vocabulary, dtype=torch.bool),
            banned_until=zeros(vocabulary, dtype=torch.int32),
            seen=zeros(requests, vocabulary * form.penalises, dtype=torch.bool),
            noise=self.noise,
        )
        for tensor in (token, counters, self.noise, self._state.running, self._state.seen):
            mark_varying(tensor, 0)
        mark_varying(self.choices, 2)
        self._settings: Rules | None = None  # those that the device has

    def start(self, rules: Rules) -> None:
        """For a new batch of requests. `rules` must have the form that the sampler was made for."""

        self._state.step.zero_()
        self._state.running.fill_(True)
        if rules.seen is not None:
            self._state.seen.copy_(rules.seen)
        if (settings := replace(rules, seen=None, max_tokens=UNLIMITED)) != self._settings:
            self._settings = None  # until all of them are there
            self._upload(rules)
            self._settings = settings

    def _upload(self, rules: Rules) -> None:
        def in_vocabulary(tokens: list[int]) -> list[int]:
            return [token for token in tokens if 0 <= token < rules.vocabulary]

        state = self._state
        floats = [rules.penalty, 1 / rules.temperature, rules.top_p or 0, log(rules.min_p) if rules.min_p else -inf]
        state.integers.copy_(torch.tensor([rules.pad, min(rules.top_k or inf, rules.vocabulary)]))
        state.floats.copy_(torch.tensor(floats, dtype=torch.float32))
        state.is_end.zero_()[in_vocabulary(rules.end_tokens)] = True
        state.banned_until.zero_()
        for ban in sorted(rules.bans, key=lambda ban: ban.steps):
            state.banned_until[in_vocabulary(ban.tokens)] = ban.steps

    def choose(self, logits: Tensor) -> None:
        self._choice(mark_varying(_as_rows(logits), 0), self._state, self._form)

    def decide(self, logits: Tensor) -> None:
        """Makes an `UNDECIDED` choice again, with every token ranked. It is rare, so it runs in eager mode."""
        self._state.counters.add_(1)
        _choose(_as_rows(logits), self._state, self._form._replace(ranked=UNLIMITED))


def _as_rows(logits: Tensor) -> Tensor:
    """Detached from their base, on whose shape Dynamo would otherwise guard."""
    return logits.contiguous().view(len(logits), -1).detach()


def _choose(logits: Tensor, state: SimpleNamespace, form: Form) -> None:
    (pad, top_k), (penalty, inverse_temperature, top_p, log_min_p) = state.integers.unbind(), state.floats.unbind()
    equate_shapes([logits, state.token, state.running, state.noise, state.seen, state.choices[0, 0]], axes=1)
    scores = logits.float()
    if form.penalises:
        scores = torch.where(state.seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    scores = scores.masked_fill(state.step < state.banned_until, -inf) * inverse_temperature
    noise, is_undecided = state.noise, state.running.new_zeros(())
    if form.ranked:
        scores, tokens, is_unknown = _candidates(scores, noise, top_k, top_p, form)
        noise, is_undecided = noise.gather(1, tokens), (state.running & is_unknown).any()
    race = scores - noise.clamp(min=1e-38).log() if form.samples else scores
    if form.min_p:
        race = race.masked_fill(scores < scores.amax(1, keepdim=True) + log_min_p, -inf)
    best, token = race.max(1)
    if form.ranked:
        token = tokens.gather(1, token[:, None])[:, 0]

    emitted = torch.where(state.running, token, pad)
    running = state.running & (is_undecided | ~state.is_end[token])
    status = running.long().masked_fill(state.running & ~best.isfinite() & form.samples, Status.NO_DISTRIBUTION.value)
    status = status.masked_fill(is_undecided, Status.UNDECIDED.value)
    if form.penalises:
        state.seen.scatter_(1, token[:, None], state.seen.gather(1, token[:, None]) | ~is_undecided)
    state.choices.index_copy_(0, state.step % KEPT_CHOICES, torch.stack([emitted, status])[None])
    repeats_step = is_undecided | ~running.any()
    state.token.copy_(torch.where(repeats_step, state.token, emitted[:, None]))
    state.counters.sub_(repeats_step.long())
    state.running.copy_(running)
    state.step.add_(~is_undecided)


def _candidates(
    scores: Tensor, noise: Tensor, top_k: Tensor, top_p: Tensor, form: Form
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores and tokens of all that could win, and the requests for which that is not known.

    A score that top-k or top-p removes is -inf. As in transformers, top-k keeps every token that ties with the k-th,
    and top-p prefers the later of equal scores. There may be more ties than ranked tokens. If they all stay, only the
    one with the least noise can win, so it is the last candidate. If top-p ends among those not ranked, we cannot tell.
    """
    backwards = scores.flip(1)
    if form.ranked > _MAX_TOP_K:
        best, from_end = (part[:, : form.ranked] for part in backwards.sort(dim=1, descending=True, stable=True))
    else:
        best, from_end = backwards.topk(form.ranked)
    kth = best.index_select(1, top_k[None] - 1)
    is_removed, is_tied, splits_ties = best < kth, scores == kth, torch.zeros_like(kth, dtype=torch.bool)
    if form.top_p:
        weights, tie_weight = (best - best[:, :1]).exp(), (kth - best[:, :1]).exp()
        above = weights.masked_fill(best <= kth, 0).sum(1, keepdim=True)
        total = above + tie_weight * is_tied.sum(1, keepdim=True, dtype=torch.int32)
        mass = (top_p * total).clamp(min=0.5)  # the best token, whose weight is 1, always stays
        is_removed |= weights.cumsum(1) - weights >= mass
        if form.ranked < scores.shape[1]:
            splits_ties = total - tie_weight >= mass
    luckiest = noise.masked_fill(~is_tied, inf).argmin(1, keepdim=True)
    kept, tokens = best.masked_fill(is_removed, -inf), scores.shape[1] - 1 - from_end
    kept, tokens = torch.cat([kept, kept[:, -1:]], 1), torch.cat([tokens, luckiest], 1)
    return kept, tokens, splits_ties[:, 0] & (kept[:, -1] > -inf)
