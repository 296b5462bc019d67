"""Unmodified transformers decoders, through the accuracy gate."""

import re
from dataclasses import replace

import pytest
import torch
from static_steps import Decoding
from support import LLAMA, QWEN3, TINY, compiled, decoder, explain_step
from transformers import CompileConfig

from vdc_compiler.cli.gate import judge
from vdc_compiler.cli.models import SHAPES

SHORT = Decoding(batch=2, prompt=20, capacity=160, padding=3)
ONE_AT_A_TIME = pytest.mark.xdist_group("large")  # With its reference, each takes most of the GPU's memory.


def assert_passes(decoding, model, device):
    verdicts = decoding.judge(model, compiled(model, device))
    assert all(verdict.passed for verdict in verdicts.values()), verdicts


@pytest.mark.parametrize(
    ("shape", "dtype", "decoding"),
    [
        (LLAMA, torch.bfloat16, replace(SHORT, batch=1, padding=0, prompt=868, capacity=928)),  # KV splits from 897
        (LLAMA, torch.float16, replace(SHORT, batch=8, tokens=4, padding=2)),
        (QWEN3, torch.bfloat16, replace(SHORT, batch=3, tokens=2)),
        (QWEN3, torch.float16, replace(SHORT, batch=5, capacity=52)),  # fills the cache
        (QWEN3, torch.float32, SHORT),
    ],
    ids=lambda value: getattr(value, "family", None) or str(getattr(value, "batch", value)),
)
def test_steps_are_one_accurate_launch(device, launches, shape, dtype, decoding):
    if device == "cpu":  # The simulator is slow, so it takes only the last steps.
        decoding = replace(decoding, steps=6, prompt=decoding.prompt + (decoding.steps - 6) * decoding.tokens)
    assert_passes(decoding, decoder(shape, device, dtype), device)
    assert len(launches) == decoding.steps


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "decoding"),
    [
        ("qwen3-0.6b", torch.float16, Decoding(batch=3, tokens=2, padding=17)),
        ("llama-3.2-1b", torch.float16, Decoding(batch=8, padding=9, prompt=600)),
        ("qwen3-1.7b", torch.bfloat16, Decoding(batch=5, tokens=3, padding=9)),
        pytest.param("llama-3.1-8b", torch.bfloat16, Decoding(batch=8, tokens=4, padding=9), marks=ONE_AT_A_TIME),
        pytest.param("qwen3-8b", torch.float16, Decoding(batch=2, padding=40), marks=ONE_AT_A_TIME),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_published_shapes(memory_given_back, name, dtype, decoding):
    """Larger batches, since `vdc bench` checks these shapes' accuracy at batch 1."""
    assert_passes(decoding, decoder(SHAPES[name], "cuda", dtype), "cuda")


@pytest.mark.emulated
def test_generate(device, launches):
    model = decoder(TINY, device)
    config = CompileConfig(backend="vdcores")
    config._compile_all_devices = True
    prompt = torch.randint(3, 300, (2, 9), device=device)
    mask = torch.ones_like(prompt)
    mask[1, :4] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    settings |= {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(prompt, compile_config=config, **settings)
    assert len(launches) == 2

    whole = torch.cat([mask, torch.ones_like(prompt[:, :2])], dim=1)
    forced = {"attention_mask": whole, "position_ids": (whole.cumsum(1) - 1).clamp(min=0)}
    eager = model(ours.sequences[:, :-1], **forced).logits[:, 8:]
    reference = model.double()(ours.sequences[:, :-1], **forced).logits[:, 8:]
    assert judge(torch.stack(ours.logits, dim=1), eager, reference).passed


def without_mask(model):
    return lambda ids, past_key_values, attention_mask: model(ids, past_key_values=past_key_values)


def with_flipped_rope(model):
    def step(*args, **kwargs):
        with model.model.rotary_emb.register_forward_hook(lambda _, __, angles: (angles[0], -angles[1])):
            return model(*args, **kwargs)

    return step


def with_lost_write(model):
    def step(ids, past_key_values, **kwargs):
        layer = past_key_values.layers[-1]
        before = layer.values.clone()
        result = model(ids, past_key_values=past_key_values, **kwargs)
        layer.values.copy_(before)
        return result

    return step


@pytest.mark.parametrize("faulty", [without_mask, with_flipped_rope, with_lost_write])
def test_the_gate_catches_planted_faults(faulty):
    model = decoder(QWEN3)
    assert not SHORT.judge(model, faulty(model))["logits"].passed


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-0.6b"])
def test_a_layer_is_five_hops_and_no_new_code(name):
    few, more = (explain_step(replace(SHAPES[name], num_hidden_layers=layers)) for layers in (5, 6))
    assert more.to_dict()["hops"] - few.to_dict()["hops"] == 5
    assert more._plans[0].cuda == few._plans[0].cuda
    assert set(re.findall(r"(\d+) bytes spill", few._plans[0].binary.log)) == {"0"}
