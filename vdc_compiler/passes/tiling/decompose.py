"""Turns stages into load, compute and store micro-ops, in groups that each fit on the GPU at once."""

from collections.abc import Collection, Iterator, Sequence
from itertools import count

from ...ir.expr.scalar import Buffer, buffers
from ...ir.graph import Attention, Recurrence, Tilewise
from ...ir.schedule import MicroOp
from ...ir.stages import Fused, MapChain, MapStage, MatmulStage, Stage
from ...ir.target import Target
from .attention import tile_attention
from .maps import fills_the_gpu, tile_chain, tile_map
from .matmul.tasks import tile_matmul
from .recurrence import tile_recurrence
from .task import Task
from .tilewise import tile_tilewise

OpGroup = tuple[MicroOp, ...]
"""Micro-ops that are placed together. Their SMs count from zero."""


def decompose(fused: Fused, target: Target) -> list[OpGroup]:
    groups: list[OpGroup] = []
    producers: dict[Buffer, int] = {}
    peers, task_numbers = _peers(fused.stages, target), count()
    for index, stage in enumerate(fused.stages):
        # A stage is likely to wait for the last producer of its main input, and for the stages since then.
        main_input = stage.loop.value if isinstance(stage, MapStage) else stage.exprs[0]
        latest = max((producers[source] for source in buffers(main_input) if source in producers), default=index)
        awaited = {buffer for earlier in fused.stages[latest:index] for buffer in earlier.results}
        for tasks in _phases(stage, awaited, target, peers[index]):
            groups += _groups(index, stage, tasks, target.sms, task_numbers)
        producers.update(dict.fromkeys(stage.results, index))
    return groups


def _phases(stage: Stage, awaited: Collection[Buffer], target: Target, peers: int) -> list[list[Task]]:
    """The tasks of a phase run side by side."""
    match stage:
        case MapStage():
            return [[tile_map(stage.loop, awaited, target, peers=peers)]]
        case MapChain():
            return [[tile_chain(stage, target)]]
        case MatmulStage():
            return list(tile_matmul(stage, awaited, target))
        case Attention():
            return [[tile_attention(stage, awaited, target)]]
        case Tilewise():
            return [[tile_tilewise(stage, awaited, target)]]
        case Recurrence():
            return [[tile_recurrence(stage, awaited, target)]]


def _peers(stages: Sequence[Stage], target: Target) -> list[int]:
    """For each stage, how many share the SMs. Large independent maps of one size do, to overlap their latencies."""

    def joins(stage: Stage, run: Sequence[Stage]) -> bool:
        if not (isinstance(stage, MapStage) and isinstance(run[0], MapStage) and stage.loop.work == run[0].loop.work):
            return False
        produced = {buffer for peer in run for buffer in peer.results}
        return fills_the_gpu(stage.loop, target) and produced.isdisjoint(buffers(*stage.exprs))

    runs: list[list[Stage]] = []
    for stage in stages:
        if runs and joins(stage, runs[-1]):
            runs[-1].append(stage)
        else:
            runs.append([stage])
    return [len(run) for run in runs for _ in run]


def _groups(index: int, stage: Stage, tasks: Sequence[Task], sms: int, numbers: Iterator[int]) -> Iterator[OpGroup]:
    """A task with more work items than there are free SMs continues in the next group, under a new number."""
    ops: list[MicroOp] = []
    free = 0  # the first free SM
    for task in tasks:
        left = range(task.work_items)
        while left:
            now, left, number = left[: sms - free], left[sms - free :], next(numbers)
            on_sms = range(free, free + len(now))
            ops += [
                MicroOp(routine, index, number, stage.origin, now, on_sms, step, task.live_items)
                for routine, step in task.steps
            ]
            free += len(now)
            if free == sms:
                yield tuple(ops)
                ops, free = [], 0
    if ops:
        yield tuple(ops)
