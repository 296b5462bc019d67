"""Binds a call's tensors to a segment's plan. Dynamo guards no address or alignment, so each call checks them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import count
from struct import Struct

import numpy as np
import torch
from torch import Tensor

from ..frontend.partition import Segment
from ..frontend.sizes import Layout
from ..ir.errors import LaunchError
from ..ir.target import TARGETS, Target
from ..sim import simulate
from . import ablation, driver, trace
from .kernel import Kernel
from .options import Options
from .overlap import OverlapCheck
from .plan import Plan

_MIN_DEADLINE_US = 5e6  # another process may hold the GPU for a while
_DEADLINE_FACTOR = 1000  # times the predicted duration of the whole launch
_MAX_CHECKED = 64

Strides = tuple[tuple[int, ...], ...]
"""Those of a segment's unguarded inputs."""


def target_for(device: torch.device, options: Options) -> Target:
    target = driver.target_of(device.index) if device.type == "cuda" else TARGETS[options.target]
    return target.within(options.sms, options.smem)


@cache
def _warn_of_simulator() -> None:
    warnings.warn("vdcores: CPU tensors run on the simulator, which is for checking and not for speed.", stacklevel=1)


class Variant:
    """A segment, planned for one choice of strides and alignments."""

    def __init__(self, plan: Plan, segment: Segment, layouts: Sequence[Layout], device: torch.device) -> None:
        self.plan, self._device = plan, device
        self.overlaps = OverlapCheck(layouts, segment.mutated)
        self._seeds = count()

    def _load(self, plan: Plan) -> Kernel:
        deadline_us = max(_MIN_DEADLINE_US, _DEADLINE_FACTOR * plan.image.predicted_us)
        return Kernel(plan.image, self._device, deadline_us)

    @cached_property
    def kernel(self) -> Kernel:
        return self._load(self.plan)

    @cached_property
    def _traced_kernel(self) -> Kernel:
        return self._load(replace(self.plan, traced=True))

    def launch(self, pointers: bytes) -> None:
        if marks := trace.new_recording(self.plan, self._device):
            self._traced_kernel.launch(pointers, marks)
        else:
            self.kernel.launch(pointers)

    def simulate(self, tensors: Sequence[Tensor]) -> None:
        _warn_of_simulator()
        if fault := simulate(self.plan.program, tensors, seed=next(self._seeds)):
            raise LaunchError(self.plan.describe(fault))


class Launcher:
    def __init__(self, segment: Segment, device: torch.device, options: Options) -> None:
        self._segment, self._device, self._kind, self._options = segment, device, device.type, options
        self._variants: dict[object, Variant] = {}
        self._checked: dict[object, Variant] = {}
        self._pack_inputs, self._pack_outputs = (
            Struct(f"{len(own)}P").pack for own in (segment.inputs, segment.outputs)
        )

    def variant(self, misaligned: tuple[int, ...] = (), strides: Strides = ()) -> Variant:
        key = misaligned, strides, ablation.levers.get()
        if key not in self._variants:
            segment, layouts = self._segment, list(self._segment.inputs)
            for position, own in zip(segment.unguarded, strides, strict=False):
                layouts[position] = replace(layouts[position], strides=own)
            plan = Plan(segment.lower(layouts, misaligned), target_for(self._device, self._options), key[-1])
            if self._options.dump is not None:
                plan.dump(self._options.dump, compiled=self._device.type == "cuda")
            self._variants[key] = Variant(plan, segment, layouts, self._device)
        return self._variants[key]

    def _checked_variant(self, inputs: Sequence[Tensor], pointers: bytes) -> Variant:
        """Weights stay where they are, and torch's allocator repeats itself: most calls have been checked before."""
        strides = tuple([inputs[position].stride() for position in self._segment.unguarded])
        if (variant := self._checked.get(key := (pointers, strides, ablation.levers.get()))) is None:
            addresses = np.frombuffer(pointers, np.int64)
            variant = self.variant(tuple((addresses & 15).nonzero()[0].tolist()), strides)
            variant.overlaps.check(addresses)
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            self._checked[key] = variant
        return variant

    def allocate(self) -> list[Tensor]:
        """Outputs belong to the caller, so each call gets new ones."""
        device = self._device
        return [
            torch.empty_strided(out.shape, out.strides, dtype=out.dtype, device=device) for out in self._segment.outputs
        ]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self.allocate()
        if self._kind == "meta":
            return outputs
        pointers = self._pack_inputs(*map(Tensor.data_ptr, inputs))
        variant = self._checked_variant(inputs, pointers)
        if self._kind == "cuda":
            variant.launch(pointers + self._pack_outputs(*map(Tensor.data_ptr, outputs)))
        else:
            variant.simulate((*inputs, *outputs))
        return outputs
