"""Prompts that are packed and compiled, against `generate`'s own. The simulator runs them here too."""

from functools import partial

import emulator
import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, GROUPED, LONGROPE, causal_model
from generation import assert_generates_alike, assert_same_rows, cache_of, ours, prompts, theirs, with_cache
from support import TINY, decoder
from torch.nn.functional import scaled_dot_product_attention

from vdc_compiler import passes
from vdc_compiler.cli.bench.quantized import random_packed
from vdc_compiler.cli.checkpoint import Checkpoint
from vdc_compiler.cli.gate import judge
from vdc_compiler.decoding import pages, prompt_attention, turn_attention
from vdc_compiler.decoding.hf import packed_prompt, prefill, stepper
from vdc_compiler.decoding.hf.allow_list import NotServed
from vdc_compiler.decoding.packing import Chunk, Prompts, chunks
from vdc_compiler.decoding.pages import Span
from vdc_compiler.runtime import stream_capture, tape
from vdc_compiler.runtime.standalone import Standalone

SHOWN = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def only_prompts_are_compiled(monkeypatch):
    def refused(*_):
        raise NotServed("a test")

    monkeypatch.setattr(prefill, "PACKING_DEVICES", ("cuda", "cpu"))
    for module in (prefill, packed_prompt):
        monkeypatch.setattr(module, "CHUNK_TOKENS", 48)
    monkeypatch.setattr(stepper.ModelStepper, "_first_step", refused)


def eager_prompts(caplog):
    return [record.getMessage() for record in caplog.records if "the prompt runs in eager mode" in record.getMessage()]


def next_turn(first, new_tokens):
    ids = torch.cat([first.sequences, first.sequences[:, -1:].repeat(1, new_tokens)], dim=1)
    return {"input_ids": ids, "attention_mask": (ids.cumsum(1) > 0).long(), "pad_token_id": 0, "max_new_tokens": 2}


