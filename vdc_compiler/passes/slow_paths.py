"""Finds the work that stays in the launch but misses the fast routines, so that nothing is slow in silence."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..ir.errors import Origin
from ..ir.expr.scalar import Buffer, Read, buffers, type_name
from ..ir.expr.size import typical
from ..ir.graph import Attention, Graph, Recurrence, Scatter, live_nodes
from ..ir.stages import Fused, MapStage, MatmulStage
from ..ir.target import Target
from ..ir.timing import ELEMENTS_PER_US, HOP_US

_MIN_ELEMENTS = 4096  # One SM is through with fewer before a hop is over, so no other way could be quicker.


@dataclass(frozen=True)
class SlowPath:
    origin: Origin
    reason: str
    estimated_us: float  # what it adds to each call

    @cached_property
    def key(self) -> str:
        """Its op and reason, as a string, since that is hashed only once and a growing cache asks in every call."""
        return repr((self.origin, self.reason))


def find_slow_paths(graph: Graph, fused: Fused, target: Target) -> tuple[SlowPath, ...]:
    def slow_path(origin: Origin, reason: str, elements: int, moved_bytes: int) -> SlowPath:
        time_us = HOP_US + elements / (ELEMENTS_PER_US * target.sms) + moved_bytes / target.memory_bytes_per_us
        return SlowPath(origin, reason, round(time_us, 1))

    live = {result for node in live_nodes(graph.nodes, graph.needed) for result in node.results}
    scalar = (loops for loops in graph.scalar_fallbacks if loops.result in live and loops.terms >= _MIN_ELEMENTS)
    absorbed = {origin for stage in fused.stages if isinstance(stage, Recurrence) for origin in stage.sums}
    found = [
        slow_path(loops.origin, loops.reason, loops.terms, 2 * loops.terms)
        for loops in scalar
        if loops.origin not in absorbed
    ]
    for copy, (origin, reason) in dict(_copies(graph, fused)).items():
        if (elements := typical(copy.size)) >= _MIN_ELEMENTS:  # it is read, written, and read again
            found.append(slow_path(origin, reason, elements, 2 * elements * copy.dtype.itemsize))
    return tuple(found)


def _copies(graph: Graph, fused: Fused) -> Iterator[tuple[Buffer, tuple[Origin, str]]]:
    """The weights and caches that a stage writes out in full, where a quick step would read them in place."""
    inputs, copied = set(fused.inputs), set[Buffer]()
    for stage in fused.stages:
        if isinstance(stage, MapStage):
            (result,) = stage.results
            # An eighth allows for a weight that is stored in two bits, and for heads that a copy repeats.
            sources = (source for source in buffers(stage.loop.value) if source in inputs or source in copied)
            if result not in inputs and any(8 * typical(source.size) >= typical(result.size) for source in sources):
                copied.add(result)

    by_name = {buffer.name: buffer for buffer in copied}  # `compact` has changed their sizes
    for node in (node for node in graph.nodes if isinstance(node, Scatter) and node.result.name in by_name):
        if isinstance(node.base.element, Read) and 2 * typical(node.source.size) < typical(node.base.size):
            reason = "it copies a whole tensor to change a part of it, because that is not done in place"
            yield by_name[node.result.name], (node.origin, reason)
    for stage in fused.stages:
        if isinstance(stage, Attention):
            for copy in copied.intersection(buffers(stage.key.element, stage.value.element)):
                yield copy, (stage.origin, "its keys or values are copied in every call")
        elif isinstance(stage, MatmulStage):
            for copy in copied.intersection(weight.storage.buffer for weight in stage.weights):
                yield copy, (stage.origin, f"its weight is written out as a {type_name(copy.dtype)} copy in every call")
