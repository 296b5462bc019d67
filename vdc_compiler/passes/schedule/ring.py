"""Divides shared memory between the arena and the ring, and sets how hard the ring pulls on memory."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import ceil

from ...ir.errors import CompileError
from ...ir.expr.index import round_up
from ...ir.expr.scalar import Buffer
from ...ir.routines.base import LoadRoutine
from ...ir.routines.loads import LoadStrip, WeightLoad
from ...ir.routines.loops import Loops
from ...ir.routines.mma import Mma
from ...ir.schedule import MicroOp, Ring
from ...ir.target import CONTROL_BYTES, HELD_TILES, LINE_BYTES, MAX_SLOTS, PIECE_BYTES, PIECES, SLOT_BYTES, Target
from ..optimizations import Optimizations
from .cost import loaded_bytes, pool_of

_PREFETCH_L2 = 1 / 2  # the fraction of L2 for prefetched tiles; with more, they are evicted before they are used
_MAX_PREFETCH_TILES = 16  # the tiler's list holds 24

# In units of a tile's time at the SM's fair share:
_PREFETCH_PACE = 0.95  # any quicker, and hops wait in the memory's queues
_BUDGET_PREFETCH_PACE = 0.78  # where few SMs have rings, and so more of a hop is left to prefetches
_LOAD_PACE = 1.25  # for loads that are not needed soon

_LATENCY_MARGIN = 1.25  # for the time that it takes to see a tile land, and to ask for the next
_TILE_BYTES = PIECES * PIECE_BYTES


def allocate_ring(
    ops: Sequence[MicroOp], inputs: Collection[Buffer], target: Target, physical_sms: int, enabled: Optimizations
) -> Ring:
    arena_bytes = max((local.stop_bytes for op in ops for local in op.effects.arena_writes), default=0)
    start_bytes = round_up(CONTROL_BYTES + arena_bytes, LINE_BYTES)  # a box lands only at a line's start
    loads = [op.routine for op in ops if isinstance(op.routine, LoadRoutine)]
    needed = start_bytes + bool(loads) * HELD_TILES * SLOT_BYTES
    if needed > target.smem_bytes:
        raise CompileError(
            f"This graph needs {needed} bytes of shared memory on each SM, and the budget is {target.smem_bytes}. "
            "Raise the option `smem`, or leave it out."
        )
    slots = bool(loads) * min((target.smem_bytes - start_bytes) // SLOT_BYTES, MAX_SLOTS)
    rings_bytes = target.sms * slots * SLOT_BYTES
    slow_to_issue = [load for load in loads if not target.has_bulk_copies or load.needs_two_loaders(rings_bytes)]

    # What follows is passed at launch, so it may depend on the budget without changing the kernel's source.
    whole, target = target, replace(target, sms=physical_sms) if target.sm_budget else target
    tile_us = _TILE_BYTES / target.sm_bytes_per_us
    has_short_stages = _has_short_stages(ops, slots, target)
    # Requests beyond the fewest slow the hops, and there may be no lead over the compute engine to gain by them: not
    # where the ring holds whole stages, nor behind a router, nor where the compute engine would never use it up.
    favours_hops = has_short_stages or _is_routed(ops) or _mostly_widens(ops)
    # A prefetched tile from a pool might cross its link twice. And L2 is no quicker than a high-bandwidth memory.
    has_slack = target.has_bulk_copies and not (any(map(pool_of, ops)) or target.high_bandwidth)

    cap = _cap(target)
    cap = max(cap, min(_cap(whole) * whole.sms // target.sms, slots // 2))  # fewer SMs keep as much in flight
    may_lower_cap = favours_hops and has_slack and all(isinstance(load, LoadStrip) for load in slow_to_issue)
    if cap > 2 and may_lower_cap and (has_short_stages or _covers_latency(ops, cap - 1, target)):
        cap -= 1
    pace = _BUDGET_PREFETCH_PACE if target.sms < whole.sms else _PREFETCH_PACE
    cap, pace_cycles = cap if enabled.cap else slots, round(tile_us * target.clock_mhz * pace)
    if slow_to_issue:
        slots -= slots % 2
        return Ring(start_bytes, slots, min(round_up(cap, 2), slots), 0, pace_cycles, enabled.run_ahead, loaders=2)
    prefetch = _prefetched_tiles(ops, inputs, target) if enabled.prefetch and has_slack and not favours_hops else 0
    # Half of a short ring is full even while the compute engine keeps up, so a gap would slow its stream.
    paces = enabled.pace and has_short_stages and slots // 2 > cap + HELD_TILES and not _mostly_widens(ops)
    gap_cycles = paces * round(tile_us * target.clock_mhz * _LOAD_PACE)
    return Ring(start_bytes, slots, min(cap, slots), prefetch, pace_cycles, enabled.run_ahead, gap_cycles=gap_cycles)


def _cap(target: Target) -> int:
    """Just enough requests to cover the latency, and one that is being issued.

    A deeper queue slows the stream, and every hop that waits behind it.
    """
    return ceil(target.memory_latency_us * target.sm_bytes_per_us / _TILE_BYTES) + 1


def _prefetched_tiles(ops: Sequence[MicroOp], inputs: Collection[Buffer], target: Target) -> int:
    """By each SM. They share L2 with what a stage updates in place, such as a batch's recurrent states."""
    updated_bytes = Counter[int]()
    for op in ops:
        for loop in op.routine.loops if isinstance(op.routine, Loops) else ():
            if isinstance(loop.target, Buffer) and loop.target in inputs:
                updated_bytes[op.stage] += len(op.work_items) * loop.work * loop.target.dtype.itemsize
    room_bytes = max(target.l2_bytes - max(updated_bytes.values(), default=0), 0) * _PREFETCH_L2
    return min(round(room_bytes / (target.sms * _TILE_BYTES)), _MAX_PREFETCH_TILES)


def _mostly_widens(ops: Sequence[MicroOp]) -> bool:
    """Whether most matmuls must widen their weights, and so multiply them hardly faster than they arrive."""
    matmuls = [op.routine for op in ops if op.engine == "compute" and op.effects.tiling]
    widened = sum(isinstance(routine, Mma) and routine.format.bits <= 8 for routine in matmuls)
    return 2 * widened > len(matmuls)


def _weight_loads(ops: Sequence[MicroOp]) -> list[MicroOp]:
    return [op for op in ops if isinstance(op.routine, WeightLoad)]


def _has_short_stages(ops: Sequence[MicroOp], slots: int, target: Target) -> bool:
    """Whether the rings hold the weights of an average stage."""
    loads, rings_bytes = _weight_loads(ops), target.sms * slots * _TILE_BYTES
    return sum(map(loaded_bytes, loads)) < len({op.stage for op in loads}) * rings_bytes


def _covers_latency(ops: Sequence[MicroOp], tiles: int, target: Target) -> bool:
    """Whether so many in flight keep the memory busy. Those of a short or ragged depth are not full."""
    sizes = [(loaded_bytes(op), tiling.tile_bytes) for op in _weight_loads(ops) if (tiling := op.effects.tiling)]
    mean_bytes = sum(total for total, _ in sizes) / sum(total / tile for total, tile in sizes)
    return tiles * mean_bytes >= _LATENCY_MARGIN * target.memory_latency_us * target.sm_bytes_per_us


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
