"""Which micro-ops depend on which. It follows from their routines' effects, never from where they are placed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from .expr.digits import owning_terms, spell_out
from .expr.index import Index, Var, fixed, intersect
from .expr.scalar import HALF_TYPES, Buffer, buffers
from .expr.size import capacity, is_bounded
from .expr.tree import substitute
from .loop import STEP, WORK_ITEM
from .routines.base import Access, Routine
from .schedule import MicroOp, Schedule, Wait


@dataclass(frozen=True)
class Region:
    """What an access touches over all of an op's SMs: those elements of `hull` that lie, modulo `pitch`, in `columns`.

    An index that is data spans its whole axis.
    """

    access: Access
    hull: range
    pitch: int = 1
    columns: range = range(1)

    @property
    def buffer(self) -> Buffer:
        return self.access.buffer

    @property
    def writes(self) -> bool:
        return self.access.writes

    def overlaps(self, other: Region) -> bool:
        """For two regions in the same memory. Different buffers that share scratch memory overlap everywhere."""
        same_columns = self.pitch != other.pitch or intersect(self.columns, other.columns)
        return self.buffer != other.buffer or (intersect(self.hull, other.hull) and same_columns)


def regions(op: MicroOp) -> tuple[Region, ...]:
    return _regions(op.routine, op.work_items, op.step)


@lru_cache(maxsize=1 << 13)  # every pass from placing on asks for them
def _regions(routine: Routine, work_items: range, step: int) -> tuple[Region, ...]:
    values = {WORK_ITEM: Var(WORK_ITEM, len(work_items)) + work_items.start, STEP: fixed(step)}
    distinct = {}
    for access in routine.effects.accesses:
        region = _region(access, values)
        distinct[access.buffer, access.writes, region.hull, region.pitch, region.columns] = region
    return tuple(distinct.values())


def _region(access: Access, values: Mapping[str, Index]) -> Region:
    size, offset = access.buffer.size, access.offset
    if offset is None or not is_bounded(size):
        return Region(access, range(capacity(size)))
    offset = substitute(offset, {var: values[var.name] for var in offset.free if var.name in values})
    pitch = max((abs(factor) for _, factor in offset.terms), default=1)
    (low, high), (left, right) = offset.bounds, (offset % pitch).bounds
    return Region(access, range(low, min(high + 1, capacity(size))), pitch, range(left, right + 1))


def pollable(ops: Sequence[MicroOp]) -> set[Buffer]:
    """The buffers of floats that one stage writes, and whose every access keeps to the protocol of polling."""
    writers: dict[Buffer, set[int]] = defaultdict(set)
    barred: set[Buffer] = set()
    for op in ops:
        for access in op.effects.accesses:
            if access.writes:
                writers[access.buffer].add(op.stage)
            if not access.pollable or not is_bounded(access.buffer.size):
                barred.add(access.buffer)
    floats = (*HALF_TYPES, torch.float32)
    return {buffer for buffer, stages in writers.items() if len(stages) == 1 and buffer.dtype in floats} - barred


def prologues(ops: Sequence[MicroOp]) -> dict[int, list[MicroOp]]:
    """For the first compute op of each task that pops tiles or writes global memory, the task's ops before it."""
    before, firsts = defaultdict[int, list[MicroOp]](list), dict[int, int]()
    for index, op in enumerate(ops):
        if op.engine == "compute" and op.task not in firsts:
            if op.effects.tiling or any(access.writes for access in op.effects.accesses):
                firsts[op.task] = index
            else:
                before[op.task].append(op)
    return {index: before[task] for task, index in firsts.items()}


def consumers(ops: Sequence[MicroOp]) -> dict[int, int]:
    """For each load, the op that pops its tiles. Tiles leave the ring in the order in which they enter it."""
    tiled = [index for index, op in enumerate(ops) if op.effects.tiling]
    loads = [index for index in tiled if ops[index].engine == "load"]
    return dict(zip(loads, [index for index in tiled if ops[index].engine == "compute"], strict=False))


