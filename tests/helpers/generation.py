"""Runs `generate` with and without `vdc_compiler.decode`. Models are float32, so that no close call flips a token."""

import torch
import transformers
from families import VOCABULARY
from support import without_slow_ops

from vdc_compiler import decode
from vdc_compiler.decoding.hf.cache import row_tensors


class Listener:
    def __init__(self):
        self.heard = []

    def put(self, tokens):
        self.heard.append(tokens.tolist())

    def end(self):
        self.heard.append("end")


def ours(model, **settings):
    return model.generate(**settings, custom_generate=decode)


def theirs(model, **settings):
    settings.pop("compile_config", None)
    return model.generate(**settings, disable_compile=True)


def with_options(**options):
    return {"compile_config": transformers.CompileConfig(backend="vdcores", mode=None, options=options)}


def prompts(model, *lengths):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(1, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device), "pad_token_id": 0}


def assert_generates_alike(model, seed=0, fresh=dict, **settings):
    """The tokens, what a streamer hears, and the next random number. `fresh` makes settings that a run uses up."""
    results = []
    for generate in (ours, theirs):
        torch.manual_seed(seed)
        listener = Listener()
        result = generate(model, **{"max_new_tokens": 5} | settings | fresh(), streamer=listener)
        results.append((result, [*listener.heard, torch.rand(1, device=model.device).item()]))
    (result, heard), (expected, expected_heard) = results
    assert type(result) is type(expected) and heard == expected_heard
    assert torch.equal(getattr(result, "sequences", result), getattr(expected, "sequences", expected))
    return result, expected


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def with_cache(model, cache):
    """`generate`'s argument for a cache, under the name that the model gives it."""
    output = model(torch.ones(1, 1, dtype=torch.int64, device=model.device), use_cache=True)
    return {next(name for name, value in output.items() if isinstance(value, transformers.Cache)): cache}


def assert_same_rows(cache, expected):
    for layer, expected_layer in zip(cache.layers, expected.layers, strict=True):
        rows, expected_rows = row_tensors([layer]), row_tensors([expected_layer])
        torch.testing.assert_close(rows, expected_rows, rtol=1e-4, atol=1e-4)


def warnings_in(caplog):
    """But for those of the prompt, which is compiled only on a GPU."""
    messages = without_slow_ops(record for record in caplog.records if record.name == "vdc_compiler")
    return [message for message in messages if "the prompt runs in eager mode" not in message]
