"""`vdc_compiler.decode` against `generate` itself, where the step is compiled.

Tracing a model takes most of a test's time, so each test puts one model through many requests.
"""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, Event

import pytest
import torch
import transformers
from families import ENCODER_DECODERS, SIZES, VOCABULARY, causal_model
from generation import (
    Listener,
    assert_generates_alike,
    assert_same_rows,
    cache_of,
    ours,
    prompts,
    theirs,
    warnings_in,
    with_cache,
    with_options,
)
from support import TINY, decoder
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vdc_compiler import LaunchError, passes
from vdc_compiler.cli.models import randomised
from vdc_compiler.decoding import compiled
from vdc_compiler.decoding.hf import prefill, shared, stepper

STRICT = with_options(fallback="error")


@pytest.fixture
def model(device):
    return decoder(TINY, device, torch.float32)


@pytest.fixture
def traces(monkeypatch):
    """Of prompts, steps and choices."""
    graphs, capture = [], compiled.capture
    monkeypatch.setattr(compiled, "capture", lambda *args, **kw: graphs.append(args[0]) or capture(*args, **kw))
    return graphs


def test_settings_that_stay_on_the_device(model, caplog, launches, monkeypatch):
    inputs = prompts(model, 7, 3)
    free, _ = assert_generates_alike(model, **inputs)
    launches.clear()
    assert_generates_alike(model, **prompts(model, 2, 6))
    assert len(launches) == 5  # the first choice, a step under Dynamo's guards and one that is recorded for the rest
    if model.device.type == "cpu":  # with no target named, a small one is simulated
        assert {variant.plan.target.sms for launcher in launches for variant in launcher._variants.values()} == {3}
    ends = [int(free[0, 7 + 1]), int(free[1, 7 + 3])]
    with monkeypatch.context() as patch:  # other lengths and other numbers need no new plan
        patch.delattr(passes, "plan")
        assert assert_generates_alike(model, **inputs, eos_token_id=ends)[0].shape[1] < 7 + 5
        assert_generates_alike(model, **inputs, eos_token_id=ends, min_new_tokens=3)
        assert_generates_alike(model, **inputs, suppress_tokens=ends, begin_suppress_tokens=[int(free[0, 7])])
        assert_generates_alike(model, **prompts(model, 12, 12), max_new_tokens=1)
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        assert_generates_alike(model, **inputs | {"input_ids": None}, inputs_embeds=embedded, max_new_tokens=3)
        assert_generates_alike(model, **inputs, cache_implementation="static", max_new_tokens=3)

        # The cache grows into a second page, is handed back, and serves the next turn.
        first, expected = assert_generates_alike(model, **prompts(model, 126, 1), return_dict_in_generate=True)
        assert_same_rows(cache_of(first), cache_of(expected))
        ids = torch.cat([first.sequences, first.sequences[:, -3:]], dim=1)
        turn = {"input_ids": ids, "attention_mask": (ids != 0).long(), "pad_token_id": 0, "max_new_tokens": 3}
        assert torch.equal(ours(model, **turn, **with_cache(model, cache_of(first))), theirs(model, **turn))
        assert cache_of(first).get_seq_length() == 126 + 5 + 3 + 2
    drawn = {"do_sample": True, "temperature": 3.0, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.8}
    first, second = (assert_generates_alike(model, seed, **inputs, **drawn)[0] for seed in (1, 2))
    assert not torch.equal(first, second)
    assert_generates_alike(model, 1, **inputs, **drawn, eos_token_id=first[:, 7 + 2].tolist())
    assert not warnings_in(caplog)


def test_what_needs_the_host_is_named_and_served(model, caplog):
    class Uneven(transformers.StoppingCriteria):
        def __call__(self, ids, scores):
            return torch.tensor([ids.shape[1] >= 9, ids.shape[1] >= 10], device=ids.device)

    inputs = prompts(model, 7, 3) | {"max_new_tokens": 4} | STRICT
    penalty = transformers.RepetitionPenaltyLogitsProcessor
    takes_tensor = "Tensor" in str(penalty.__init__.__annotations__["prompt_ignore_length"])  # not in 5.17
    ignoring = penalty(50.0, torch.tensor([0, 20]) if takes_tensor else 20)
    assert_generates_alike(model, **inputs, no_repeat_ngram_size=1, do_sample=True)
    assert_generates_alike(model, **inputs, stopping_criteria=[Uneven()], eos_token_id=1)
    out_of_order = [transformers.TopPLogitsWarper(0.5)]
    assert_generates_alike(model, **inputs, logits_processor=out_of_order, do_sample=True, temperature=4.0)
    assert_generates_alike(model, **inputs, logits_processor=[transformers.TopKLogitsWarper(3)], do_sample=False)
    assert_generates_alike(model, **inputs, logits_processor=[ignoring])
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    result, expected = assert_generates_alike(model, **inputs, **outputs, repetition_penalty=2.0)
    torch.testing.assert_close((result.scores, result.logits), (expected.scores, expected.logits), rtol=1e-4, atol=1e-4)
    names = "NoRepeatNGram Uneven Temperature TopK RepetitionPenalty output_scores"
    assert all(name in message for name, message in zip(names.split(), warnings_in(caplog), strict=True))