@dataclass(frozen=True)
class Conflict:
    """Op `earlier` must be over before the op that has this conflict touches `buffer`."""

    earlier: int
    buffer: Buffer
    polls: bool  # the later op ensures that itself, by waiting for the data


def conflicts(
    ops: Sequence[MicroOp], polled: Collection[Buffer], aliases: Mapping[Buffer, Buffer]
) -> list[list[Conflict]]:
    """For each op, the earlier ops that touch the same memory where either of the two writes, latest first.

    A load is known to be over only when its tiles have been used, so its consumer stands in for it.
    """
    consumer = consumers(ops)
    history: dict[Buffer, list[tuple[int, Region]]] = defaultdict(list)
    result = []
    for index, op in enumerate(ops):
        touched = [(region, history[aliases.get(region.buffer, region.buffer)]) for region in regions(op)]
        found = dict.fromkeys(
            Conflict(earlier, region.buffer, polls=not region.writes and region.buffer in polled)
            for region, before in touched
            for earlier, other in before
            if (region.writes or other.writes) and region.overlaps(other)
            if not _on_one_sm(op, ops[earlier], region, other)
        )
        result.append(sorted(found, key=lambda conflict: -conflict.earlier))
        for region, before in touched:
            before.append((consumer.get(index, index), region))
    return result


def _on_one_sm(op: MicroOp, earlier: MicroOp, region: Region, other: Region) -> bool:
    """Whether each element in both regions is touched by just one compute engine, which orders its own accesses."""
    if region.access.exclusive and other.access.exclusive:
        return (op.routine, op.step) == (earlier.routine, earlier.step) and not intersect(
            op.work_items, earlier.work_items
        )
    if op.stage != earlier.stage or region.buffer != other.buffer or op.engine == "load":
        return False
    if other.access not in earlier.effects.accesses:  # it is a load's
        return False
    both = (*op.effects.accesses, *earlier.effects.accesses)
    offsets = tuple(access.offset for access in both if access.buffer == region.buffer)
    if op.task == earlier.task:
        return _are_blocked_by_work_item(offsets) or _are_owned_by_work_item(offsets)
    return not intersect(op.work_items, earlier.work_items) and _are_owned_by_work_item(offsets)


@lru_cache(maxsize=1 << 10)
def _are_owned_by_work_item(offsets: Sequence[Index | None]) -> bool:
    """Whether an element's offset tells which work item touches it, as for some columns of a matrix."""
    known = [offset for offset in offsets if offset is not None]
    items = {var for offset in known for var in offset.free if var.name == WORK_ITEM}
    if len(known) < len(offsets) or len(items) != 1:
        return False
    terms = owning_terms(known, lambda atom: atom.free == items and not buffers(atom))
    return terms is not None and spell_out([atom for atom, _ in terms], *items)


def _are_blocked_by_work_item(offsets: Sequence[Index | None]) -> bool:
    """Whether the offsets of each work item all lie in a block that no other item's reach."""
    strides, bounds = set[int](), list[int]()
    for offset in offsets:
        terms = [term for term in offset.terms if any(var.name == WORK_ITEM for var in term[0].free)] if offset else []
        if offset is None or len(terms) != 1 or not isinstance(terms[0][0], Var):
            return False
        ((work_item, stride),) = terms
        strides.add(stride)
        bounds += (offset - work_item * stride).bounds
    return len(strides) == 1 and max(bounds) - min(bounds) < min(strides)


def hand_overs(schedule: Schedule) -> list[dict[int, Wait | None]]:
    """For each op, the ops that it waits for: through a signal, or (None) by polling their data."""
    raisers = {op.signal: index for index, op in enumerate(schedule.ops)}
    return [
        {conflict.earlier: None for conflict in op_conflicts if conflict.polls}
        | {raisers[wait.signal]: wait for wait in op.waits}
        for op, op_conflicts in zip(schedule.ops, conflicts(schedule.ops, schedule.polled, {}), strict=True)
    ]
