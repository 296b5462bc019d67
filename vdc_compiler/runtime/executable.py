"""One ATen graph, ready to call: its launches and the ATen ops between them. A plan serves any value of most sizes."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..cpython import compiler_work
from ..frontend.capture import AtenGraph
from ..frontend.collectives import drop_copies_of_results
from ..frontend.latent_attention import absorb_latent_maps
from ..frontend.leading_flags import search_for_first_flags
from ..frontend.lowering import CannotLower, NeedsSize
from ..frontend.partition import Fallback, Partition, Segment
from ..frontend.rows import Rows
from ..frontend.sizes import Sizes, Symbols
from ..frontend.slice_writes import scatter_without_copies
from ..frontend.stitch import Launch, Stitched, stitch
from ..ir.errors import CompileError
from ..ir.expr.size import Values
from ..passes.slow_paths import SlowPath
from . import ahead
from .call_end import has_work_after_a_launch, poisoning_at_its_end
from .launcher import Launcher
from .notices import given_to_model
from .options import FALLBACKS, Options
from .overlap import refusing_overlaps
from .pools import pools_of
from .replay import unreplayable

_MAX_PLANS = 8  # with sizes pinned: a graph whose rows change on every call would otherwise spend its life in NVRTC
_KEPT_PLANS = 64
_LISTED_OPS = 4

log = logging.getLogger("vdc_compiler")


class Executable:
    def __init__(self, graph: AtenGraph, options: Options, is_prompt: bool = False) -> None:
        """With `is_prompt`, one plan serves any number of rows, and its matmuls are meant to run on a library."""
        drop_copies_of_results(graph)
        scatter_without_copies(graph)  # before the next, which looks for a key's parts among the scatters' sources
        absorb_latent_maps(graph)
        search_for_first_flags(graph)
        self._graph, self._options, self._symbols = graph, options, Symbols(graph)
        self._is_strict, self._is_prompt = options.fallback == "error", is_prompt
        self._rows = Rows(() if is_prompt else graph.graph.nodes, self._symbols, any_number=self._is_strict)
        self._plans: deque[tuple[Sizes, Stitched]] = deque(maxlen=_KEPT_PLANS)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self._plans and not self._symbols.places:
            return self._plans[0][1](args, (), 0)
        given = self._symbols.given(args)
        ranges = self._rows.ranges(given)
        for sizes, stitched in tuple(self._plans):  # another thread may add one
            if sizes.ranges == ranges and (values := sizes.values(given)) is not None:
                return stitched(args, values, 0)
        partition = self.partition(args)
        stitched = self._stitched(partition, args)
        if partition.fallbacks and not self._is_prompt:
            stitched = self._warning_of(_summary(partition, self._options.fallback), stitched)
        if partition.on_aten:
            stitched = unreplayable(stitched, partition)
        poisons = partition.device.type == "cuda" and self._options.on_fault == "report"
        if poisons and has_work_after_a_launch(partition):
            stitched = poisoning_at_its_end(stitched, partition)
        if partition.on_aten and (mutated := partition.mutated) and partition.device.type != "meta":
            stitched = refusing_overlaps(stitched, mutated)
        self._plans.append((partition.sizes, stitched))
        return stitched(args, partition.sizes.values(given) or (), 0)

    def _stitched(self, partition: Partition, args: Sequence[Any]) -> Stitched:
        launchers = list[Launcher]()

        def launch_of(segment: Segment) -> Launch:
            launchers.append(Launcher(segment, partition.device, self._options, self._warn_of_slow_paths))
            return launchers[-1].run

        stitched = stitch(partition, launch_of, _inductor if self._options.fallback == "inductor" else None)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.layout == torch.strided]
        if launchers[1:] and partition.device.type == "cuda" and not pools_of(tensors) and not ahead.dry.get():
            with ahead.Kernels() as kernels:
                for launcher in launchers:
                    kernels.start(launcher.variant().plan)  # if its inputs are aligned
        return stitched

    @compiler_work
    def partition(self, args: Sequence[Any]) -> Partition:
        strict, given = self._is_strict, self._symbols.given(args)
        ranges, joined, pinned = self._rows.ranges(given), set[int](), set[int]()
        while True:
            partition = Partition(self._graph, Sizes(self._symbols, given, ranges, joined, pinned), not strict)
            if more := partition.given_in_refusals(NeedsSize) & partition.sizes.given_rows - joined:
                joined |= more
            elif more := self._worth_pinning(partition):
                pinned |= more
            else:
                break
        if partition.device.type not in ("cuda", "cpu", "meta"):
            raise CompileError(f"vdcores does not run on {partition.device.type}. Move the model to an NVIDIA GPU.")
        if strict and partition.fallbacks:
            first, others = partition.fallbacks[0], len(partition.fallbacks) - 1
            rest = f" (and {others} more)" if others else ""
            raise CompileError(
                f"Cannot lower {first.origin}: {first.reason}{rest}. "
                'Pass options={"fallback": "aten"} to run it on ATen between launches, or use supported ops.'
            )
        return partition

    def _worth_pinning(self, partition: Partition) -> set[int]:
        """The values that get a plan of their own, for an op's sake: a batch size does, but not a prompt's length."""
        if self._is_strict:
            return partition.given_in_refusals(CannotLower)
        if self._rows.count_tokens or len(self._plans) >= _MAX_PLANS:
            return set()
        return partition.given_in_refusals(NeedsSize) & partition.sizes.given_rows

    def _warn_of_slow_paths(self, paths: Sequence[SlowPath], inputs: Sequence[Any]) -> None:
        """Once for each model, op and reason, however many layers and launches have it."""
        given = given_to_model(inputs, self)
        if new := [path for path in paths if path.key not in given]:
            given.update(path.key for path in new)
            time_us = sum(path.estimated_us for path in new)
            log.warning(
                "vdcores: %d op(s) take a slow path, for about %.0f us a call. %s.", len(new), time_us, _listed(new)
            )

    def _warning_of(self, message: str, call: Stitched) -> Stitched:
        def warned(args: list[Any], values: Values, stop: int) -> Sequence[Any]:
            if message not in (given := given_to_model(args, self)):
                given.add(message)
                log.warning("vdcores: %s", message)
            return call(args, values, stop)

        return warned


def _inductor(module: AtenGraph) -> Callable[..., Sequence[Any]]:
    """Through Dynamo, which guards the layouts, and breaks the graph around what Inductor cannot take either."""
    return torch.compile(module.forward)


def _summary(partition: Partition, fallback: str) -> str:
    fallbacks, launches, runner = partition.fallbacks, len(partition.segments), FALLBACKS[fallback]
    return f"{len(fallbacks)} op(s) run on {runner}, beside {launches} launch(es). {_listed(fallbacks)}."


def _listed(ops: Sequence[Fallback | SlowPath]) -> str:
    kinds = Counter((op.origin, op.reason) for op in ops).most_common()
    shown = [f"{origin}{f' ({n} times)' * (n > 1)}: {reason}" for (origin, reason), n in kinds[:_LISTED_OPS]]
    return "; ".join([*shown, *["vdc_compiler.explain() lists the rest"] * (len(kinds) > _LISTED_OPS)])
