"""Puts stages in the order in which they will run, with the writes to inputs after every read of the old values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import networkx as nx

from ...ir.expr.index import Checked, fixed, flatten
from ...ir.expr.scalar import Buffer, Layout, Read, Reduce, Scalar, buffers, reads
from ...ir.expr.tree import Expr, rewrite, walk
from ...ir.expr.view import View
from ...ir.loop import Loop
from ...ir.stages import MapStage, MatmulStage, Stage


def _in_generations(order: nx.DiGraph) -> list[int]:
    return [index for generation in nx.topological_generations(order) for index in sorted(generation)]


def by_depth(stages: Sequence[Stage], after: Mapping[Buffer, Sequence[Buffer]]) -> list[Stage]:
    """Each stage as early as its inputs allow, so that independent ones come together and share the GPU.

    The stage that writes a key of `after` also waits for the stages that write its values.
    """
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for buffer in stage.results:
            writers[buffer].append(index)
    order = nx.DiGraph()
    order.add_nodes_from(range(len(stages)))
    for index, stage in enumerate(stages):
        sources = [*buffers(*stage.exprs), *(source for buffer in stage.results for source in after.get(buffer, ()))]
        order.add_edges_from((writer, index) for source in sources for writer in writers[source] if writer != index)
        order.add_edges_from(
            (writer, index) for buffer in stage.results for writer in writers[buffer] if writer < index
        )
    return [stages[index] for index in _in_generations(order)]


def with_writes(stages: Sequence[Stage], writes: Sequence[MapStage]) -> tuple[Stage, ...]:
    """Writes go last, or just before the last matmul: its weights stream in meanwhile, which hides their latency."""
    last = max((index for index, stage in enumerate(stages) if isinstance(stage, MatmulStage)), default=len(stages))
    written = {buffer for write in writes for buffer in write.results}
    touched = written.union(*(buffers(*write.exprs) for write in writes))
    if any(written.intersection(buffers(*late.exprs)) or touched.intersection(late.results) for late in stages[last:]):
        last = len(stages)
    return (*stages[:last], *writes, *stages[last:])


def ordered_writes(writes: Sequence[MapStage]) -> list[MapStage]:
    """A write goes after those that read its target, and after earlier ones to the same target.

    Where that makes a cycle, as in a swap, the new values are first computed into scratch memory.
    """
    writers = defaultdict[object, list[int]](list)
    for index, write in enumerate(writes):
        writers[write.loop.target].append(index)
    program_order = [edge for indices in writers.values() for edge in pairwise(indices)]
    order = nx.DiGraph()
    order.add_nodes_from(range(len(writes)))
    order.add_edges_from(program_order)
    for index, write in enumerate(writes):
        for read in reads(*write.exprs):
            overwriters = writers.get(read.source, ())
            order.add_edges_from(
                (index, other) for other in overwriters if other != index or not _is_safe(read, write.loop)
            )
    asides, writes = list[MapStage](), list(writes)
    for cycle in list(nx.strongly_connected_components(order)):
        for index in sorted(cycle):
            if len(cycle) > 1 or order.has_edge(index, index):
                *aside, writes[index] = set_aside(writes[index], index)
                asides += aside
                order.remove_edges_from(list(order.out_edges(index)))
    order.add_edges_from(program_order)
    return [*asides, *(writes[index] for index in _in_generations(order))]


def _is_safe(read: Read, loop: Loop) -> bool:
    """Whether a loop's read of its own target is only of the element that the same thread then writes."""
    reductions = [expr for expr in walk(loop.value) if isinstance(expr, Reduce)]
    return read.offset is loop.offset and not buffers(loop.offset) and loop.target not in buffers(*reductions)


def set_aside(write: MapStage, number: int) -> list[MapStage]:
    """Stages that compute a write's values and indices into scratch memory, and then the write from there."""
    loop, stages = write.loop, []

    def kept(suffix: str, value: Scalar) -> Scalar:
        points = [axis + 0 if axis in value.free else fixed(0) for axis in loop.axes]
        shape = tuple(axis.extent if axis in value.free else 1 for axis in loop.axes)
        buffer = Buffer.of(f"{loop.target}_{suffix}{number}", Layout.dense(shape, value.dtype))
        stages.append(MapStage(Loop.storing(buffer, View(shape, value)), write.origin))
        return Read(buffer, flatten(points, shape))

    def with_kept_data(index: Expr) -> Expr | None:
        return Checked(kept(f"at{len(stages)}_", index.value), index.extent) if isinstance(index, Checked) else None

    loop = replace(loop, offset=rewrite(loop.offset, with_kept_data), value=kept("new", loop.value))
    return [*stages, MapStage(loop, write.origin)]