@pytest.mark.parametrize("name", ["qwen2", "gemma3"])
def test_chunks_of_any_requests_after_any_past(device, name, caplog, monkeypatch):
    model = causal_model(*FAMILIES[name]).to(device, torch.float32)
    assert_generates_alike(
        model, **prompts(model, 5), max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    monkeypatch.delattr(passes, "plan")
    monkeypatch.delattr(torch._C, "_set_sdp_use_cudnn")  # That setting is the process's, and threads would race for it.
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ((1,), (70, 3, 30), (9, 16)):
            first, expected = assert_generates_alike(model, **prompts(model, *lengths), max_new_tokens=2, **SHOWN)
            torch.testing.assert_close(first.logits, expected.logits, rtol=1e-4, atol=1e-4)
            assert_same_rows(cache_of(first), cache_of(expected))
            turn = next_turn(first, 30) | SHOWN
            second, expected = (
                generate(model, **turn, **with_cache(model, cache_of(before)))
                for generate, before in ((ours, first), (theirs, expected))
            )
            torch.testing.assert_close(second.logits, expected.logits, rtol=1e-4, atol=1e-4)
            assert_same_rows(cache_of(second), cache_of(expected))
    assert not eager_prompts(caplog)


def test_a_chunk_may_end_past_the_page_table_and_leaves_the_pages_as_they_were():
    cache = pages.reserve([pages.KvFormat((2, 2), (8, 8), torch.float32, None)], 2, 1000, 1000, torch.device("cpu"))
    query, keys, values = torch.randn(3, 2, 2, 1040, 8)
    live = [Span(0, range(3, 20)), Span(1, range(1000, 1040))]
    for row, tokens in live:
        cache.extend(row, tokens.start)
        past = pages.Places(cache, [Span(row, range(tokens.start))])
        past.write(0, keys[row, :, : tokens.start], values[row, :, : tokens.start])
    assert cache.capacity < 1040
    before = [x.clone() for x in cache.tensors_of[0]]

    def packed(x):
        return torch.cat([x[row, :, tokens.start : tokens.stop] for row, tokens in live], 1).transpose(0, 1)

    chunk, unused = Chunk(live, []), torch.empty(0)
    with prompt_attention.ChunkAttention(chunk, [0, 0], [None], partial(pages.Places, cache), unused, unused):
        result = prompt_attention.prompt_attention(*map(packed, (query, keys, values)), 0, None)
    torch.testing.assert_close(result, packed(scaled_dot_product_attention(query, keys, values, is_causal=True)))
    torch.testing.assert_close(cache.tensors_of[0], before, rtol=0, atol=0, equal_nan=True)


def test_all_of_a_prompt_takes_the_frequencies_of_its_end(caplog):
    model = causal_model("phi3", LONGROPE).float()
    result, expected = assert_generates_alike(model, **prompts(model, 58, 9), max_new_tokens=1, **SHOWN)
    torch.testing.assert_close(result.logits, expected.logits)
    assert "LongRoPE" in eager_prompts(caplog)[0]


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_half_types_pass_the_gate(device, name, caplog, monkeypatch):
    """On a GPU they take FlashAttention, with one span or several and with a past or none, and then CUDA graphs."""
    model = causal_model(*FAMILIES.get(name, ("llama", GROUPED))).to(device)
    lengths = [(7,), (110,), (20, 5, 61), (15,), (3, 6), (100,), (5, 5), (4,)]
    batches = [prompts(model, *each) | SHOWN | {"max_new_tokens": 1} for each in lengths]

    def logits(generate):
        return torch.cat([generate(model, **inputs).logits[0] for inputs in batches])

    monkeypatch.setattr(stream_capture, "is_safe", lambda: True)  # the test runner's other threads leave the GPU alone
    results = logits(ours), logits(theirs)
    model.double()
    assert (verdict := judge(*results, logits(theirs))).passed and not eager_prompts(caplog), verdict


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_turns_of_one_length_share_a_tape_whatever_their_past(device, name, monkeypatch):
    """The long turn's first chunk reads the caller's cache, and its second the pages."""
    if device == "cpu":
        monkeypatch.setattr(prompt_attention, "TURN_DEVICES", ("cpu",))
        monkeypatch.setattr(Standalone, "launch", emulator.launch_standalone)
        monkeypatch.setattr(turn_attention, "_BLOCKS", 4)
        monkeypatch.setattr(packed_prompt.PackedPrompt, "_agrees_with_eager", lambda _: True)  # It needs the library.
    monkeypatch.setattr(stream_capture, "is_safe", lambda: True)
    monkeypatch.delattr(prompt_attention, "_attend_by_spans")
    model = causal_model(*FAMILIES.get(name, ("llama", GROUPED))).to(device)
    ids = prompts(model, 100)["input_ids"]

    def after(past, new, generate):
        with torch.no_grad():
            cache = with_cache(model, cache_of(model(ids[:, :past])))
        turn = {"input_ids": ids[:, : past + new], "attention_mask": torch.ones_like(ids[:, : past + new])}
        return generate(model, **turn, **cache, **SHOWN, pad_token_id=0, max_new_tokens=1).logits[0]

    def logits(generate):
        return torch.cat([after(*turn, generate) for turn in ((5, 9), (40, 16), (77, 3), (1, 12), (30, 60))])

    results = logits(ours), logits(theirs)
    model.double()
    assert (verdict := judge(*results, logits(theirs))).passed, verdict


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_length_that_comes_again_runs_from_a_tape_and_sees_new_weights(device, launches, mode):
    model, settings = decoder(TINY, device, torch.float32), {"max_new_tokens": 1} | SHOWN
    with mode():
        for lengths, is_taped in (((9,), False), ((40,), False), ((35,), True), ((3, 7), True)):
            launches.clear()
            result, expected = assert_generates_alike(model, **prompts(model, *lengths), **settings)
            torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
            assert bool(launches) != is_taped
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight, requires_grad=False)
        assert_generates_alike(model, **prompts(model, 20), **settings)


def test_a_quantized_prompt_runs_from_a_tape(device, launches):
    model = random_packed(Checkpoint("tiny", TINY.config()), "int4", device)
    inputs, logits = prompts(model, 40) | {"max_new_tokens": 1} | SHOWN, []
    for _ in range(4):
        launches.clear()
        logits.append(ours(model, **inputs).logits[0])
    assert not launches and torch.equal(logits[-1], logits[0])


