"""The engine's draws, against the distribution that transformers' processors define."""

from math import inf, log

import pytest
import torch
import transformers as hf
from support import assert_follows, gpu_of

from vdc_compiler.runtime.options import Options
from vdc_compiler.serving.code import Code
from vdc_compiler.serving.request import Request
from vdc_compiler.serving.sampler import Form, Sampler
from vdc_compiler.serving.settings import Settings

WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
}
CASES = [
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 7},
    {"temperature": 1.3, "top_k": 50, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.2},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 2.0, "top_k": 100, "min_p": 0.01},
]


def draws(logits, cases, steps, form=None, target=None):
    """`[row, step]`. Each row has a seed of its own."""
    vocabulary, code, chosen = len(logits), Code(Options(target=target).for_decoding(logits.device.type)), []
    sampler = Sampler(len(cases), 1, 1 + steps, vocabulary, logits.device, code)
    requests = [Request([0], Settings(max_tokens=steps, seed=n, **case), None, None) for n, case in enumerate(cases)]
    for row, request in enumerate(requests):
        sampler.start(request)
        sampler.copy(None, row)
    form, state = form or max(Form.of(each, vocabulary) for each in requests), sampler.of_step(len(cases), 1)
    for _ in range(steps):
        chosen.append(sampler.choose(logits.repeat(len(cases), 1, 1), state, form))
        state.lengths += 1
    return torch.cat(chosen, dim=1).cpu()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_distribution(case):
    logits = 2 * torch.randn(200)
    warpers = hf.LogitsProcessorList(WARPERS[name](value) for name, value in case.items())
    with torch.compiler.set_stance("force_eager"):
        assert_follows(draws(logits, [case] * 64, 150), warpers(None, logits[None])[0].softmax(0))


@pytest.mark.parametrize("top_k", [0, 2])
def test_top_p_takes_only_as_many_ties_as_it_needs(top_k):
    logits = torch.tensor([log(100), *[0] * 400])
    with torch.compiler.set_stance("force_eager"):
        tokens = draws(logits, [{"temperature": 1.0, "top_p": 0.33, "top_k": top_k}] * 64, 100)
    assert_follows((tokens > 0).long(), torch.tensor([100, 65]) / 165)
    assert len(tokens.unique()) > 350


@pytest.mark.emulated
def test_the_backend_draws_as_eager_mode_does(device):
    logits = (2 * torch.randn(333, device=device)).bfloat16()
    adjusted = {"temperature": 1.0, "logit_bias": {int(logits.argmax()): -inf}, "frequency_penalty": 2.0}
    for cases in ([{}, CASES[0]], [*CASES[1:4], adjusted]):
        ours = draws(logits, cases, 4)
        with torch.compiler.set_stance("force_eager"):
            assert torch.equal(ours, draws(logits, cases, 4))
            assert torch.equal(ours, draws(logits, cases, 4, Form.SORTED))


@pytest.mark.emulated
def test_a_dead_row_is_not_gathered_from(device):
    """Each row has several SMs, which fetch its best score from a place that an earlier stage has found."""
    logits, cases = 2 * torch.randn(151_936, device=device), CASES[1:3]
    ours = draws(logits, cases, 1, target=gpu_of(12) if device == "cpu" else None)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(ours, draws(logits, cases, 1))
