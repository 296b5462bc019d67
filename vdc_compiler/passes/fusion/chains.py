"""Joins small maps that feed one another into one stage, where each would take less time than the hop before it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ...ir.expr.scalar import Buffer, Reduce, buffers
from ...ir.expr.size import capacity, is_bounded
from ...ir.expr.tree import walk
from ...ir.stages import Fused, MapChain, MapStage, MatmulStage, Stage
from ...ir.target import COMPUTE_THREADS
from ...ir.timing import ELEMENTS_PER_US, HOP_US

_MAX_LINKS = 12  # Each keeps its result in the arena.


def chain_maps(fused: Fused) -> Fused:
    """Only after a matmul, where weights wait for them. What a step computes from its inputs alone is long hidden."""
    groups: list[list[Stage]] = []
    producer: dict[Buffer, int] = {}  # the last group that writes it
    late: set[Buffer] = set()  # the values that depend on a matmul
    open_chains, inputs = set[int](), set(fused.inputs)
    for stage in fused.stages:
        sources = [*buffers(*stage.exprs), *stage.results]
        if is_late := isinstance(stage, MatmulStage) or not late.isdisjoint(sources):
            late.update(stage.results)
        is_link = is_late and _is_small(stage) and inputs.isdisjoint(stage.results)
        number = max((producer.get(source, -1) for source in sources), default=-1)
        if not (is_link and number in open_chains and len(groups[number]) < _MAX_LINKS):
            groups.append([])
            number = len(groups) - 1
            open_chains |= {number} if is_link else set()
        groups[number].append(stage)
        producer |= dict.fromkeys(stage.results, number)

    users = Counter([*fused.outputs, *(buffer for stage in fused.stages for buffer in buffers(*stage.exprs))])
    writers = Counter(buffer for stage in fused.stages for buffer in stage.results)
    return replace(fused, stages=tuple(_chain(group, users, writers) if group[1:] else group[0] for group in groups))


def _is_small(stage: Stage) -> bool:
    if not isinstance(stage, MapStage) or not is_bounded(stage.loop.terms, stage.loop.target.size):
        return False
    sums = [expr for expr in walk(*stage.exprs) if isinstance(expr, Reduce)]
    terms = sum(prod(capacity(var.extent) for var in (*each.free, each.var)) for each in sums)
    points = max(capacity(stage.loop.points), capacity(stage.loop.target.size))
    return points <= COMPUTE_THREADS and terms <= ELEMENTS_PER_US * HOP_US


def _chain(group: Sequence[Stage], users: Counter[Buffer], writers: Counter[Buffer]) -> MapChain:
    """A scatter's target has two writers. If both are links it stays in the arena, since a reader may poll it."""
    inside = Counter(buffer for stage in group for buffer in buffers(*stage.exprs))
    targets = Counter(buffer for stage in group for buffer in stage.results)
    local = tuple(
        buffer for buffer, count in targets.items() if count == writers[buffer] and inside[buffer] + count > 1
    )
    results = tuple(buffer for buffer in targets if buffer not in local or users[buffer] > inside[buffer])
    loops = tuple(stage.loop for stage in group if isinstance(stage, MapStage))
    return MapChain(loops, local, results, group[-1].origin)
