"""Reads `generate`'s logits processors and stopping criteria as numbers that the device can work with."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation as hf

_FOR_EVER = (1 << 31) - 1

# The order in which the sampler applies them. Bans may also come before the penalty.
_ORDER = (
    hf.RepetitionPenaltyLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.MinPLogitsWarper,
)


class NeedsHost(Exception):
    """Its message names the setting."""


class Form(NamedTuple):
    """What a sampler is compiled for. The numbers may change from one request to the next."""

    samples: bool
    penalises: bool
    ranked: int  # how many of the best tokens are put in order
    top_p: bool
    min_p: bool


@dataclass
class Rules:
    vocabulary: int
    samples: bool
    pad: int
    tokens: int = _FOR_EVER  # at most
    ends: list[int] = field(default_factory=list)
    bans: list[tuple[list[int], int]] = field(default_factory=list)  # some tokens, and for how many steps
    seen: Tensor | None = None  # [request, token]: what the penalty is for
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float = 0.0

    @staticmethod
    def of(prompt: Tensor, logits: Tensor, processors: Any, criteria: Any, config: Any) -> Rules:
        for name in ("output_scores", "output_logits"):
            if config.return_dict_in_generate and getattr(config, name):
                raise NeedsHost(f"`{name}`")
        pad = config._pad_token_tensor
        rules = Rules(logits.shape[-1], bool(config.do_sample), 0 if pad is None else int(pad))
        for criterion in criteria:
            if type(criterion) is hf.MaxLengthCriteria:
                rules.tokens = min(rules.tokens, max(criterion.max_length - prompt.shape[1], 1))
            elif type(criterion) is hf.EosTokenCriteria:
                rules.ends += criterion.eos_token_id.flatten().tolist()
            else:
                raise NeedsHost(type(criterion).__name__)
        allowed: tuple[type, ...] = _ORDER
        for processor in processors:
            if (ban := _ban(processor, prompt.shape[1])) and hf.TopKLogitsWarper in allowed:
                rules.bans.append(ban)
            elif type(processor) in allowed and _is_plain(processor, prompt.shape[1], rules.samples):
                allowed = allowed[allowed.index(type(processor)) + 1 :]
                rules._take(processor, prompt, logits)
            else:
                raise NeedsHost(type(processor).__name__)
        return rules

    def _take(self, processor: Any, prompt: Tensor, logits: Tensor) -> None:
        for name in ("penalty", "temperature", "top_k", "top_p", "min_p"):
            setattr(self, name, getattr(processor, name, getattr(self, name)))
        if type(processor) is hf.RepetitionPenaltyLogitsProcessor:  # it knows which of the prompt's tokens count
            self.seen = processor(prompt.to(logits.device), torch.ones_like(logits, dtype=torch.float32)) != 1

    @property
    def form(self) -> Form:
        """A few more than `top_k` are ranked, since scores that equal the last of those stay too."""
        ranked = 0 if self.top_p is None else self.vocabulary
        if self.top_k is not None:
            ranked = min(max(1 << (self.top_k + self.top_k // 4).bit_length(), 64), self.vocabulary)
        return Form(self.samples, self.seen is not None, ranked, self.top_p is not None, self.min_p > 0)


def _is_plain(processor: Any, prompt_length: int, samples: bool) -> bool:
    if not samples and type(processor) in (hf.TopKLogitsWarper, hf.TopPLogitsWarper):
        return False  # the sampler ranks for a draw, where the noise decides between equal scores
    ignored = getattr(processor, "prompt_ignore_length", None)
    keeps_one = getattr(processor, "min_tokens_to_keep", 1) == 1 and getattr(processor, "filter_value", -inf) == -inf
    return keeps_one and not (isinstance(ignored, int) and ignored > prompt_length)


def _ban(processor: Any, prompt_length: int) -> tuple[list[int], int] | None:
    if type(processor) is hf.MinLengthLogitsProcessor:
        tokens, until = processor.eos_token_id, processor.min_length
    elif type(processor) is hf.MinNewTokensLengthLogitsProcessor:
        tokens, until = processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens
    elif type(processor) is hf.SuppressTokensLogitsProcessor:
        tokens, until = processor.suppress_tokens, _FOR_EVER
    elif type(processor) is hf.SuppressTokensAtBeginLogitsProcessor and processor.begin_index == prompt_length:
        tokens, until = processor.begin_suppress_tokens, prompt_length + 1
    else:
        return None
    return tokens.flatten().tolist(), min(until - prompt_length, _FOR_EVER)
