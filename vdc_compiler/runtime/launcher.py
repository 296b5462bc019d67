"""Binds a call's tensors to a segment's plan. Dynamo guards no address or alignment, so each call checks them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import count
from operator import attrgetter
from struct import Struct

import numpy as np
import torch
from torch import Tensor

from ..frontend.partition import Segment
from ..ir.errors import LaunchError
from ..ir.expr.scalar import Layout
from ..ir.expr.size import Values, evaluator, tree
from ..ir.program import check_arguments
from ..ir.target import TARGETS, Target
from ..passes.slow_paths import SlowPath
from ..sim import simulate
from . import ablation, ahead, driver, replay, trace
from .faults import raise_pending_fault
from .kernel import Kernel
from .notices import warn_once_per_model
from .options import Options
from .overlap import OverlapCheck
from .plan import Plan
from .pools import pools_of

_MIN_DEADLINE_US = 5e6  # without progress, before a launch is taken to hang
_DEADLINE_FACTOR = 1000  # times the predicted duration of the whole launch
_MAX_CHECKED = 64
_SIMULATED = "CPU tensors run on the simulator, which is for checking and not for speed."


def target_for(device: torch.device, options: Options) -> Target:
    target = TARGETS[options.target] if isinstance(options.target, str) else options.target
    if device.type == "cuda":
        gpu = driver.target_of(device.index)
        target = gpu.limited_to(target) if target else gpu
    return (target or TARGETS["h100"]).within(options.sms, options.smem)


class Variant:
    """A segment, planned for one choice of alignments and pools."""

    def __init__(self, plan: Plan, device: torch.device, traps: bool) -> None:
        self.plan, self.device, self.traps = plan, device, traps
        self._seeds = count()

    def _load(self, plan: Plan) -> Kernel:
        deadline_us = max(_MIN_DEADLINE_US, _DEADLINE_FACTOR * plan.image.predicted_us)
        return Kernel(plan.image, self.device, deadline_us, self.traps)

    @cached_property
    def kernel(self) -> Kernel:
        return self._load(self.plan)

    @cached_property
    def _traced_kernel(self) -> Kernel:
        return self._load(replace(self.plan, traced=True))

    def launch(self, pointers: bytes, values: Values, stop: int) -> None:
        if marks := trace.new_recording(self.plan, self.device):
            self._traced_kernel.launch(pointers, values, stop, marks)
        else:
            self.kernel.launch(pointers, values, stop)

    def simulate(self, tensors: Sequence[Tensor], values: Values) -> None:
        if fault := simulate(self.plan.program, tensors, values, seed=next(self._seeds)):
            raise LaunchError(self.plan.describe(fault))


def _at_sizes(layouts: Sequence[Layout]) -> Callable[[Values], Sequence[Layout]]:
    """A function from the symbols' values to concrete layouts. Layers repeat a few, so each is evaluated once."""
    varying = {layout: number for number, layout in enumerate(dict.fromkeys(filter(attrgetter("varies"), layouts)))}
    sizes = [
        (evaluator(map(tree, layout.shape)), evaluator(map(tree, layout.strides)), layout.dtype) for layout in varying
    ]
    numbered = [(layout, varying.get(layout)) for layout in layouts]

    @lru_cache(1)
    def at(values: Values) -> Sequence[Layout]:
        found = [Layout(shape(values), strides(values), dtype) for shape, strides, dtype in sizes]
        return [layout if number is None else found[number] for layout, number in numbered]

    return at if varying else lambda _: layouts


class Launcher:
    def __init__(
        self,
        segment: Segment,
        device: torch.device,
        options: Options,
        warn: Callable[[Sequence[SlowPath], Sequence[Tensor]], None] = lambda *_: None,
    ) -> None:
        """`warn` is given the plan's slow paths and the inputs, whenever those lie at new addresses."""
        self._warn = warn
        check_arguments(len(segment.inputs) + len(segment.outputs) + segment.sizes.count)  # before planning
        self._segment, self._device, self._options = segment, device, options
        self._on_gpu, self._allocate = device.type == "cuda", _allocator(device)
        self._inputs, self._outputs = _at_sizes(segment.inputs), _at_sizes(segment.outputs)
        self._variants: dict[object, Variant] = {}
        self._checked: dict[object, Variant] = {}
        self._overlaps_vary = bool(segment.mutated) and any(layout.varies for layout in segment.inputs)
        self._overlaps = lru_cache(1)(lambda values: OverlapCheck(self._inputs(values), segment.mutated))
        self._pack_inputs, self._pack_outputs = (
            Struct(f"{len(layouts)}P").pack for layouts in (segment.inputs, segment.outputs)
        )

    def variant(self, misaligned: tuple[int, ...] = (), pools: tuple[tuple[int, str], ...] = ()) -> Variant:
        key = misaligned, pools, ablation.optimizations.get()
        if key not in self._variants:
            graph = replace(self._segment.lower(misaligned), pools=pools)
            plan = Plan(graph, target_for(self._device, self._options), key[-1])
            if self._options.dump is not None:
                plan.dump(self._options.dump, compiled=self._device.type == "cuda")
            self._variants[key] = Variant(plan, self._device, traps=self._options.on_fault == "assert")
        return self._variants[key]

    def _variant_for(self, inputs: Sequence[Tensor], pointers: bytes) -> Variant:
        misaligned = (np.frombuffer(pointers, np.int64) & 15).nonzero()[0]
        return self.variant(tuple(misaligned.tolist()), pools_of(inputs))

    def _checked_variant(self, inputs: Sequence[Tensor], pointers: bytes, values: Values) -> Variant:
        """Remembers the addresses that have passed. Weights stay put and the allocator reuses blocks, so most recur."""
        values = values if self._overlaps_vary else ()
        if (variant := self._checked.get(key := (pointers, values, ablation.optimizations.get()))) is None:
            variant = self._variant_for(inputs, pointers)
            if slow_paths := variant.plan.image.slow_paths if self._on_gpu else variant.plan.slow_paths:
                self._warn(slow_paths, inputs)
            if self._segment.mutated:
                self._overlaps(values).check(np.frombuffer(pointers, np.int64))
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            self._checked[key] = variant
        return variant

    def run(self, inputs: Sequence[Tensor], values: Values, stop: int = 0) -> list[Tensor]:
        """Outputs belong to the caller, so each call gets new ones."""
        device = self._device
        if self._on_gpu:
            raise_pending_fault()  # first, since after a trap any CUDA call may fail with a less helpful error
            if torch._C._cuda_getDevice() != device.index:
                with torch.cuda.device(device):
                    return self.run(inputs, values, stop)
        outputs = [self._allocate(layout.shape, layout.strides, layout.dtype) for layout in self._outputs(values)]
        if device.type == "meta":
            return outputs
        pointers = self._pack_inputs(*map(Tensor.data_ptr, inputs))
        if kernels := ahead.dry.get():
            kernels.start(self._variant_for(inputs, pointers).plan)
            return [output.zero_() for output in outputs]
        variant = self._checked_variant(inputs, pointers, values)
        if self._on_gpu:
            variant.launch(pointers + self._pack_outputs(*map(Tensor.data_ptr, outputs)), values, stop)
        else:
            warn_once_per_model(_SIMULATED, (), self._options)  # the launches of one graph share their options
            variant.simulate((*inputs, *outputs), values)
        if recording := replay.current.get():
            recording.add(variant, inputs, outputs, values)
        return outputs


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    if device.type == "cuda":  # Inductor's allocator takes half the time, and uses the current GPU
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
