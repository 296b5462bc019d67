"""Reads `generate`'s logits processors and stopping criteria as the sampler's `Rules`."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import generation as hf

from ..rules import UNLIMITED, Ban, Rules
from .allow_list import is_library_code

# The order in which the sampler applies them. A ban gives the same result anywhere before top-k.
_ORDER = (
    hf.RepetitionPenaltyLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.MinPLogitsWarper,
)


class NeedsHost(Exception):
    """The sampler has no rule for a setting, which the message names."""


def read_rules(prompt: Tensor, processors: Any, criteria: Any, config: Any) -> Callable[[Tensor], Rules]:
    """The rules are complete once they are given the prompt's logits, and that does not wait for the device."""
    for name in ("output_scores", "output_logits"):
        if config.return_dict_in_generate and getattr(config, name):
            raise NeedsHost(f"`{name}`")
    for callback in (*criteria, *processors):
        if not is_library_code(type(callback).__call__):
            raise NeedsHost(type(callback).__name__)
    pad, length = config._pad_token_tensor, prompt.shape[1]
    rules = Rules(0, bool(config.do_sample), 0 if pad is None else int(pad))
    for criterion in criteria:
        if type(criterion) is hf.MaxLengthCriteria:
            rules.max_tokens = min(rules.max_tokens, max(criterion.max_length - length, 1))
        elif type(criterion) is hf.EosTokenCriteria:
            rules.end_tokens += criterion.eos_token_id.flatten().tolist()
        else:
            raise NeedsHost(type(criterion).__name__)
    allowed: tuple[type, ...] = _ORDER
    for processor in processors:
        if (ban := _ban(processor, length)) and hf.TopKLogitsWarper in allowed:
            rules.bans.append(ban)
        elif type(processor) in allowed and _has_rule(processor, length, rules.samples):
            allowed = allowed[allowed.index(type(processor)) + 1 :]
            for name in ("penalty", "temperature", "top_k", "top_p", "min_p"):
                setattr(rules, name, getattr(processor, name, getattr(rules, name)))
        else:
            raise NeedsHost(type(processor).__name__)
    return partial(_completed, rules, prompt, processors)


def _completed(rules: Rules, prompt: Tensor, processors: Any, logits: Tensor) -> Rules:
    rules.vocabulary = logits.shape[-1]
    for processor in processors:
        if type(processor) is hf.RepetitionPenaltyLogitsProcessor:  # the scores that it changes are the prompt's tokens
            rules.seen = processor(prompt.to(logits.device), torch.ones_like(logits, dtype=torch.float32)) != 1
    return rules


def _has_rule(processor: Any, prompt_length: int, samples: bool) -> bool:
    if not samples and type(processor) in (hf.TopKLogitsWarper, hf.TopPLogitsWarper):
        return False  # the sampler's ranking needs noise to decide between equal scores
    ignored = getattr(processor, "prompt_ignore_length", None)  # a number, or a tensor with one for each request
    if ignored is not None and torch.as_tensor(ignored).max() > prompt_length:
        return False  # the sampler penalises every new token
    return getattr(processor, "min_tokens_to_keep", 1) == 1 and getattr(processor, "filter_value", -inf) == -inf


def _ban(processor: Any, prompt_length: int) -> Ban | None:
    if type(processor) is hf.MinLengthLogitsProcessor:
        tokens, until = processor.eos_token_id, processor.min_length
    elif type(processor) is hf.MinNewTokensLengthLogitsProcessor:
        tokens, until = processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens
    elif type(processor) is hf.SuppressTokensLogitsProcessor:
        tokens, until = processor.suppress_tokens, UNLIMITED
    elif type(processor) is hf.SuppressTokensAtBeginLogitsProcessor and processor.begin_index == prompt_length:
        tokens, until = processor.begin_suppress_tokens, prompt_length + 1
    else:
        return None
    return Ban(tokens.flatten().tolist(), min(until - prompt_length, UNLIMITED))
