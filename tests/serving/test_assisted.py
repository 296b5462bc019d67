"""`decode` with `generate`'s arguments for drafts."""

import gc
import logging
import re
import weakref
from contextlib import nullcontext

import pytest
import torch
import transformers
from engines import byte_tokenizer, random_ids, tiny
from families import GROUPED, VOCABULARY, causal_model
from generation import Listener, ours, prompts, theirs, warnings_in
from histories import drain, loop_of, submit
from safetensors.torch import load_file, save_file
from support import assert_follows
from torch._dynamo.utils import counters
from transformers.generation.candidate_generator import MTPCandidateGenerator

from vdc_compiler import CompileError, Engine
from vdc_compiler.serving import draws, prefixes
from vdc_compiler.serving.hf import warm_up


@pytest.fixture
def assisted(caplog):
    """Checks the tokens and the streamer against `generate` with no draft. It gives the tokens accepted and drafted."""

    def check(model, drafting, **settings):
        listeners, settings = (Listener(), Listener()), {"max_new_tokens": 12} | settings
        with caplog.at_level(logging.INFO, "vdc_compiler"):
            tokens = ours(model, **settings, **drafting, streamer=listeners[0])
        assert torch.equal(tokens, theirs(model, **settings, streamer=listeners[1]))
        assert listeners[0].heard == listeners[1].heard
        return tuple(map(int, re.findall(r"(\d+) of (\d+) drafted", caplog.text)[-1]))

    return check


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    """A saved GLM-4-MoE. Its last layer becomes the head, at the number that the published checkpoints give it."""
    folder, experts = tmp_path_factory.mktemp("glm"), {"n_routed_experts": 4, "num_experts_per_tok": 2}
    settings = GROUPED | experts | {"moe_intermediate_size": 32, "first_k_dense_replace": 0, "num_hidden_layers": 3}
    torch.manual_seed(0)
    (model := causal_model("glm4_moe", settings).float()).save_pretrained(folder)
    model.config.num_hidden_layers = 2
    model.config.save_pretrained(folder)
    head = {f"{name}.weight": 1 + 0.2 * torch.randn(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    head["eh_proj.weight"] = torch.cat([torch.eye(64), 0.03 * torch.randn(64, 64)], dim=1)
    weights = load_file(file := folder / "model.safetensors") | {f"model.layers.2.{k}": x for k, x in head.items()}
    save_file(weights, file, {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    return model


def test_a_draft_model_on_the_backend(device, assisted, plans, warmed_as_on_a_gpu):
    model = tiny("mistral", device)
    drafting = {"assistant_model": model, "num_assistant_tokens": 2}
    accepted, drafted = assisted(model, drafting, **prompts(model, 6))
    assert not any(type(x) is prefixes.SharedPool for x in gc.get_objects())
    compiled = len(plans), counters["stats"]["unique_graphs"]
    assert accepted == drafted > 0 and assisted(model, drafting, **prompts(model, 200), max_new_tokens=4)[0]
    assert (len(plans), counters["stats"]["unique_graphs"]) == compiled


def test_lookup_for_a_recurrent_model_on_the_backend(device, assisted, warmed_as_on_a_gpu):
    model = tiny("lfm2", device)
    batch = prompts(model, *([40, 3] if device == "cuda" else [40])) | {"suppress_tokens": list(range(3, VOCABULARY))}
    accepted, drafted = assisted(model, {"prompt_lookup_num_tokens": 2}, **batch, repetition_penalty=1.1)
    assert 0 < accepted < drafted


def test_a_head_on_the_backend(assisted, with_head):
    assert assisted(with_head, {"use_mtp": True}, **prompts(with_head, 5), max_new_tokens=6)[1]


def test_a_head_drafts_what_it_does_in_transformers(eager, assisted, with_head, monkeypatch):
    assert assisted(with_head, {"use_mtp": True}, **prompts(with_head, 150, 1, 9))[1]
    prompt, expected, drafted = random_ids(20), {}, {}
    get_candidates = MTPCandidateGenerator.get_candidates

    def their_draft(self, input_ids, **more):
        ids, logits = get_candidates(self, input_ids, **more)
        expected[ids.shape[1]] = logits
        return ids, logits

    def our_draft(logits, state, lengths):
        drafted[int(lengths) + 1] = logits[:, -1:]
        return propose(logits, state, lengths)

    monkeypatch.setattr(MTPCandidateGenerator, "get_candidates", their_draft)
    with_head.generate(torch.tensor([prompt]), use_mtp=True, max_new_tokens=12)
    (loop := loop_of(with_head, use_mtp=True)).sizes.next = lambda *_: 2
    propose, loop.runner.drafter._propose = loop.runner.drafter._propose, our_draft
    submit(loop, prompt, 12)
    drain(loop)
    shared = expected.keys() & drafted.keys()
    assert len(shared) >= 6
    torch.testing.assert_close([drafted[at] for at in shared], [expected[at] for at in shared], rtol=1e-4, atol=1e-4)


def test_generates_settings_hold_at_each_position(eager, assisted):
    model, tokenizer = tiny(vocab_size=261), byte_tokenizer()
    batch, drafting = prompts(model, 9, 2, 5), {"assistant_model": model}
    plain = theirs(model, **batch, max_new_tokens=12)[:, 9:]
    ends = {"eos_token_id": [int(plain[0, 2]), int(plain[1, 6])]}
    for settings in (
        ends,
        ends | {"min_new_tokens": 5, "begin_suppress_tokens": [int(plain[2, 0])]},
        {"repetition_penalty": 1.5},
        {"do_sample": True, "top_k": 1},
    ):
        assert assisted(model, drafting, **batch, **settings)[1]
    letters = {"suppress_tokens": sorted(set(range(261)) - set(tokenizer.encode("abc"))), "max_new_tokens": 20}
    text = tokenizer.decode(theirs(model, **batch, **letters)[0, 9:])
    for more in ({}, {"eos_token_id": 256}):
        stops = [transformers.StopStringCriteria(tokenizer, text[3:6])]
        assisted(model, {"prompt_lookup_num_tokens": 3}, **batch, **letters, **more, stopping_criteria=stops)


@pytest.mark.parametrize("is_broken", [False, True])
def test_samples_keep_the_models_distribution(eager, monkeypatch, is_broken):
    """That of three tokens in a row, from four. The broken rule accepts one drafted token too many."""
    model, settings = tiny(), {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.4, "top_k": 3}
    settings |= {"suppress_tokens": list(range(4, VOCABULARY)), "pad_token_id": 0, "max_new_tokens": 3}
    processors = transformers.LogitsProcessorList([
        transformers.RepetitionPenaltyLogitsProcessor(1.4),
        transformers.SuppressTokensLogitsProcessor(settings["suppress_tokens"]),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(3),
    ])  # fmt: skip
    paths, chances = torch.tensor([[1, 2, 3]]), torch.ones(1)
    for _ in range(3):
        chances = (chances[:, None] * processors(paths, model(paths).logits[:, -1]).softmax(1)[:, :4]).flatten()
        paths = torch.cat([paths.repeat_interleave(4, 0), torch.arange(4).repeat(len(paths))[:, None]], dim=1)
    if is_broken:
        kept = draws._kept
        monkeypatch.setattr(draws, "_kept", lambda tokens, *more: (kept(tokens, *more) + 1).clamp(max=tokens.shape[1]))
    monkeypatch.setattr("vdc_compiler.serving.hf.assisted.MAX_LAUNCH_ROWS", 16)
    batch = paths[:1, :3].repeat(200 if is_broken else 600, 1)
    tokens = ours(model, input_ids=batch, attention_mask=torch.ones_like(batch), prompt_lookup_num_tokens=2, **settings)
    with pytest.raises(AssertionError) if is_broken else nullcontext():
        assert_follows(tokens[:, 3:] @ torch.tensor([16, 4, 1]), chances)


def test_what_the_loop_does_not_serve_runs_without_a_draft(eager, caplog, monkeypatch):
    monkeypatch.setattr(warm_up, "_CPU_CACHE_BYTES", 1000)
    model = tiny("mistral", max_position_embeddings=40)
    batch = prompts(model, 9) | {"max_new_tokens": 4}
    cases = {
        "`return_dict_in_generate`": {"return_dict_in_generate": True},
        "too little free memory": {},
        "NoRepeatNGramLogitsProcessor": {"no_repeat_ngram_size": 1},
        "pass the context": {"max_new_tokens": 32},
    }
    for cause, settings in cases.items():
        caplog.clear()
        result, expected = (
            ours(model, **batch | settings, prompt_lookup_num_tokens=3),
            theirs(model, **batch | settings),
        )
        assert torch.equal(getattr(result, "sequences", result), getattr(expected, "sequences", expected))
        assert "no tokens are drafted" in warnings_in(caplog)[0] and cause in warnings_in(caplog)[0]


def test_a_change_of_the_model_is_proven_again(eager, assisted, caplog):
    batch, drafting = prompts(model := tiny(), 9), {"prompt_lookup_num_tokens": 3}
    assisted(model, drafting, **batch)
    model.config.is_causal = False
    assert torch.equal(ours(model, **batch, **drafting, max_new_tokens=6), theirs(model, **batch, max_new_tokens=6))
    assert "no tokens are drafted" in caplog.text


def test_wrapped_models_draft_and_are_drafted_for(eager, assisted):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = causal_model(
        "gemma3", {"text_config": GROUPED, "vision_config": vision | {"image_size": 64, "patch_size": 4}}
    )
    assert assisted(model.float(), {"assistant_model": torch.compile(tiny())}, **prompts(model, 5))[1]


def test_a_call_gives_its_cache_back(eager, monkeypatch):
    model, made, init = tiny(), [], prefixes.SharedPool.__init__
    monkeypatch.setattr(
        prefixes.SharedPool, "__init__", lambda pool, *args: init(pool, *args) or made.append(weakref.ref(pool))
    )
    gc.disable()
    try:
        for drafting in ({"assistant_model": model}, {"prompt_lookup_num_tokens": 2}):
            ours(model, **prompts(model, 4, 2), max_new_tokens=5, **drafting)
            assert made[-1]() is None
    finally:
        gc.enable()


def test_a_wrong_draft_is_refused_before_anything_is_compiled(plans):
    model, other = tiny(), tiny(vocab_size=VOCABULARY + 1)
    with pytest.raises(CompileError, match="has none"):
        ours(model, **prompts(model, 3), use_mtp=True, max_new_tokens=2)
    with pytest.raises((CompileError, ValueError), match=r"vocabulary|different tokenizers"):
        ours(model, **prompts(model, 3), assistant_model=other, max_new_tokens=2)
    with pytest.raises(CompileError, match="132 tokens, not 131"):
        Engine(model, assistant_model=other)
    with pytest.raises(CompileError, match="cannot load the heads"):
        Engine(causal_model("glm4_moe", GROUPED), use_mtp=True)
    with pytest.raises(ValueError, match="only one"):
        Engine(model, assistant_model=model, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="positive integer"):
        Engine(model, prompt_lookup_num_tokens=0)
    assert not plans
