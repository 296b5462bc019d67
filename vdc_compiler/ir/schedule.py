"""The schedule: micro-ops in one global order, which each engine of each SM follows.

Its SMs are virtual. Under a budget several share a physical SM, which runs a task for each of them in turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal

from .errors import Origin
from .expr.scalar import Buffer
from .expr.size import Size
from .routines.base import Effects, Estimate, LoadRoutine, Routine
from .target import CONTROL_BYTES, SLOT_BYTES, Target

Engine = Literal["load", "compute"]
ENGINES: tuple[Engine, ...] = ("load", "compute")


@dataclass(frozen=True)
class Wait:
    signal: int
    count: int  # each SM of each micro-op that raises the signal adds one


@dataclass(frozen=True)
class MicroOp:
    routine: Routine
    stage: int
    task: int  # the ops of a task follow each other on the same SMs, and share the arena
    origin: Origin
    work_items: range
    sms: range  # one for each work item
    step: int = 0
    live_items: Size | None = None  # where rows vary: the work items from this one on have none, and are skipped
    waits: tuple[Wait, ...] = ()
    signal: int | None = None

    @property
    def engine(self) -> Engine:
        return "load" if isinstance(self.routine, LoadRoutine) else "compute"

    @property
    def kind(self) -> Literal["load", "compute", "store"]:
        return "store" if self.routine.is_store else self.engine

    @property
    def effects(self) -> Effects:
        return self.routine.effects

    def work_item_on(self, sm: int) -> int:
        return self.work_items[sm - self.sms.start]

    def duration_us(self, target: Target, full: bool = True) -> float:
        return self.routine.duration_us(Estimate(target, self.work_items, full))


@dataclass(frozen=True)
class Ring:
    """The slots that tiles pass through, and how hard the load and prefetch engines may pull on memory."""

    start_bytes: int
    slots: int
    in_flight: int  # the most tiles that are requested and have not landed
    prefetch: int  # the most tiles that are pulled into L2 ahead of the load engine
    pace_cycles: int  # between two prefetches
    run_ahead: bool  # whether an op's tiles may be requested before the op has begun
    loaders: int = 1  # warps of the load engine, which alternate; a second takes the prefetch engine's place
    gap_cycles: int = 0  # between two loads, while half of the ring is full

    @property
    def arena_bytes(self) -> int:
        return self.start_bytes - CONTROL_BYTES

    @property
    def stop_bytes(self) -> int:
        return self.start_bytes + self.slots * SLOT_BYTES


@dataclass(frozen=True)
class Wave:
    """Those virtual SMs of a task that run it at the same time, each on a physical SM."""

    ops: range
    sms: range
    physical_sms: range


@dataclass(frozen=True)
class Schedule:
    target: Target
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    ops: tuple[MicroOp, ...]
    ring: Ring
    polled: frozenset[Buffer]  # all ones until written, so that a reader can wait for the data and needs no signal
    scratch_aliases: Mapping[Buffer, Buffer]  # for each buffer that reuses scratch memory, that memory's first user
    physical_sms: tuple[int, ...]  # of each virtual SM
    symbols: int = 0  # how many its sizes are written in

    @property
    def sms(self) -> int:
        return max((op.sms.stop for op in self.ops), default=1)

    @property
    def physical_sm_count(self) -> int:
        return max(self.physical_sms) + 1

    @property
    def signals(self) -> int:
        return max((op.signal + 1 for op in self.ops if op.signal is not None), default=0)

    def waves(self) -> Iterator[Wave]:
        """In the order that the physical SMs follow."""
        physical, first = self.physical_sms, 0
        wraps = [sm for sm in range(1, len(physical)) if physical[sm] != physical[sm - 1] + 1]
        for (_, sms), group in groupby(self.ops, lambda op: (op.task, op.sms)):
            ops = range(first, first + len(list(group)))
            for start, stop in pairwise([sms.start, *(sm for sm in wraps if sm in sms[1:]), sms.stop]):
                yield Wave(ops, range(start, stop), range(physical[start], physical[stop - 1] + 1))
            first = ops.stop