def test_users_code_between_steps(model, caplog):
    """It sees the caller's cache as it would under `generate`, and the next step sees what it has changed."""
    inputs, caches, lengths = prompts(model, 6, 4), [], []

    def new_cache():
        caches.append(transformers.DynamicCache(config=model.config))
        return with_cache(model, caches[-1])

    def calling(action):
        class Criterion(transformers.StoppingCriteria):
            def __call__(self, ids, scores):
                action(ids)
                return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        return {"stopping_criteria": [Criterion()]}

    def swap_head(ids):
        model.lm_head.weight = heads[ids.shape[1] in (8, 9)]

    def interrupt(after):
        lengths.append(caches[-1].get_seq_length())
        if lengths[-1] == after:
            raise KeyboardInterrupt

    class Interrupted(transformers.TextStreamer):
        def put(self, tokens):
            interrupt(after=9)

    heads = [model.lm_head.weight, torch.nn.Parameter(-model.lm_head.weight, requires_grad=False)]
    assert_generates_alike(model, **inputs, **calling(lambda ids: ids[:, -1].add_(1).clamp_(max=VOCABULARY)))
    assert_generates_alike(model, **inputs, **calling(swap_head))
    for settings in (calling(lambda ids: interrupt(after=9)), {"streamer": Interrupted(None)}):
        lengths.clear()
        for generate in (ours, theirs):
            with pytest.raises(KeyboardInterrupt):
                generate(model, **inputs, **settings, **new_cache(), max_new_tokens=20)
        assert lengths[: len(lengths) // 2] == lengths[len(lengths) // 2 :] and caches[-2].get_seq_length() == 9
        assert_same_rows(*caches[-2:])
    assert not any("own loop" in message for message in warnings_in(caplog))
    assert "your streamer may read it" in warnings_in(caplog)[-1]

    steer = calling(lambda ids: ids.shape[1] == 9 and caches[-1].layers[0].values.mul_(-5))
    assert_generates_alike(model, fresh=new_cache, **inputs, **steer)
    assert_same_rows(*caches[-2:])
    assert "may change the cache" in warnings_in(caplog)[-1]


def test_faults_are_raised_and_the_next_request_is_served(model):
    inputs = prompts(model, 4, 4)
    first = int(model.generate(**inputs, max_new_tokens=1)[0, -1])
    with pytest.raises(LaunchError, match="index 4000"):
        ours(model, **inputs | {"pad_token_id": 4000}, eos_token_id=first, max_new_tokens=6)
    ends = assert_generates_alike(model, **inputs, max_new_tokens=2)[0][:, -1].tolist()
    assert_generates_alike(model, **inputs | {"pad_token_id": 4000}, eos_token_id=ends)  # no step takes this pad
    model.lm_head.weight[5] = float("nan")
    with pytest.raises(LaunchError, match="NaN"):
        ours(model, **inputs, do_sample=True, top_k=0, max_new_tokens=2)


def test_threads_share_traces_and_a_dropped_model_is_freed(device, traces):
    model, together = decoder(TINY, device, torch.float32), Barrier(3)
    requests = [prompts(model, length) | {"max_new_tokens": 3} for length in (3, 5, 6)]

    class Overlapping(Listener):
        def put(self, tokens):
            together.wait(timeout=300)

    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            results = list(
                pool.map(lambda inputs, model=model: ours(model, **inputs, streamer=Overlapping()), requests)
            )
        assert [result.tolist() for result in results] == [theirs(model, **inputs).tolist() for inputs in requests]
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight, requires_grad=False)  # the next wave sees it
    assert len(traces) == 2 + (device == "cuda")  # the step, the choice, and on a GPU the prompt

    kept = weakref.ref(*shared._shared[model].values())
    del model
    gc.collect()
    assert kept() is None


def test_an_eager_prompt_waits_for_another_threads_trace(monkeypatch):
    model, tracing, prompted, order = decoder(TINY, "cpu", torch.float32), Event(), Event(), []

    def slow_backend(graph, _):
        tracing.set(), prompted.wait(0.5), order.append("trace")
        return graph

    monkeypatch.setattr(prefill, "_adopt_new_cache", lambda *_: (order.append("prompt"), prompted.set()))
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.compile(lambda x: x + 1, backend=slow_backend), torch.ones(1))
        tracing.wait(60)
        ours(model, **prompts(model, 3), max_new_tokens=1)
    assert order == ["trace", "prompt"]


def test_steps_that_run_ahead_stay_inside_a_table_of_positions(device, monkeypatch, caplog):
    """The end token comes at GPT-2's last position."""
    monkeypatch.setattr(stepper.ModelStepper, "can_run_ahead", True)
    model = causal_model("gpt2", SIZES | {"n_positions": 8}).to(device, torch.float32)
    inputs = prompts(model, 5, 3)
    ends = list(range(3, VOCABULARY))  # all but three tokens, so one comes as soon as it may
    settings = {"eos_token_id": ends, "min_new_tokens": 3, "max_new_tokens": 20, "return_dict_in_generate": True}
    result, expected = assert_generates_alike(model, **inputs, **settings)
    assert result.sequences.shape[1] == 9 and not warnings_in(caplog)
    assert_same_rows(cache_of(result), cache_of(expected))


