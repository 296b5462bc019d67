"""The engine on the backend: it compiles all that it needs before it starts."""

import gc
from functools import partial

import pytest
import torch
from engines import alone, ids_of, random_ids, tiny
from torch._dynamo.utils import counters

from vdc_compiler import Engine
from vdc_compiler.decoding.pages import MIN_TABLE_PAGES, PAGE_TOKENS
from vdc_compiler.serving.hf import warm_up
from vdc_compiler.serving.pacing import ChunkSize
from vdc_compiler.serving.prefixes import SharedPool

SETTINGS = [{}, {"temperature": 2.0, "top_k": 1}, {"temperature": 2.0, "top_p": 0.0}, {"logprobs": 2}]


@pytest.mark.parametrize("name", ["wide-window", "lfm2", "qwen3.5", "glm-4.7"])
def test_nothing_is_compiled_after_the_start(device, name, plans, warmed_as_on_a_gpu, caplog, monkeypatch):
    monkeypatch.setattr(warm_up, "ChunkSize", partial(ChunkSize, slices=2))  # as a GPU's pace would
    model, text = tiny(name, device), random_ids(MIN_TABLE_PAGES * PAGE_TOKENS - 2)
    prompts = [text[:5], text[:270], text[3:129], text[:280], text[7:8], text[9:30], text]
    expected = [alone(model, prompt, 4 + number) for number, prompt in enumerate(prompts)]
    with torch.device(device), Engine(model, rows=4 if device == "cpu" else 16, context=2048) as engine:
        compiled = len(plans), counters["stats"]["unique_graphs"]

        def submit(number):
            return engine.submit(prompts[number], max_tokens=4 + number, **SETTINGS[number % len(SETTINGS)])

        assert list(map(ids_of, list(map(submit, range(len(prompts) - 1))))) == expected[:-1]
        assert ids_of(last := submit(len(prompts) - 1)) == expected[-1] and last.reused_tokens
        assert (len(plans), counters["stats"]["unique_graphs"]) == compiled
    assert ("prompts run in eager mode" in caplog.text) == (name != "wide-window")
    assert not any(type(x) is SharedPool for x in gc.get_objects())


def test_a_model_that_knows_one_position_serves_one_row(device, caplog):
    """Its layers without RoPE scale their queries by the cache's length."""
    model, prompts = tiny("llama4", device, no_rope_layers=[0], floor_scale=2, attn_scale=5.0), [[1], random_ids(9)]
    with Engine(model, rows=2, context=64) as engine:
        streams = [engine.submit(prompt, max_tokens=4) for prompt in prompts]
        assert list(map(ids_of, streams)) == [alone(model, prompt, 4) for prompt in prompts]
    assert "requests take turns" in caplog.text
