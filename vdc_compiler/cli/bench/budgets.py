"""`vdc bench --sms` and `--targets`: a step on a part of the GPU, and two models on a half each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ...frontend.capture import AtenGraph, Boxed, capture
from ...runtime.executable import Executable
from ...runtime.options import Options
from ..static_step import forward
from ..workloads import Forward
from .case import Case
from .decoder import Decoder, random_model
from .variants import Variant


class _Budgeted:
    """A compiled step whose options can change, with no new trace."""

    def __init__(self) -> None:
        self._options = Options(fallback="error")
        self.compiled = torch.compile(forward, backend=self._backend, dynamic=False)

    def _backend(self, module: AtenGraph, inputs: Sequence[Any]) -> Any:
        return capture(module, inputs, self._compile)

    def _compile(self, graph: AtenGraph) -> Boxed:
        executable = cache(partial(Executable, graph))
        return lambda args: executable(self._options)(args)

    @contextmanager
    def under(self, **options: Any) -> Iterator[None]:
        before, self._options = self._options, replace(self._options, **options)
        try:
            yield
        finally:
            self._options = before


def budgets(case: Case, sms: Sequence[int], targets: Sequence[str]) -> list[Variant]:
    decoder = Decoder.with_random_cache(case, random_model(case))
    ours, half = _Budgeted(), torch.cuda.get_device_properties().multi_processor_count // 2
    variants = [Variant("all SMs", decoder, ours.compiled)]
    variants += [Variant(f"{n} SMs", decoder, ours.compiled, partial(ours.under, sms=n)) for n in sms]
    variants += [Variant(f"as {name}", decoder, ours.compiled, partial(ours.under, target=name)) for name in targets]
    if half in sms:
        other = Decoder.with_random_cache(case, deepcopy(decoder.model))
        on_other_half = torch.compile(forward, backend="vdcores", dynamic=False, options={"sms": half})
        both = _beside(ours.compiled, other, on_other_half)
        variants.append(Variant(f"two on {half} each", decoder, both, partial(ours.under, sms=half)))
    return variants


def _beside(compiled: Forward, other: Decoder, others_compiled: Forward) -> Forward:
    """Each call also takes a step of the other decoder, on another stream."""
    side, (others_step, _) = torch.cuda.Stream(), other.warmed(others_compiled)

    def both(*args: Any) -> Any:
        side.wait_stream(torch.cuda.current_stream())
        with side:
            other.rewind()
            others_step()
        result = compiled(*args)
        torch.cuda.current_stream().wait_stream(side)
        return result

    return both
