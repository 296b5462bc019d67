"""The choice of a token, against the distribution that transformers' processors define."""

import pytest
import torch
import transformers as hf

from vdc_compiler.decoding.rules import Rules
from vdc_compiler.decoding.sampler import Sampler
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


def sampler_for(processors, logits, prompt):
    config = hf.GenerationConfig(do_sample=True)
    config._pad_token_tensor = None
    rules, token = Rules.of(prompt, logits, processors, [], config), torch.zeros_like(prompt[:, :1])
    return Sampler(rules.form, logits, token, Options(target=None if logits.is_cuda else "tiny")), rules, token


@pytest.mark.parametrize("name", SETTINGS)
def test_draws_are_those_of_multinomial(device, name):
    """With the same random numbers. In bfloat16, many scores are equal."""
    vocabulary = 128256 if device == "cuda" else 2500
    logits = (2 * torch.randn(3, vocabulary, device=device)).bfloat16()
    prompt = logits.topk(4).indices
    sampler, rules, token = sampler_for(SETTINGS[name], logits, prompt)
    sampler.start(rules)
    for seed in range(50 if device == "cuda" else 4):
        torch.manual_seed(seed)
        expected = torch.multinomial(hf.LogitsProcessorList(SETTINGS[name])(prompt, logits.float()).softmax(-1), 1)
        torch.manual_seed(seed)
        sampler.choose(logits)
        assert torch.equal(token, expected)
        prompt = torch.cat([prompt, token], dim=1)


@pytest.mark.parametrize("name", SETTINGS)
def test_frequencies_follow_the_exact_distribution(device, name):
    """Top-k and top-p both cut through a run of equal scores."""
    row = torch.tensor([1, 2, 0, 1, -1, 1, 2.5, 1, -3, 0, 1, 1, 0.5, 1, -2, 0], device=device)
    logits, prompt = row.expand(4000, -1).contiguous(), torch.full((4000, 1), 6, device=device)
    sampler, rules, token = sampler_for(SETTINGS[name], logits, prompt)
    counts = torch.zeros_like(row)
    for _ in range(5):
        sampler.start(rules)
        sampler.choose(logits)
        counts += token.flatten().bincount(minlength=len(row))
    scores = hf.LogitsProcessorList(SETTINGS[name])(prompt[:1].cpu(), logits[:1].cpu().double())
    expected, counts = scores.softmax(-1)[0] * 20000, counts.cpu()
    assert not counts[expected == 0].any()
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 45  # chi-squared: p < 1e-4 at 15 degrees
