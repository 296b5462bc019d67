"""Checks what lies on an SM: the budgets, the ring and the arena."""

from itertools import zip_longest

from ..dependencies import prologues
from ..errors import ScheduleError
from ..expr.index import intersect
from ..expr.scalar import Local
from ..routines.base import ComputeRoutine
from ..schedule import ENGINES, MicroOp, Schedule
from ..target import HELD_TILES, MAX_SLOTS, PIECE_BYTES, PIECES
from .refusal import refusal


def check_budgets(schedule: Schedule) -> None:
    ring, target = schedule.ring, schedule.target
    if ring.stop_bytes > target.smem_bytes or ring.slots > MAX_SLOTS:
        raise ScheduleError(f"budget: {ring.slots} slots end at byte {ring.stop_bytes} of {target.smem_bytes}")
    if schedule.physical_sm_count > (target.sm_budget or target.sms) or len(schedule.physical_sms) < schedule.sms:
        raise ScheduleError(f"budget: {schedule.sms} virtual SMs run on the physical SMs {schedule.physical_sms}")
    if ring.slots and not 1 <= ring.in_flight <= ring.slots:
        raise ScheduleError(f"budget: {ring.in_flight} tiles in flight, in a ring of {ring.slots}")
    if ring.slots % ring.loaders or ring.in_flight % ring.loaders or (ring.loaders > 1 and ring.prefetch):
        raise ScheduleError(f"budget: {ring.loaders} warps cannot share {ring}")
    for index, op in enumerate(schedule.ops):
        if not 0 <= op.sms.start < op.sms.stop <= target.sms or len(op.sms) != len(op.work_items):
            raise refusal("budget", index, op, f"puts {len(op.work_items)} work items on SMs {op.sms} of {target.sms}")


def check_ring(schedule: Schedule) -> None:
    tiled = [(index, op) for index, op in enumerate(schedule.ops) if op.effects.tiling]
    for pushed, popped in zip_longest(*([pair for pair in tiled if pair[1].engine == engine] for engine in ENGINES)):
        index, op = popped or pushed
        if not (pushed and popped):
            raise refusal("slot lifetime", index, op, "has no partner at the ring's other end")
        load, tiling = pushed[1], op.effects.tiling
        if not tiling or (load.effects.tiling, load.work_items, load.sms) != (tiling, op.work_items, op.sms):
            raise refusal("slot lifetime", index, op, f"pops other tiles than micro-op {pushed[0]} pushes")
        if schedule.ring.slots < HELD_TILES or tiling.tile_bytes > PIECES * PIECE_BYTES:
            raise refusal(
                "slot lifetime", index, op, f"has no room for {HELD_TILES} tiles of {tiling.tile_bytes} bytes"
            )


def check_preloads(schedule: Schedule) -> None:
    """Preloading overtakes the ops before it. Those may not pop tiles themselves, or store what anyone waits for."""
    firsts = prologues(schedule.ops) if schedule.ring.run_ahead else {}
    for index, op in enumerate(schedule.ops):
        if isinstance(op.routine, ComputeRoutine) and op.routine.preloaded_tiles and index not in firsts:
            raise refusal("slot lifetime", index, op, "preloads tiles, which may not arrive before it has begun")


def check_arena(schedule: Schedule) -> None:
    live: dict[Local, list[MicroOp]] = {}  # each local's writers, on disjoint SMs
    for index, op in enumerate(schedule.ops):
        read, written = op.effects.arena_reads, op.effects.arena_writes
        for local in read:
            writers = ((writer.task, writer.work_items, writer.sms) for writer in live.get(local, ()))
            if (op.task, op.work_items, op.sms) not in writers:
                raise refusal("arena lifetime", index, op, f"reads {local}, which is unwritten or overwritten")
        for local in written:
            if local.stop_bytes > schedule.ring.arena_bytes:
                raise refusal("budget", index, op, f"writes {local} past the arena's end")
            if any(other != local and other.overlaps(local) for other in (*read, *written)):
                raise refusal("arena lifetime", index, op, f"writes {local} over another of its locals")
            for other in [other for other in live if other.overlaps(local)]:
                live[other] = [writer for writer in live[other] if not intersect(writer.sms, op.sms)]
            live.setdefault(local, []).append(op)
