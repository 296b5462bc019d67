"""Divides shared memory between the arena and the ring, and chooses the engines that fill the ring."""

from collections.abc import Collection, Sequence

from ...ir.errors import CompileError
from ...ir.expr.index import round_up
from ...ir.expr.scalar import Buffer
from ...ir.routines.base import LoadRoutine
from ...ir.routines.loads import LoadStrip
from ...ir.schedule import MicroOp, Ring
from ...ir.target import CONTROL_BYTES, HELD_TILES, LINE_BYTES, MAX_SLOTS, SLOT_BYTES, Target
from ..optimizations import Optimizations
from .flow import Flow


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

    flow = Flow(ops, target, physical_sms, slots)
    cap = flow.cap(may_lower=all(isinstance(load, LoadStrip) for load in slow_to_issue)) if enabled.cap else slots
    if slow_to_issue:
        slots -= slots % 2
        return Ring(start_bytes, slots, min(round_up(cap, 2), slots), 0, flow.pace_cycles, enabled.run_ahead, loaders=2)
    prefetch = flow.prefetched_tiles(inputs) if enabled.prefetch else 0
    gap = flow.gap_cycles(cap) if enabled.pace else 0
    return Ring(start_bytes, slots, min(cap, slots), prefetch, flow.pace_cycles, enabled.run_ahead, gap_cycles=gap)
