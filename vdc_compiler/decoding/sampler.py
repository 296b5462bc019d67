"""Chooses each request's next token on the device. It is plain PyTorch, which the backend makes one launch of.

A draw is a race of exponentials, as in `torch.multinomial`, and takes the same random numbers.
"""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum
from math import inf, log
from types import SimpleNamespace

import torch
from torch import Tensor

from ..runtime.options import Options
from .replay import Compiled
from .rules import Form, Rules

KEPT_CHOICES = 4
_MAX_SELECTED = 256  # of a row's best; more take a sort, which ATen is quicker at


class Status(IntEnum):
    FINISHED = 0
    GOING = 1
    NO_DISTRIBUTION = 2


class Sampler:
    def __init__(self, form: Form, logits: Tensor, token: Tensor, options: Options) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=logits.device)

        (requests, vocabulary), self._form = logits.shape, form
        self.choices = zeros(KEPT_CHOICES, 2, requests)
        """A ring of the last steps' tokens and statuses, for the host to read."""
        self._state = SimpleNamespace(
            token=token,
            choices=self.choices,
            step=zeros(1),
            going=zeros(requests, dtype=torch.bool),
            integers=zeros(2),
            floats=zeros(4, dtype=torch.float32),
            is_end=zeros(vocabulary, dtype=torch.bool),
            banned_until=zeros(vocabulary, dtype=torch.int32),
            seen=zeros(requests, vocabulary * form.penalises, dtype=torch.bool),
            noise=zeros(requests, vocabulary * form.samples, dtype=torch.float32),
        )
        fallback = "aten" if form.ranked > _MAX_SELECTED else "error"  # our `topk` is stable, and ATen's is not
        self._choose = Compiled(_choose, replace(options, fallback=fallback))

    def start(self, rules: Rules) -> None:
        def known(tokens: list[int]) -> list[int]:
            return [token for token in tokens if 0 <= token < rules.vocabulary]

        state, least = self._state, log(rules.min_p) if rules.min_p else -inf
        state.step.zero_()
        state.going.fill_(True)
        state.integers.copy_(torch.tensor([rules.pad, min(rules.top_k or inf, rules.vocabulary)]))
        state.floats.copy_(torch.tensor([rules.penalty, 1 / rules.temperature, rules.top_p or 0, least]))
        state.is_end.zero_()[known(rules.ends)] = True
        state.banned_until.zero_()
        for tokens, steps in sorted(rules.bans, key=lambda ban: ban[1]):
            state.banned_until[known(tokens)] = steps
        if rules.seen is not None:
            state.seen.copy_(rules.seen)

    def choose(self, logits: Tensor) -> None:
        if self._form.samples:
            self._state.noise.exponential_()
        self._choose(logits.contiguous().view(-1), self._state, self._form)


def _choose(logits: Tensor, state: SimpleNamespace, form: Form) -> None:
    (pad, top_k), (penalty, coldness, top_p, log_min_p) = state.integers.unbind(), state.floats.unbind()
    scores = logits.view(len(state.going), -1).float()
    if form.penalises:
        scores = torch.where(state.seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    scores = scores.masked_fill(state.step < state.banned_until, -inf) * coldness
    noise = state.noise
    if form.ranked:
        scores, tokens = _finalists(scores, noise, top_k, top_p, form)
        noise = noise.gather(1, tokens)
    race = scores - noise.clamp(min=1e-38).log() if form.samples else scores
    if form.min_p:
        race = race.masked_fill(scores < scores.amax(1, keepdim=True) + log_min_p, -inf)
    best, token = race.max(1)
    if form.ranked:
        token = tokens.gather(1, token[:, None])[:, 0]

    fed = torch.where(state.going, token, pad)
    going = state.going & ~state.is_end[token]
    status = going.long().masked_fill(state.going & ~best.isfinite() & form.samples, Status.NO_DISTRIBUTION.value)
    if form.penalises:
        state.seen.scatter_(1, token[:, None], True)
    state.choices.index_copy_(0, state.step % KEPT_CHOICES, torch.stack([fed, status])[None])
    state.token.copy_(torch.where(state.going.any(), fed, token)[:, None])  # a wasted step must not meet a bad pad
    state.going.copy_(going)
    state.step.add_(1)


def _finalists(scores: Tensor, noise: Tensor, top_k: Tensor, top_p: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """The scores and tokens of all that could win. A score that top-k or top-p cuts is -inf.

    As in transformers, top-k keeps all that equal its last, and top-p the later ones of equal scores. A run of equal
    scores may outlast those that are ranked, but only the one with the least noise can win.
    """
    backwards = scores.flip(1)
    if form.ranked > _MAX_SELECTED:
        best, from_end = (own[:, : form.ranked] for own in backwards.sort(dim=1, descending=True, stable=True))
    else:
        best, from_end = backwards.topk(form.ranked)
    floor = best.index_select(1, top_k[None] - 1)
    is_cut, at_floor = best < floor, scores == floor
    if form.top_p:
        weights, floor_weight = (best - best[:, :1]).exp(), (floor - best[:, :1]).exp()
        above = weights.masked_fill(best <= floor, 0).sum(1, keepdim=True)
        total = above + floor_weight * at_floor.sum(1, keepdim=True, dtype=torch.int32)
        is_cut |= weights.cumsum(1) - weights >= (top_p * total).clamp(min=0.5)  # the first, of weight 1, stays
    luckiest = noise.masked_fill(~at_floor, inf).argmin(1, keepdim=True)
    kept = best.masked_fill(is_cut, -inf)
    return torch.cat([kept, kept[:, -1:]], 1), torch.cat([scores.shape[1] - 1 - from_end, luckiest], 1)
