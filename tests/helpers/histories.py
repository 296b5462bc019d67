"""Turns the engine's loop by hand, so that a seed decides who joins and leaves when."""

import pytest
import torch
from engines import alone, ids_of, random_ids

from vdc_compiler.decoding.pages import PAGE_TOKENS
from vdc_compiler.runtime.options import Options
from vdc_compiler.serving.code import Code
from vdc_compiler.serving.hf.models import Models
from vdc_compiler.serving.hf.warm_up import warm_loop
from vdc_compiler.serving.pacing import ChunkSize
from vdc_compiler.serving.request import Request
from vdc_compiler.serving.settings import Settings
from vdc_compiler.serving.stream import Stream


def loop_of(model, rows=4, pages=100, is_paced=False, **drafting):
    models = Models(model, **drafting)
    page_bytes = sum(form.page_bytes for each in models.all for form in each.formats if form)
    return warm_loop(models, rows, 4 * PAGE_TOKENS, (pages + 2) * page_bytes or 1, Code(Options()), is_paced)


def submit(loop, prompt, tokens, **settings):
    stream = Stream(on_cancel=lambda _: loop.drop_ended())
    loop.scheduler.waiting.append(Request(list(prompt), Settings(max_tokens=tokens, **settings), None, stream))
    return stream


def drain(loop):
    for _ in range(2000):
        if loop.is_idle:
            cache = loop.scheduler.cache
            assert not any(cache.lengths) and not any(pool.table.any() for pool in cache.pools) and not cache.usage
            cache.forget_prefixes()
            assert all(sorted(pool.free) == list(range(1, pool.pages + 1)) for pool in cache.pools)
            return
        loop.turn()
    pytest.fail("the loop makes no progress")


def play(model, loop, random, requests):
    """Prompts end near a page's end, and begin with an earlier prompt or an earlier answer."""
    texts, cases = [random_ids(3 * PAGE_TOKENS)], []
    for _ in range(requests):
        length = max(random.randrange(4) * PAGE_TOKENS + random.randint(-8, 2), random.randint(1, 5))
        prompt = (random.choice(texts)[: random.choice([0, length, length, length - 3])] + random_ids(length))[:length]
        expected = alone(model, prompt, random.randint(1, 12))
        ends = random.sample(expected, random.random() < 0.3)
        expected = expected[: expected.index(*ends) + 1] if ends else expected
        cases.append(
            (submit(loop, prompt, 20 if ends else len(expected), end_tokens=ends, logprobs=0), prompt, expected)
        )
        texts.append(prompt + expected)
        size = ChunkSize(random.choice([50, PAGE_TOKENS, 1000]), random.choice([1, 2, 5]))
        loop._pace = lambda *_, size=size: size
        for _ in range(random.choice([0, 0, 1, 2, 6])):
            loop.turn()
        if random.random() < 0.2:
            random.choice(cases[-4:])[0].cancel()
    drain(loop)
    for stream, prompt, expected in cases:
        tokens = list(stream)
        assert ids_of(tokens) == (expected[: len(tokens)] if stream.finish_reason == "cancelled" else expected)
        logprobs = model(torch.tensor([prompt + expected])).logits[0, len(prompt) - 1 :].log_softmax(1).amax(1)
        assert [token.logprob for token in tokens] == pytest.approx(logprobs[: len(tokens)].tolist(), abs=1e-4)
    return [stream for stream, _, _ in cases]
