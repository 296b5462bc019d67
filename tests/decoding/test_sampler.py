"""The choice of a token, against the distribution that transformers' processors define."""

from functools import partial
from math import log
from unittest.mock import patch

import pytest
import torch
import transformers as hf

from vdc_compiler import LaunchError
from vdc_compiler.decoding.hf.settings import read_rules
from vdc_compiler.decoding.loop import generate_tokens
from vdc_compiler.decoding.sampler import Sampler, Status, compile_choice
from vdc_compiler.runtime.options import Options

SETTINGS = {
    "temperature": [hf.TemperatureLogitsWarper(0.7)],
    "top-k": [hf.TopKLogitsWarper(7)],
    "all": [
        hf.RepetitionPenaltyLogitsProcessor(1.5),
        hf.TemperatureLogitsWarper(1.3),
        hf.TopKLogitsWarper(50),
        hf.TopPLogitsWarper(0.8),
    ],
    "top-p": [hf.TopPLogitsWarper(0.6)],
    "min-p": [hf.MinPLogitsWarper(0.2)],
}


class Loop:
    """The decode loop over a model that gives the same logits in every step, and counts its position."""

    can_run_ahead = True

    def __init__(self, processors, logits, prompt=None):
        self._prompt = torch.zeros_like(logits[:, :1], dtype=torch.int64) if prompt is None else prompt
        self._config = hf.GenerationConfig(do_sample=True)
        self._config._pad_token_tensor = None
        rules = read_rules(self._prompt, processors, [], self._config)(logits)
        choice = compile_choice(rules.form, Options(target=None if logits.is_cuda else "tiny"))
        self.position = self._prompt.new_zeros(1)
        self.sampler = Sampler(rules, choice, self._prompt[:, :1].clone(), self.position)

    def discount(self, steps):
        self.steps -= steps

    def step(self, sampler):
        self.steps += 1
        self.position.add_(1)
        sampler.choose(self._logits)
        return self._logits

    def __call__(self, processors, logits, tokens=1):
        self._logits, self.steps = logits, 0
        self.position.zero_()
        self.sampler.start(read_rules(self._prompt, processors, [], self._config)(logits))
        return torch.stack(list(generate_tokens(self, self.sampler, logits, tokens)), dim=1)

    def assert_draws_as_multinomial(self, processors, logits, tokens=1):
        """With the same random numbers, and no more of them."""
        torch.manual_seed(0)
        ids = self._prompt
        for _ in range(tokens):
            with patch.object(torch, "sort", partial(torch.sort, stable=True)):  # or top-p keeps any of equal scores
                scores = hf.LogitsProcessorList(processors)(ids, logits.float())
            ids = torch.cat([ids, torch.multinomial(scores.softmax(-1), 1)], dim=1)
        following = torch.rand(1, device=logits.device)
        torch.manual_seed(0)
        drawn = self(processors, logits, tokens)
        assert torch.equal(drawn, ids[:, -tokens:].cpu())
        assert torch.rand(1, device=logits.device) == following and self.position == self.steps == tokens - 1
        return drawn


@pytest.mark.parametrize("name", SETTINGS)
def test_draws_are_those_of_multinomial(device, name):
    """In bfloat16, many scores are equal."""
    logits = (2 * torch.randn(3, 128256 if device == "cuda" else 2500, device=device)).bfloat16()
    loop = Loop(SETTINGS[name], logits, prompt=logits.topk(4).indices)
    loop.assert_draws_as_multinomial(SETTINGS[name], logits, tokens=50 if device == "cuda" else 4)


def test_top_p_ends_anywhere_in_a_run_of_ties(device):
    """One token of weight 100 among 400 of weight 1, all of which top-k keeps. Only 64 are ranked."""

    def settings(top_p):
        return [hf.RepetitionPenaltyLogitsProcessor(1.01), hf.TopKLogitsWarper(20), hf.TopPLogitsWarper(top_p)]

    logits = torch.full((6, 900), -1.0, device=device)
    logits[:, 50:850:2], logits[:, 3] = 0, log(100)
    loop = Loop(settings(0.5), logits)
    drawn = [loop.assert_draws_as_multinomial(settings(top_p), logits, 3) for top_p in (0.251, 0.331, 0.601, 0.999)]
    assert len(torch.cat(drawn).unique()) > 15

    logits = torch.randn_like(logits)
    logits[1, 7], logits[2, 9], logits[3], logits[4, 3:] = torch.nan, torch.inf, -torch.inf, -torch.inf
    for top_p in (0.0, 0.9):  # rows without a distribution are reported
        with pytest.raises(LaunchError, match="cannot be drawn"):
            loop(settings(top_p), logits)
        tokens, statuses = loop.sampler.choices[0, :, :5].tolist()
        assert statuses == [Status.RUNNING, *[Status.NO_DISTRIBUTION] * 3, Status.RUNNING]
        assert tokens[4] < 3 and (top_p or tokens[0] == logits[0].argmax())


def test_top_k_keeps_every_tie(device):
    logits, processors = torch.full((24, 1300), -1.0, device=device), [hf.TopKLogitsWarper(20)]
    logits[:, 50:1250:3], logits[:, 3::700] = 0, 2
    assert Loop(processors, logits).assert_draws_as_multinomial(processors, logits).min() < 1000


def test_settings_are_not_rounded_to_the_default_type(device):
    """Only a penalty of more than 1.002 puts the second token ahead, and the temperature then makes it certain."""
    logits = torch.tensor([[100.0, 99.8, 0, 0]], device=device)
    processors = [hf.RepetitionPenaltyLogitsProcessor(1.003), hf.TemperatureLogitsWarper(0.001)]
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert Loop(processors, logits)(processors, logits).item() == 1
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", SETTINGS)
def test_frequencies_follow_the_exact_distribution(device, name):
    """Top-k and top-p both cut through a run of equal scores."""
    row = torch.tensor([1, 2, 0, 1, -1, 1, 2.5, 1, -3, 0, 1, 1, 0.5, 1, -2, 0], device=device)
    logits, prompt = row.expand(4000, -1).contiguous(), torch.full((4000, 1), 6, device=device)
    loop = Loop(SETTINGS[name], logits, prompt)
    counts = sum(loop(SETTINGS[name], logits).flatten().bincount(minlength=len(row)) for _ in range(5))
    scores = hf.LogitsProcessorList(SETTINGS[name])(prompt[:1].cpu(), logits[:1].cpu().double())
    expected = scores.softmax(-1)[0] * 20000
    assert not counts[expected == 0].any()
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 45  # chi-squared: p < 1e-4 at 15 degrees