@pytest.mark.parametrize(
    ("is_weight", "most_kib", "is_taped"), [(True, 512, True), (True, 200, False), (False, 512, False)]
)
def test_widened_weights_may_take_more_of_an_arena_than_activations(is_weight, most_kib, is_taped, monkeypatch):
    def graph(args):
        calls.append(args)
        large = torch.full((256, 256), 2.0)
        return [torch.mm(args[0], large) if is_weight else torch.mm(large, args[0].T)]

    monkeypatch.setattr(tape, "_MAX_ACTIVATION_BYTES", 100 << 10)
    monkeypatch.setattr(tape, "_MAX_ARENA_BYTES", most_kib << 10)
    tapes, x, calls = tape.Tapes(torch.device("cpu"), prompt_attention.ON_TAPE), torch.ones(1, 256), []
    for _ in range(3):
        (result,) = tapes(graph, [x], sizes=1, setting=None)
        assert result.flatten().tolist() == [512] * 256
        tapes.prepare()
    assert len(calls) == 3 - is_taped


def test_matmuls_that_a_graph_would_run_side_by_side_may_run_in_any_order(monkeypatch):
    groups, starts = [], tape._Tape._starts

    def backwards(self, stream):
        reset, *steps = starts(self, stream)
        groups[:] = [steps[group] for group in self._independent_steps()]
        return [reset, *(start for group in groups for start in reversed(group))]

    monkeypatch.setattr(tape._Tape, "_starts", backwards)
    model = decoder(TINY, "cpu", torch.float32)
    for _ in range(3):
        result, expected = assert_generates_alike(model, **prompts(model, 9), max_new_tokens=1, **SHOWN)
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert [len(group) for group in groups if len(group) > 1] == [3, 2]  # query, key and value; gate and up


def test_what_is_not_known_to_be_packed_rightly_is_named_and_runs_in_eager_mode(caplog):
    model, mixing = (decoder(TINY, "cpu", torch.float32) for _ in range(2))
    inputs = prompts(model, 6, 6) | {"max_new_tokens": 2} | SHOWN
    assert_generates_alike(model, **inputs | {"attention_mask": torch.tensor([[1] * 6, [1, 0, 1, 1, 1, 1]])})
    assert_generates_alike(model, **inputs | {"input_ids": None}, inputs_embeds=torch.randn(2, 6, TINY.hidden_size))
    assert_generates_alike(causal_model(*FAMILIES["eager-attention"]).float(), **inputs)
    mlp = mixing.model.layers[0].mlp
    mlp.forward = lambda x, forward=mlp.forward: forward(x) + x.mean(1, keepdim=True)  # only the proof can tell
    assert_generates_alike(mixing, **inputs)
    assert_generates_alike(causal_model(*FAMILIES["mixtral"]).float(), **inputs)
    causes = "not on the left", "`inputs_embeds`", "not `scaled_dot_product_attention`", "logits differ", "of experts"
    assert all(cause in message for cause, message in zip(causes, eager_prompts(caplog), strict=True))


@pytest.mark.parametrize("packs", [True, False], ids=["packed", "eager"])
def test_a_prompt_past_the_context_or_the_memory_leaves_the_callers_cache(packs, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(prefill, "PACKING_DEVICES", ("cpu",) * packs)
    model = causal_model("llama", GROUPED | {"max_position_embeddings": 40}).float()
    first = theirs(model, **prompts(model, 6, 3), max_new_tokens=2, return_dict_in_generate=True)
    cache, expected = (transformers.DynamicCache(cache_of(first), config=model.config) for _ in range(2))
    given = with_cache(model, cache)
    with pytest.raises(ValueError, match="41 tokens, and the model's context is 40"):
        ours(model, **next_turn(first, 33), **given)
    monkeypatch.setattr(*((pages.Pool, "__init__") if packs else (type(model.model.norm), "forward")), full)
    with pytest.raises(torch.OutOfMemoryError, match="Shorten"):
        ours(model, **next_turn(first, 5), **given)
    assert_same_rows(cache, expected)


def test_a_few_padded_lengths_waste_little():
    padded = {n: Chunk([Span(0, range(n))], []).padded_tokens for n in range(1, 2049)}
    assert len(set(padded.values())) == 40 and all(n <= length < max(n + 16, 1.125 * n) for n, length in padded.items())
    packed = list(chunks(Prompts(np.zeros((2, 3, 90)), past=10, firsts=[0, 90, 20]), length=64))
    assert [chunk.tokens for chunk in packed] == [64, 64, 52] and not any(chunk.padding for chunk in packed)
