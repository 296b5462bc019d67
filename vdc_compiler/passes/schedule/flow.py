"""Flow control: how hard the rings pull on memory. Every request that keeps the memory busy also delays a hop.

All of it is passed at launch, so it may depend on the budget of SMs without changing the kernel's source.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from ...ir.expr.scalar import Buffer
from ...ir.routines.loads import LoadStrip, WeightLoad
from ...ir.routines.loops import Loops
from ...ir.routines.mma import Mma
from ...ir.routines.widening_wgmma import WideningWgmma
from ...ir.schedule import MicroOp
from ...ir.target import HELD_TILES, PIECE_BYTES, PIECES, Target
from .cost import loaded_bytes, pool_of

_PREFETCH_L2 = 1 / 2  # the fraction of L2 for prefetched tiles; with more, they are evicted before they are used
_MAX_PREFETCH_TILES = 16  # the tiler's list holds 24
_MAX_BARE_HOPS = 1 / 8  # of the stages with weights, which is less than one in each layer

# In units of a tile's time at the SM's share of the memory:
_PREFETCH_PACE = 0.95  # any quicker, and hops wait in the memory's queues
_BUDGET_PREFETCH_PACE = 0.78  # where few SMs have rings, and so more of a hop is left to prefetches
_LOAD_PACE = 1.25  # for loads that are not needed soon

_LATENCY_MARGIN = 1.25  # for the time that it takes to see a tile land, and to ask for the next
_MAX_ROUTED_RINGS = 1.5  # in an average stage. Above it, a quicker stream gains more than quicker hops do.
_TILE_BYTES = PIECES * PIECE_BYTES


class Flow:
    def __init__(self, ops: Sequence[MicroOp], whole: Target, physical_sms: int, slots: int) -> None:
        self._ops, self._whole, self._slots = ops, whole, slots
        self._target = target = replace(whole, sms=physical_sms) if whole.sm_budget else whole
        self._has_budget = target.sms < whole.sms
        self._tile_cycles = _TILE_BYTES / target.sm_bytes_per_us * target.clock_mhz
        self._loads = [(op, loaded_bytes(op)) for op in ops if isinstance(op.routine, WeightLoad)]
        self._has_strips = any(isinstance(op.routine, LoadStrip) for op in ops)
        self._stage_bytes = stage_bytes = Counter[int]()
        for op, size_bytes in self._loads:
            stage_bytes[op.stage] += size_bytes

        rings_bytes = len(stage_bytes) * target.sms * slots * _TILE_BYTES  # filled once for each stage
        is_routed, widens = _is_routed(ops), _mostly_widens(ops)
        # A lead over the compute engine gains nothing where the rings hold an average stage whole. Nor can there be one
        # behind a router, and a compute engine that widens weights would never use it up.
        self._has_short_stages = stage_bytes.total() < rings_bytes
        self._has_no_lead = is_routed or widens
        # One tile fewer in flight makes hops quicker, and the stream slower.
        self._favours_hops = widens or (is_routed and stage_bytes.total() < _MAX_ROUTED_RINGS * rings_bytes)
        # A prefetched tile from a pool might cross its link twice. And L2 is no quicker than a high-bandwidth memory.
        self._has_slack = target.has_bulk_copies and not (any(map(pool_of, ops)) or target.high_bandwidth)

    def cap(self, may_lower: bool) -> int:
        """On an SM's tiles in flight. Fewer SMs keep as many in flight together as all would."""
        whole, target = self._whole, self._target
        cap = max(_cap(target), min(_cap(whole) * whole.sms // target.sms, self._slots // 2))
        is_worth_it = self._has_short_stages or (self._favours_hops and self._covers_latency(cap - 1))
        return cap - (may_lower and cap > 2 and self._has_slack and is_worth_it)

    def _covers_latency(self, tiles: int) -> bool:
        """Whether so many in flight keep the memory busy."""
        if self._has_strips:  # whose many short rows take longer to land
            return False
        latency_bytes = self._target.memory_latency_us * self._target.sm_bytes_per_us
        return tiles * self._mean_tile_bytes >= _LATENCY_MARGIN * latency_bytes

    @property
    def _mean_tile_bytes(self) -> float:
        """Those of a short or ragged depth are not full."""
        count = sum(size_bytes / tiling.tile_bytes for op, size_bytes in self._loads if (tiling := op.effects.tiling))
        return self._stage_bytes.total() / count

    @property
    def pace_cycles(self) -> int:
        """Between two prefetches."""
        return round(self._tile_cycles * (_BUDGET_PREFETCH_PACE if self._has_budget else _PREFETCH_PACE))

    def prefetched_tiles(self, inputs: Collection[Buffer]) -> int:
        """By each SM. They share L2 with what a stage updates in place, such as a batch's recurrent states."""
        if self._has_short_stages or self._has_no_lead or not self._has_slack:
            return 0
        if self._has_strips:  # the copy engine is too slow to request each of their short rows twice
            return 0
        # A stage with less than a tile for each SM is a bare hop, which prefetches only slow.
        wave_bytes = self._target.sms * _TILE_BYTES
        if sum(size < wave_bytes for size in self._stage_bytes.values()) > _MAX_BARE_HOPS * len(self._stage_bytes):
            return 0
        room_bytes = max(self._target.l2_bytes - _most_updated_bytes(self._ops, inputs), 0) * _PREFETCH_L2
        return min(round(room_bytes / wave_bytes), _MAX_PREFETCH_TILES)

    def gap_cycles(self, cap: int) -> int:
        """Between two loads that are half a ring ahead, at the pace of the SM that has the most weights."""
        # Under a budget, a gap costs the stream more than it gains the hops.
        if not self._has_short_stages or self._has_no_lead or self._has_budget:
            return 0
        # Half of a short ring is full even while the compute engine keeps up, so a gap would slow its stream.
        if self._slots // 2 <= cap + HELD_TILES:
            return 0
        shares = np.zeros(self._whole.sms)
        for op, size_bytes in self._loads:
            shares[op.sms.start : op.sms.stop] += size_bytes / len(op.sms)
        tile_cycles = self._tile_cycles * self._mean_tile_bytes / _TILE_BYTES
        return round(tile_cycles * _LOAD_PACE * shares.mean() / shares.max())


def _cap(target: Target) -> int:
    """Just enough requests to cover the latency, and one that is being issued.

    A deeper queue slows the stream, and every hop that waits behind it.
    """
    return ceil(target.memory_latency_us * target.sm_bytes_per_us / _TILE_BYTES) + 1


def _most_updated_bytes(ops: Sequence[MicroOp], inputs: Collection[Buffer]) -> int:
    """In place, by one stage."""
    updated_bytes = Counter[int]()
    for op in ops:
        for loop in op.routine.loops if isinstance(op.routine, Loops) else ():
            if isinstance(loop.target, Buffer) and loop.target in inputs:
                updated_bytes[op.stage] += len(op.work_items) * loop.work * loop.target.dtype.itemsize
    return max(updated_bytes.values(), default=0)


def _mostly_widens(ops: Sequence[MicroOp]) -> bool:
    """Whether most matmuls must widen their weights, and so multiply them hardly faster than they arrive."""
    matmuls = [op.routine for op in ops if op.engine == "compute" and op.effects.tiling]
    formats = (routine.dequantizer.format for routine in matmuls if isinstance(routine, Mma | WideningWgmma))
    widened = sum(form.bits <= 8 for form in formats)
    return 2 * widened > len(matmuls)


def _is_routed(ops: Sequence[MicroOp]) -> bool:
    """Whether weights are chosen by what follows from other weights, and not just by the launch's inputs."""
    late = set[Buffer]()  # what depends on a tile
    late_tasks = {op.task for op in ops if op.effects.tiling}
    for op in ops:
        if isinstance(op.routine, WeightLoad) and op.routine.index and op.routine.index.matrices in late:
            return True
        accesses = op.effects.accesses
        if op.task in late_tasks or any(access.buffer in late for access in accesses):
            late_tasks.add(op.task)
            late.update(access.buffer for access in accesses if access.writes)
    return False
