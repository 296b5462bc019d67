"""`vdc bench --generate`: the backend with nothing set, against eager, on a prompt and a cache that grows."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ...decoding.hf.inputs import cache_name
from ...runtime.nvrtc import compile_cuda
from ...runtime.options import Options
from ..gate import judge, precise_type, widen
from ..models import vocabulary_size
from .case import Case
from .decoder import random_model
from .results import GenerationRow
from .timing import TimedBackend, timed_ms

_TOKENS, _WARM_TOKENS, _ROUNDS = 300, 3, 31


def _contiguous_copy(ids: Tensor) -> Tensor:
    return ids.clone(memory_format=torch.contiguous_format)


def _prompt_ms(forwards: Sequence[Callable[..., Any]], prompt: Tensor) -> list[float]:
    """Alternates between the forwards, because the host's speed drifts."""
    rounds = [[timed_ms(partial(call, prompt, logits_to_keep=1))[1] for call in forwards] for _ in range(_ROUNDS)]
    return list(map(median, zip(*rounds, strict=True)))


def _generated(forward: Callable[..., Any], ids: Tensor, prompt: int, tokens: int) -> tuple[Tensor, float]:
    """The logits under forced tokens, and the milliseconds of a token."""
    first = forward(_contiguous_copy(ids[:, :prompt]), logits_to_keep=1)
    news = [_contiguous_copy(ids[:, at : at + 1]) for at in range(prompt, prompt + tokens)]
    cache = {name: value for name, value in first.items() if name == cache_name(first)}
    steps, ms = timed_ms(lambda: [forward(new, **cache).logits for new in news])
    return torch.cat([first.logits, *steps], dim=1), ms / tokens


@torch.no_grad()
def measure_generation(case: Case, all_compiled: Any, gpu_lock: Any) -> GenerationRow:
    """Dynamo treats a size as a constant until it has seen it change, so two other lengths go before the timed one."""
    try:
        model, backend = random_model(case), TimedBackend(Options())
        ours = torch.compile(model, backend=lambda module, inputs: backend(module, inputs))
        ids = torch.randint(vocabulary_size(model), (case.batch, case.prompt + _TOKENS), device=model.device)
        for prompt in (case.prompt + 9, case.prompt + 5):
            _generated(ours, ids, prompt, _WARM_TOKENS)
        kernels = compile_cuda.cache_info().misses
    finally:
        all_compiled.wait()
    with gpu_lock:
        prompt_ms, eager_prompt_ms = _prompt_ms((ours, model), _contiguous_copy(ids[:, : case.prompt]))
        logits, token_ms = _generated(ours, ids, case.prompt, _TOKENS)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each length, which slows eager fivefold
        eager, eager_ms = _generated(model, ids, case.prompt, _TOKENS)
        reference = widen(model, precise_type(model))(ids, logits_to_keep=_TOKENS + 1).logits
        verdict = judge(logits, eager, reference)
        model.to("meta")  # the next case needs the room
        torch.cuda.empty_cache()
    return GenerationRow(
        case, prompt_ms, eager_prompt_ms, token_ms, eager_ms,
        host_us=1e6 * median(backend.seconds[-_TOKENS:]),
        new_kernels=compile_cuda.cache_info().misses - kernels,
        error=verdict.rmse / verdict.eager_rmse,
        accurate=verdict.passed,
    )  # fmt: skip
