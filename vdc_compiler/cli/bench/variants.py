"""Times several variants of one step, each beside the first, and puts those that we compile through the gate."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..gate import judge, precise_type
from ..static_step import forward
from ..workloads import Forward
from .case import Case
from .decoder import Decoder
from .results import Comparison

_JUDGED_STEPS = 4


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    decoder: Decoder
    compiled: Forward
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered around each use
    ours: bool = True


@torch.no_grad()
def compare(case: Case, all_compiled: Any, gpu_lock: Any, make: Callable[[Case], list[Variant]]) -> Comparison:
    try:
        variants, calls = make(case), {}
        for variant in variants:
            with variant.context():
                calls[variant], _ = variant.decoder.warmed(variant.compiled)
        torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with gpu_lock:
        ms, logits = {}, {}
        for variant in variants:
            decoder = variant.decoder
            with variant.context():
                ms[variant.name] = decoder.device_ms(calls[variant])
                if variant.ours:
                    logits[variant] = [decoder.forced_logits(way, _JUDGED_STEPS) for way in (variant.compiled, forward)]
        precise, verdicts = precise_type(variants[0].decoder.model), []
        for variant, (ours, eager) in logits.items():  # last, because variants share the weights that are widened
            variant.decoder.widen(precise)
            verdicts.append(judge(ours, eager, variant.decoder.forced_logits(forward, _JUDGED_STEPS)))
        for variant in variants:
            variant.decoder.release()
    error = max(verdict.rmse / verdict.eager_rmse for verdict in verdicts)
    return Comparison(case, ms, error, all(verdict.passed for verdict in verdicts))
