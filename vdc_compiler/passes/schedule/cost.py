"""The cost model of a schedule: when each micro-op would run, given the durations that the routines estimate."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import mul

import numpy as np

from ...ir.dependencies import consumers, hand_overs
from ...ir.routines.attend import Attend
from ...ir.routines.base import ComputeRoutine, LoadRoutine
from ...ir.routines.loads import WeightLoad
from ...ir.schedule import ENGINES, MicroOp, Schedule, Wait
from ...ir.target import HELD_TILES, PIECE_BYTES, PIECES, Pool, Target
from ...ir.timing import HOP_US, LAUNCH_US, POLL_US, QUEUE_US, STREAM_BYTES_PER_CYCLE

_PREFETCH_WORTH = 0.25  # of a slot in the ring: L2 delivers a prefetched tile only a little faster than the memory
_MEAN_QUEUE, _PACED_QUEUE = 0.8, 0.3  # of the longest wait behind the weights, without and with a gap between loads


def loaded_bytes(op: MicroOp, full: bool = True) -> int:
    """Over all of the op's SMs."""
    return op.routine.loaded_bytes(op.work_items, full) if isinstance(op.routine, LoadRoutine) else 0


def pool_of(op: MicroOp) -> Pool | None:
    return op.routine.pool if isinstance(op.routine, WeightLoad) else None


@dataclass(frozen=True)
class Prediction:
    time_us: float
    hops: int  # the longest chain of hand-overs between SMs
    spans_us: list[tuple[np.ndarray, np.ndarray]] = field(repr=False)  # each op's start and end on each of its SMs


def predict(schedule: Schedule, full: bool) -> Prediction:
    """With every key live, or else with a short context wherever there is a mask."""
    ops, target, consumer = schedule.ops, _as_streamed(schedule), consumers(schedule.ops)
    users = [ops[consumer.get(index, index)].routine for index in range(len(ops))]
    all_live = [full or (isinstance(user, Attend) and not user.mask) for user in users]
    shares = _expected_shares(ops)
    durations = [share * op.duration_us(target, live) for op, live, share in zip(ops, all_live, shares, strict=True)]
    preloaded = [user.preloaded_tiles if isinstance(user, ComputeRoutine) else 0 for user in users]
    timeline = partial(_timeline, schedule, target, durations, preloaded, hand_overs(schedule))
    # Reads from L2 queue behind the weights, and the more so the busier the memory is.
    expected_bytes = map(mul, shares, map(loaded_bytes, ops, all_live))
    busy = _busy_share(schedule, expected_bytes, timeline(queue_us=0).time_us)
    return timeline(queue_us=QUEUE_US * busy**2 * (_PACED_QUEUE if schedule.ring.gap_cycles else _MEAN_QUEUE))


def _as_streamed(schedule: Schedule) -> Target:
    """The SMs that the launch may use, and as much of the memory's bandwidth as they can take."""
    target = schedule.target
    sms = schedule.physical_sm_count if target.sm_budget else target.sms
    most_bytes_per_us = sms * STREAM_BYTES_PER_CYCLE * target.clock_mhz
    return replace(target, sms=sms, memory_bytes_per_us=min(target.memory_bytes_per_us, most_bytes_per_us))


def _busy_share(schedule: Schedule, op_bytes: Iterable[float], time_us: float) -> float:
    """Of the memory's time. The last stage that loads is left out: it is often the longest, and delays no hop."""
    stage_us = defaultdict[int, float](float)
    for op, size_bytes in zip(schedule.ops, op_bytes, strict=True):
        if size_bytes:
            stage_us[op.stage] += size_bytes / schedule.target.memory_bytes_per_us
    last_us = stage_us.pop(max(stage_us)) if stage_us else 0.0
    return sum(stage_us.values()) / (time_us - last_us)


def _expected_shares(ops: Sequence[MicroOp]) -> list[float]:
    """Of each op's tiles. A batch's experts have blocks for the worst case, and the last ones stay empty."""
    of_tasks = {
        op.task: sum(load.tiling.row_block_of(item) < blocks for item in op.work_items) / len(op.work_items)
        for op in ops
        if isinstance(load := op.routine, WeightLoad) and load.index and (blocks := load.index.expected_blocks)
    }
    return [of_tasks.get(op.task, 1) if op.effects.tiling else 1 for op in ops]


def _timeline(
    schedule: Schedule,
    target: Target,
    durations: Sequence[float],
    preloaded_tiles: Sequence[int],
    sources_of: Sequence[Mapping[int, Wait | None]],
    queue_us: float,
) -> Prediction:
    ops, ring = schedule.ops, schedule.ring
    lead = ring.slots - HELD_TILES + _PREFETCH_WORTH * ring.prefetch
    tile_us = PIECES * PIECE_BYTES / target.sm_bytes_per_us
    free = {engine: np.full(schedule.physical_sm_count, LAUNCH_US) for engine in ENGINES}
    link_free = dict.fromkeys(target.pools, LAUNCH_US)
    hops = np.zeros(schedule.sms, int)
    ends = [(0.0, 0)] * len(ops)  # when each op is over, and after how many hops
    spans = [(np.zeros(len(op.sms)), np.zeros(len(op.sms))) for op in ops]
    for wave, index in ((each, number) for each in schedule.waves() for number in each.ops):
        op, sources = ops[index], sources_of[index]
        physical, virtual = slice(wave.physical_sms.start, wave.physical_sms.stop), slice(wave.sms.start, wave.sms.stop)
        seen = (ends[source][0] + (HOP_US if wait else POLL_US) for source, wait in sources.items())
        start = np.maximum(free[op.engine][physical], max(seen, default=0.0))
        if sources or (op.engine == "compute" and not all(access.writes for access in op.effects.accesses)):
            start = start + queue_us
        if op.engine == "load":  # it leads its consumer by as much as the ring, the registers and L2 hold
            start = np.maximum(start, free["compute"][physical] - (lead + preloaded_tiles[index]) * tile_us)
        end = start + durations[index]
        if pool := pool_of(op):
            crossing_us = loaded_bytes(op) * len(wave.sms) / len(op.sms) / pool.bytes_per_us
            link_free[pool] = max(link_free[pool], start.min()) + crossing_us
            end = np.maximum(end, link_free[pool] + pool.latency_us)
        if op.engine == "compute" and op.effects.tiling:
            end = np.maximum(end, free["load"][physical])
        free[op.engine][physical] = end
        in_op = slice(wave.sms.start - op.sms.start, wave.sms.stop - op.sms.start)
        spans[index][0][in_op], spans[index][1][in_op] = start, end
        hops[virtual] = np.maximum(hops[virtual], max((ends[source][1] + 1 for source in sources), default=0))
        ends[index] = max(ends[index][0], float(end.max())), max(ends[index][1], int(hops[virtual].max()))
    return Prediction(float(free["compute"].max()), int(hops.max()), spans)
