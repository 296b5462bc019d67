"""Whoever joins, leaves, is cancelled, is recomputed or shares a prefix, each request gets the tokens of `generate`."""

from dataclasses import replace
from random import Random
from unittest.mock import Mock

import pytest
import torch
from engines import MODELS, alone, ids_of, random_ids, tiny
from histories import drain, loop_of, play, submit

from vdc_compiler import LaunchError
from vdc_compiler.decoding.pages import PAGE_TOKENS
from vdc_compiler.serving import loop as loops
from vdc_compiler.serving import pacing
from vdc_compiler.serving.hf.prompts import EagerPrompts
from vdc_compiler.serving.runner import Runner

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("name", ["llama", "wide-window", "lfm2"])
def test_drawn_histories(name):
    model, streams, recomputed = tiny(name), [], 0
    for seed, pages in enumerate([4, 6, 8, 100]):
        streams += play(model, loop := loop_of(model, pages=pages), Random(seed), requests=25)
        recomputed += loop.scheduler.recomputed
    assert recomputed and any(stream.reused_tokens for stream in streams)
    assert {stream.finish_reason for stream in streams} == {"stop", "length", "cancelled"}


def test_a_first_token_that_has_come_does_not_wait_for_the_rest_of_its_chunk(monkeypatch):
    model, end, prompts, given = tiny("llama"), loops.Loop._end, EagerPrompts.__call__, []

    def end_at_once(loop, work):
        end(loop, work)
        work.done = Mock(**{"query.return_value": True})

    def with_a_rest(self, parts, pause):
        def rest():
            pause(0)
            given.extend(part.row.request.generated for part in parts if part.is_last)

        return prompts(self, parts, pause)[0], rest

    loop = loop_of(model, pages=8)
    monkeypatch.setattr(loops.Loop, "_end", end_at_once), monkeypatch.setattr(EagerPrompts, "__call__", with_a_rest)
    only = submit(loop, prompt := random_ids(PAGE_TOKENS), 1)
    drain(loop)
    assert ids_of(only) == alone(model, prompt, 1) and given == [1]
    play(model, loop, Random(0), requests=6)


@pytest.mark.parametrize("name", MODELS)
def test_every_family(name):
    play(model := tiny(name), loop_of(model, pages=8), Random(0), requests=6)


@pytest.mark.parametrize("name", ["llama", "mistral", "lfm2"])
def test_a_chats_next_turn_reuses_its_pages(name):
    model, prompt = tiny(name), random_ids(2 * PAGE_TOKENS + 9)
    first = submit(loop := loop_of(model), prompt, 3)
    while not loop.is_idle:
        loop.turn()
    second = submit(loop, prompt := prompt + ids_of(first) + random_ids(7), 3)
    drain(loop)
    assert (ids_of(second), second.reused_tokens) == (alone(model, prompt, 3), 2 * PAGE_TOKENS)


def test_a_seed_gives_the_same_tokens_beside_others_and_after_recomputation():
    model, prompts = tiny(), [random_ids(PAGE_TOKENS - 4) for _ in range(3)]
    settings = {"temperature": 1.5, "top_k": 30, "presence_penalty": 0.5, "repetition_penalty": 1.2}

    def answers(loop):
        streams = [submit(loop, prompt, 140, seed=seed, **settings) for seed, prompt in enumerate(prompts)]
        drain(loop)
        return list(map(ids_of, streams))

    assert answers(crowded := loop_of(model, pages=5)) == answers(loop_of(model, rows=1))
    assert crowded.scheduler.recomputed


@pytest.mark.parametrize(
    ("name", "size"),
    [("llama", pacing.ChunkSize(100)), ("llama", pacing.ChunkSize(500, 4)), ("mamba2", pacing.ChunkSize(400, 4))],
)
def test_others_take_steps_between_a_long_prompts_chunks_or_layers(name, size):
    loop = loop_of(tiny(name, num_hidden_layers=4))
    loop._pace = lambda *_: size
    submit(loop, [1], 50), loop.turn()
    (running,), late = loop.scheduler.rows, submit(loop, random_ids(450), 1)
    while not late.finish_reason:
        loop.turn()
    assert running.generated >= 5


