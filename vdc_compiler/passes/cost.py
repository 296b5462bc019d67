"""The cost model: how long micro-ops take, and when each would run. Its figures are estimates, not measurements."""

from dataclasses import dataclass

import numpy as np

from ..ir.effects import hand_overs
from ..ir.index import ceil_div
from ..ir.routines import Attend, LoadKeys, LoadWeights, Loops, Multiply
from ..ir.scalar import buffers
from ..ir.schedule import ENGINES, MicroOp, Schedule
from ..ir.target import PIECE_BYTES, PIECES, Target

LAUNCH_US = 5.0
HOP_US = 1.2  # from the last store of a producer until its consumers have seen the signal
_POLL_US = 0.4
_DISPATCH_US = 0.15
_L2_READ_US = 0.6
_ELEMENTS_PER_US = 16_000  # of generated code, on one SM
_TILE_US = 0.12
_KEY_BLOCK_US = 0.4


def loaded_bytes(op: MicroOp) -> int:
    """Over all of the op's SMs. Every key counts as live, since planning does not see the mask."""
    match op.routine:
        case LoadWeights(panel=panel):
            return sum(len(panel.columns_of(part)) for part in op.parts) * panel.depth_bytes
        case LoadKeys(blocks=blocks):
            return sum(len(blocks.keys_of(part, 0, blocks.keys)[0]) for part in op.parts) * 2 * blocks.row_bytes
    return 0


def duration_us(op: MicroOp, target: Target) -> float:
    """With its inputs at hand."""
    match op.routine:
        case Loops(loops):
            latency = _L2_READ_US * any(buffers(*loop.exprs) for loop in loops)
            return _DISPATCH_US + latency + sum(loop.work for loop in loops) / _ELEMENTS_PER_US
        case Multiply(panel=panel):
            return _DISPATCH_US + _TILE_US * panel.share / PIECES * ceil_div(panel.depth_bytes, panel.piece_bytes)
        case Attend(blocks=blocks):
            return _DISPATCH_US + _KEY_BLOCK_US * ceil_div(blocks.keys, blocks.splits * blocks.block_keys)
    return loaded_bytes(op) / len(op.sms) / target.sm_bytes_per_us


@dataclass(frozen=True)
class Prediction:
    time_us: float
    hops: int  # the longest chain of hand-overs between SMs


def predict(schedule: Schedule) -> Prediction:
    target, ring = schedule.target, schedule.ring
    lead_us = (ring.slots + ring.prefetch) * PIECES * PIECE_BYTES / target.sm_bytes_per_us
    free = {engine: np.full(schedule.sms, LAUNCH_US) for engine in ENGINES}
    hops = np.zeros(schedule.sms, int)
    ends: list[tuple[float, int]] = []  # when each op is over, and after how many hops
    for op, sources in zip(schedule.ops, hand_overs(schedule), strict=True):
        sms = slice(op.sms.start, op.sms.stop)
        ready = max((ends[source][0] + (HOP_US if wait else _POLL_US) for source, wait in sources.items()), default=0.0)
        start = np.maximum(free[op.engine][sms], ready)
        if op.engine == "load":  # it runs ahead of its consumer by as much as the ring and L2 hold
            start = np.maximum(start, free["compute"][sms] - lead_us)
        free[op.engine][sms] = start + duration_us(op, target)
        if isinstance(op.routine, Multiply | Attend):
            free["compute"][sms] = np.maximum(free["compute"][sms], free["load"][sms])
        hops[sms] = np.maximum(hops[sms], max((ends[source][1] + 1 for source in sources), default=0))
        ends.append((float(free[op.engine][sms].max()), int(hops[sms].max())))
    return Prediction(float(free["compute"].max()), int(hops.max()))
