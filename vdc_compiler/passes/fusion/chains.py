"""Joins small maps that feed one another into one stage, where each would take less time than the hop before it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf, prod

from ...ir.expr.scalar import Buffer, Reduce, buffers
from ...ir.expr.size import capacity, is_bounded
from ...ir.expr.tree import walk
from ...ir.stages import Fused, MapChain, MapStage, MatmulStage, Stage
from ...ir.target import COMPUTE_THREADS
from ...ir.timing import ELEMENTS_PER_US, HOP_US, L2_READ_US, QUEUE_US

_MAX_LINKS = 16  # Each keeps its result in the arena.


def chain_maps(fused: Fused) -> Fused:
    """Only after a matmul, where weights wait for them. What a step computes from its inputs alone is long hidden."""
    groups: list[list[Stage]] = []
    producer: dict[Buffer, int] = {}  # the last group that writes it
    open_chains, inputs = set[int](), set(fused.inputs)
    late = _late_values(fused.stages)
    for stages in _with_fills_beside_scatters(fused.stages, late - inputs):
        sources, results = [*buffers(*stages[-1].exprs), *stages[-1].results], stages[-1].results
        is_link = late.issuperset(results) and _is_small(stages[-1]) and inputs.isdisjoint(results)
        number = max((producer.get(source, -1) for source in sources), default=-1)
        if not (is_link and number in open_chains and len(groups[number]) < _MAX_LINKS):
            groups.append([])
            number = len(groups) - 1
            open_chains |= {number} if is_link else set()
        groups[number] += stages
        producer |= dict.fromkeys(results, number)

    users = Counter([*fused.outputs, *(buffer for stage in fused.stages for buffer in buffers(*stage.exprs))])
    writers = Counter(buffer for stage in fused.stages for buffer in stage.results)
    needed_at: dict[Buffer, int] = {}  # the first other group that reads it
    for number, group in enumerate(groups):
        for source in buffers(*(expr for stage in group for expr in stage.exprs)):
            if producer.get(source) != number:
                needed_at.setdefault(source, number)
    ordered: list[Stage] = []
    for group in groups:
        if group[1:]:
            chain = _chain(_urgent_first(group, needed_at), users, writers)
            ordered.insert(_earliest_place(chain, ordered), chain)
        else:
            ordered += group
    return replace(fused, stages=tuple(ordered))


def _late_values(stages: Sequence[Stage]) -> set[Buffer]:
    """Those that depend on a matmul."""
    late: set[Buffer] = set()
    for stage in stages:
        if isinstance(stage, MatmulStage) or not late.isdisjoint(buffers(*stage.exprs)):
            late.update(stage.results)
    return late


def _with_fills_beside_scatters(stages: Sequence[Stage], late: Collection[Buffer]) -> Iterator[list[Stage]]:
    """Each stage alone, but for a small scatter into a constant. It follows the fill, so that both can be links."""
    last_writer = {buffer: stage for stage in stages for buffer in stage.results}
    fills: dict[tuple[Buffer, ...], list[Stage]] = {}
    for stage in stages:
        is_fill = _is_small(stage) and not buffers(*stage.exprs) and stage.results[0] in late
        if is_fill and _is_small(last_writer[stage.results[0]]):
            fills[stage.results] = [stage]
        else:
            yield [*fills.pop(stage.results, ()), stage]


def _urgent_first(links: Sequence[Stage], needed_at: Mapping[Buffer, int]) -> list[Stage]:
    """A router's choice, which the next loads wait for, comes before the weights that only later stages need."""
    due: dict[Buffer, float] = {}
    for link in reversed(links):
        (target,) = link.results
        due[target] = min(due.get(target, inf), needed_at.get(target, inf))
        due |= {source: min(due.get(source, inf), due[target]) for source in buffers(*link.exprs)}
    return sorted(links, key=lambda link: due[link.results[0]])


def _earliest_place(chain: MapChain, stages: Sequence[Stage]) -> int:
    """A chain is long and takes one SM, so it should not wait behind a stage that takes them all."""
    touched, place = {*buffers(*chain.exprs), *chain.local, *chain.results}, len(stages)
    while place and touched.isdisjoint(stages[place - 1].results):
        place -= 1
    return place


def _is_small(stage: Stage) -> bool:
    if not isinstance(stage, MapStage) or not is_bounded(stage.loop.terms, stage.loop.target.size):
        return False
    sums = [expr for expr in walk(*stage.exprs) if isinstance(expr, Reduce)]
    terms = sum(prod(capacity(var.extent) for var in (*each.free, each.var)) for each in sums)
    points = max(capacity(stage.loop.points), capacity(stage.loop.target.size))
    return points <= COMPUTE_THREADS and terms <= ELEMENTS_PER_US * (HOP_US + QUEUE_US + L2_READ_US)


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