def test_flash_attention_under_a_wrapped_forward(model, monkeypatch, caplog):
    """The stand-in for the kernel has FlashAttention's contract: a mask is for padding, and is as long as the keys."""

    def flash(module, query, key, value, mask, **settings):
        visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=key.device)
        visible = visible.tril(key.shape[2] - query.shape[2]) & (True if mask is None else mask[:, None, None])
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, visible, **settings)

    def forward(self, *args, **kwargs):
        return type(self).forward(self, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)
    model.config._attn_implementation, model.forward = "flash_attention_2", forward.__get__(model)
    for lengths in ((7, 3), (4, 6)):
        assert_generates_alike(model, **prompts(model, *lengths), **STRICT)
    assert model.config._attn_implementation == "flash_attention_2" and not warnings_in(caplog)


def test_a_step_must_prove_itself(model, caplog):
    """Nothing but its result shows that this forward takes the cache's capacity for its length."""
    forward = model.forward

    def scaled_by_length(input_ids, attention_mask=None, **kwargs):
        output = forward(input_ids, attention_mask, **kwargs)
        output.logits = output.logits.roll(1 if attention_mask.shape[1] > 100 else 0, -1)
        return output

    model.forward, inputs = scaled_by_length, prompts(model, 5, 3)
    result, expected = assert_generates_alike(model, **inputs, return_dict_in_generate=True)
    assert_same_rows(cache_of(result), cache_of(expected))
    assert_generates_alike(model, **inputs)
    (warning,) = warnings_in(caplog)
    assert "logits differ" in warning


def test_a_forward_with_side_effects_runs_for_each_token(traces, caplog):
    model, calls = decoder(TINY, "cpu", torch.float32), []
    model.lm_head.forward = lambda x, head=model.lm_head.forward: calls.append(1) or head(x)
    inputs = prompts(model, 5, 3) | {"output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        assert_generates_alike(model, **inputs)
    assert len(calls) == 4 * 5 and not traces and "changes Python state" in warnings_in(caplog)[-1]


def test_an_encoder_and_a_decoder(device, caplog, traces, monkeypatch):
    monkeypatch.setattr(prefill, "PACKING_DEVICES", (device,))  # so that packing is refused, as on a GPU
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **ENCODER_DECODERS["t5"])
    model = randomised(transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)).to(device)
    for lengths in ((9, 4), (6, 11)):
        assert_generates_alike(model, **prompts(model, *lengths), max_new_tokens=4, repetition_penalty=3.0)
    assert len(traces) == 2 and not any("own loop" in message for message in warnings_in(caplog))


def test_a_graph_break(model, caplog):
    """Dynamo compiles nothing of this forward, so only the host can take the next step."""
    model.forward = torch.compiler.disable(model.forward)
    assert_generates_alike(model, **prompts(model, 6))
    (warning,) = warnings_in(caplog)
    assert "graph break" in warning


@torch.library.custom_op("vdcores_test::through_the_host", mutates_args=())
def through_the_host(x: torch.Tensor) -> torch.Tensor:
    return x * float(x.abs().max() > 0)


through_the_host.register_fake(torch.empty_like)


def with_an_op_on_aten(model):
    model.model.norm.forward = lambda x, norm=model.model.norm.forward: through_the_host(norm(x))
    return model


def test_a_step_with_an_op_on_aten(model, caplog):
    assert_generates_alike(with_an_op_on_aten(model), **prompts(model, 5), do_sample=True, top_k=0)
    assert all("through_the_host" in message for message in warnings_in(caplog)) and warnings_in(caplog)


@pytest.mark.gpu
def test_another_thread_may_synchronise_and_draw_throughout():
    """Both fail while any stream is being captured. So small a `top_p` draws the best token, with a sort on ATen."""
    stop, shape = Event(), replace(TINY, vocab_size=5000)
    models = [decoder(shape, "cuda", torch.float32), with_an_op_on_aten(decoder(shape, "cuda", torch.float32))]

    def neighbour():
        while not stop.wait(1e-4):
            torch.cuda.synchronize()
            assert 0 < torch.rand(1000, device="cuda").mean().item() < 1

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(neighbour)
        try:
            for model in models:
                for settings in ({}, {"do_sample": True, "top_k": 0, "top_p": 1e-6}):
                    inputs = prompts(model, 9, 4) | {"max_new_tokens": 40}
                    assert torch.equal(ours(model, **inputs, **settings), theirs(model, **inputs))
        finally:
            stop.set()
        working.result()


@pytest.mark.gpu
def test_dynamic_rope(caplog):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model = decoder(replace(TINY, more={"rope_parameters": rope}), "cuda", torch.float32)
    assert_generates_alike(model, **prompts(model, 6))
    assert "graph break" in warnings_in(caplog)[0]