@pytest.mark.parametrize("length", [PAGE_TOKENS - 4, PAGE_TOKENS - 3])
def test_a_step_within_a_chunk_never_takes_its_pages(length, caplog):
    """The older row's third page is needed within a chunk, or between two."""
    cases = [(random_ids(length), PAGE_TOKENS + 8), (random_ids(2 * PAGE_TOKENS - 6), 2)]
    (loop := loop_of(model := tiny(), pages=3))._pace = lambda *_: pacing.ChunkSize(2, 2)
    streams = [submit(loop, *case) for case in cases]
    drain(loop)
    assert loop.scheduler.recomputed and "has failed" not in caplog.text
    assert list(map(ids_of, streams)) == [alone(model, *case) for case in cases]


def test_chunks_shrink_with_their_past_and_with_the_keys_of_the_step(monkeypatch):
    times = iter([0.006, 0.008, 508 * 25e-6])  # of the step, the shortest chunk and the longest
    monkeypatch.setattr(pacing, "_seconds", lambda function, _: (function(), next(times))[1])
    pace = (loop := loop_of(model := tiny(), is_paced=True))._pace
    sizes = [pace(0, 0), pace(6 * 64, 0), pace(0, pace.weight_bytes), pace(0, 1e12), pace(6 * 64 * 24, 0)]
    assert sizes == [(1040, 1), (520, 1), (800, 1), (480, 1), (PAGE_TOKENS, 4)]
    assert replace(pace, shortest_chunk_s=0.06)(0, 0) == (3600, 4)
    timed = replace(pace, short_chunks_s={1024: 0.030, 1152: 0.033, 1280: 0.036})
    assert [timed(0, 0), timed(6 * 64, 0), timed(0, pace.weight_bytes)] == [(1152, 1), *sizes[1:3]]
    play(model, loop, Random(0), requests=2)


@pytest.mark.parametrize(("fixed_ms", "last"), [(2, 80), (14, 256), (40, None)])
def test_short_chunks_are_timed_up_to_thrice_the_shortest_or_the_pause(fixed_ms, last, monkeypatch):
    monkeypatch.setattr(pacing, "_seconds", lambda function, _: (fixed_ms + function.args[0] / 10) / 1000)
    monkeypatch.setattr(EagerPrompts, "most_parts", 2)  # as if they were packed
    assert max(loop_of(tiny(), is_paced=True)._pace.short_chunks_s, default=None) == last


def test_a_failed_launch_ends_only_the_requests_in_it(monkeypatch):
    model, prompts = tiny(), [random_ids(length) for length in (5, 6, 7)]
    loop, expected = loop_of(model, rows=2), [alone(model, prompt, 9) for prompt in prompts]
    streams, step = [submit(loop, prompt, 9) for prompt in prompts], Runner.step

    def failing(runner, tokens):
        if any(row.request.stream is streams[1] and row.request.generated >= 2 for row in runner.batch):
            raise LaunchError("planted")
        return step(runner, tokens)

    monkeypatch.setattr(Runner, "step", failing)
    drain(loop)
    assert [stream.finish_reason for stream in streams] == ["error", "error", "length"]
    assert ids_of(streams[2]) == expected[2]
    with pytest.raises(LaunchError, match="planted"):
        ids_of(streams[1])


def test_a_failed_prompt_spares_the_requests_that_run(monkeypatch):
    """The fault shows only when its launch is read, as on a GPU, where later ones are queued by then."""
    model, prompt = tiny(), random_ids(5)
    loop, read = loop_of(model), loops.Choice.read
    good = submit(loop, prompt, 12)
    loop.turn(), loop.turn()
    bad = submit(loop, random_ids(9), 4)

    def failing(choice):
        if choice.rows[0].request.stream is bad:
            raise LaunchError("planted")
        return read(choice)

    monkeypatch.setattr(loops.Choice, "read", failing)
    drain(loop)
    assert bad.finish_reason == "error" and ids_of(good) == alone(model, prompt, 12)


def test_a_suspect_that_ends_at_a_pages_end_leaves_a_whole_page():
    model, prompt = tiny(), random_ids(PAGE_TOKENS - 3)
    answer, loop = alone(model, prompt, 3), loop_of(model)
    submit(loop, prompt, 9, end_tokens=answer[-1:])
    loop.scheduler.waiting[0].is_suspect = True
    while not loop.is_idle:
        loop.turn()
    turn = submit(loop, prompt := [*prompt, *answer, 1], 1, logprobs=0)
    drain(loop)
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
    assert next(turn).logprob == pytest.approx(expected, abs=1e-5)
