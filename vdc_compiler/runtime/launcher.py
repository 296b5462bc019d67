"""Binds a call's tensors to a segment's plan. Dynamo guards no address or alignment, so each call checks them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from .. import passes
from ..frontend.partition import Segment
from ..frontend.sizes import Layout
from ..ir.errors import LaunchError
from ..ir.target import TARGETS, Target
from ..sim import simulate
from . import driver, trace
from .kernel import Kernel
from .options import Options
from .overlap import OverlapCheck
from .plan import Plan

_MIN_DEADLINE_US = 5e6  # another process may hold the GPU for a while
_DEADLINE_FACTOR = 1000  # times the predicted duration of the whole launch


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
        deadline_us = max(_MIN_DEADLINE_US, _DEADLINE_FACTOR * plan.prediction.time_us)
        return Kernel(plan.program, plan.binary.cubin, self._device, deadline_us, plan.describe)

    @cached_property
    def kernel(self) -> Kernel:
        return self._load(self.plan)

    @cached_property
    def _traced_kernel(self) -> Kernel:
        return self._load(replace(self.plan, traced=True))

    def launch(self, pointers: np.ndarray) -> None:
        if marks := trace.new_recording(self.plan.schedule, self._device):
            self._traced_kernel.launch(pointers, marks)
        else:
            self.kernel.launch(pointers)

    def simulate(self, tensors: Sequence[Tensor]) -> None:
        _warn_of_simulator()
        if fault := simulate(self.plan.program, tensors, seed=next(self._seeds)):
            raise LaunchError(self.plan.describe(fault))


class Launcher:
    def __init__(self, segment: Segment, device: torch.device, options: Options) -> None:
        self._segment, self._device, self._options = segment, device, options
        self._variants: dict[object, Variant] = {}

    def variant(self, misaligned: tuple[int, ...] = (), strides: tuple[tuple[int, ...], ...] = ()) -> Variant:
        """`strides` are those of the segment's unguarded inputs."""
        if (misaligned, strides) not in self._variants:
            segment, layouts = self._segment, list(self._segment.inputs)
            for position, own in zip(segment.unguarded, strides, strict=False):
                layouts[position] = replace(layouts[position], strides=own)
            graph = segment.lower(layouts, misaligned)
            plan = Plan(graph, *passes.plan(graph, target_for(self._device, self._options)))
            if self._options.dump is not None:
                plan.dump(self._options.dump, compiled=self._device.type == "cuda")
            self._variants[misaligned, strides] = Variant(plan, segment, layouts, self._device)
        return self._variants[misaligned, strides]

    def allocate(self) -> list[Tensor]:
        """Outputs belong to the caller, so each call gets new ones."""
        device = self._device
        return [
            torch.empty_strided(out.shape, out.strides, dtype=out.dtype, device=device) for out in self._segment.outputs
        ]

    def run(self, *inputs: Tensor) -> list[Tensor]:
        outputs = self.allocate()
        if self._device.type == "meta":
            return outputs
        tensors = (*inputs, *outputs)
        pointers = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
        strides = tuple(inputs[position].stride() for position in self._segment.unguarded)
        variant = self.variant(tuple((pointers & 15).nonzero()[0].tolist()), strides)
        variant.overlaps.check(pointers[: len(inputs)])
        if self._device.type == "cuda":
            variant.launch(pointers)
        else:
            variant.simulate(tensors)
        return outputs
