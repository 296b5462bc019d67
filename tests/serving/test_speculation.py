"""Drafts change how many steps an answer takes, and never its tokens."""

import re
from collections import deque
from copy import deepcopy
from random import Random

import pytest
import torch
from engines import Script, alone, ids_of, random_ids, tiny
from histories import drain, loop_of, play, submit

from vdc_compiler.cli.models import in_int8
from vdc_compiler.decoding.pages import PAGE_TOKENS
from vdc_compiler.serving.hf.steps import Steps
from vdc_compiler.serving.speculation.sizes import StepSizes

pytestmark = pytest.mark.usefixtures("uncompiled")

KINDS = ["llama", "wide-window", "mistral", "qwen3-moe", "qwen3.5", "lfm2"]


def poor_copy(model):
    copy = deepcopy(model)
    copy.lm_head.weight = torch.nn.Parameter(
        (weight := model.lm_head.weight) + 0.3 * weight.std() * torch.randn_like(weight)
    )
    return copy


DRAFTS = {
    "perfect": lambda model: {"assistant_model": model},
    "poor": lambda model: {"assistant_model": poor_copy(model), "num_assistant_tokens": 7},
    "random": lambda model: {"assistant_model": tiny("gemma3")},
    "quantized": lambda model: {"assistant_model": in_int8(deepcopy(model))},
    "lookup": lambda model: {"prompt_lookup_num_tokens": 10},
}


@pytest.fixture
def steps(monkeypatch):
    """The role, the rows and the tokens of each."""
    taken, step = [], Steps.__call__

    def noted(self, slots, tokens):
        taken.append((self._model.role, len(slots), tokens))
        return step(self, slots, tokens)

    monkeypatch.setattr(Steps, "__call__", noted)
    return taken


def at_random(loop, random):
    """Its steps have any size that fits, with long runs of plain ones."""
    runs = (size for _ in iter(int, 1) for size in [random.choice(loop.sizes.all)] * random.choice([1, 1, 3, 12]))
    loop.sizes.next = lambda rows, room: size if (size := next(runs)) <= room else 1
    return loop


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("name", KINDS)
def test_drawn_histories(name, draft):
    loop = loop_of(model := tiny(name), pages=7, **DRAFTS[draft](model))
    play(model, loop if draft == "perfect" else at_random(loop, Random(0)), Random(1), requests=6)
    assert loop.sizes.drafted and (draft != "perfect" or loop.sizes.accepted == loop.sizes.drafted)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("rows", [2, 9])
def test_a_draft_catches_up_after_plain_steps(name, rows):
    model, prompts = tiny(name), [random_ids(1 + 15 * row) for row in range(rows)]
    loop = at_random(loop_of(model, rows=rows, assistant_model=model), Random(3))
    streams = [submit(loop, prompt, 50) for prompt in prompts]
    drain(loop)
    assert ids_of(streams[-1]) == alone(model, prompts[-1], 50) and loop.sizes.accepted == loop.sizes.drafted > 0


@pytest.mark.parametrize("draft", ["perfect", "lookup"])
def test_an_answer_reaches_the_last_position(draft):
    model = tiny("gpt2", n_positions=4 * PAGE_TOKENS)
    loop, prompts = loop_of(model, **DRAFTS[draft](model)), [random_ids(4 * PAGE_TOKENS - left) for left in (1, 2, 23)]
    streams = [submit(loop, prompt, 4 * PAGE_TOKENS - len(prompt)) for prompt in prompts]
    drain(loop)
    assert list(map(ids_of, streams)) == [alone(model, x, 4 * PAGE_TOKENS - len(x)) for x in prompts]
    assert loop.sizes.drafted


def test_a_seed_gives_the_same_tokens_under_every_setting():
    model, prompt = tiny(), random_ids(9)

    def answers(loop):
        cases = [
            {"temperature": 1.0, "logprobs": 2},
            {"temperature": 0.7, "top_k": 5, "frequency_penalty": 0.4, "logit_bias": {3: 4.0, 4: 4.0}},
            {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.3, "end_tokens": range(8)},
            {"grammar": Script([5, 5, 5, 6] * 10)},
        ]
        streams = [submit(loop, prompt, 40, seed=seed, **case) for seed, case in enumerate(cases)]
        drain(loop)
        return list(map(list, streams))

    ours, plain = answers(loop := loop_of(model, assistant_model=model)), answers(loop_of(model))
    assert list(map(ids_of, ours)) == list(map(ids_of, plain)) and loop.sizes.accepted > 40
    assert [token.logprob for token in ours[0]] == pytest.approx([token.logprob for token in plain[0]], abs=1e-4)


def test_lookup_continues_the_longest_match():
    loop = loop_of(tiny(), prompt_lookup_num_tokens=7)
    state = loop.runner._sampler.of_step(3, 8)
    histories = [[1, 2, 3, 4, 5, 6, 7, 8, 9, 3, 10, 2, 3], [7, 1, 2, 1, 2], [4]]
    for row, history in enumerate(histories):
        state.history[row, : len(history)], state.lengths[row] = torch.tensor(history), len(history) - 1
    loop.runner.drafter.draft(histories, 8)
    drafts = [state.history[row, len(history) :][:7].tolist() for row, history in enumerate(histories)]
    assert drafts == [[4, 5, 6, 7, 8, 9, 3], [1, 2, 1, 2, 1, 2, 1], [4] * 7]


def test_a_draft_that_is_never_accepted_hardly_runs(steps):
    loop = loop_of(tiny(), assistant_model=tiny())
    steps.clear()
    submit(loop, [1], 400, logit_bias={1: 100.0})  # of which a draft knows nothing
    drain(loop)
    assert sum(role == "draft" for role, _, _ in steps) < 80 and sum(step[::2] == ("target", 1) for step in steps) > 370


def test_a_grammar_alone_gets_no_draft(steps):
    loop = loop_of(model := tiny(), assistant_model=model)
    steps.clear()
    submit(loop, [1], 9, grammar=Script([5] * 9))
    drain(loop)
    assert set(steps) == {("target", 1, 1)}


def test_a_page_is_shared_only_with_the_drafts_keys():
    loop, prompt = loop_of(model := tiny(), assistant_model=model), random_ids(PAGE_TOKENS + 100)
    first = submit(loop, prompt, 40, grammar=Script(random_ids(40)))
    while not loop.is_idle:
        loop.turn()
    second = submit(loop, prompt + ids_of(first), 20)
    drain(loop)
    assert second.reused_tokens == PAGE_TOKENS and loop.sizes.accepted == loop.sizes.drafted > 0


def test_sizes_follow_the_acceptance_and_the_rows():
    sizes = StepSizes(8, price=lambda rows: 0.1)
    assert [sizes.next(rows, 100) for rows in (1, 8, 9, 16, 17, 32, 33)] == [8, 8, 4, 4, 2, 2, 1]

    unread = deque()

    def run(accepted, count):
        taken = ""
        for _ in range(count):
            taken += str(size := sizes.next(1, 100))
            sizes.begin(size), unread.append(size)
            if len(unread) > 2 and (size := unread.popleft()) > 1:  # as late as the loop reads them
                sizes.observe(size, [min(1 + accepted, size)])
        return taken

    assert re.fullmatch("8+4+2+1{8}21{16}21{32}21+", run(0, 100))
    assert re.fullmatch("1+[12]+4+8+", run(7, 100))
    assert run(1, 40).endswith("4444")
