"""What each micro-op reads and writes. Dependencies come from here, never from where an op happens to be placed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .expr import substitute
from .index import Index, Var, fixed
from .routines import PART, STEP, Attend, LoadKeys, LoadWeights, Loops, Multiply, Routine, tiling
from .scalar import Buffer, Local, reads
from .schedule import MicroOp


@dataclass(frozen=True)
class Region:
    """The elements of `hull` whose offset modulo `pitch` lies in `columns`. An indirect index spans its whole axis."""

    buffer: Buffer
    hull: range
    pitch: int = 1
    columns: range = range(1)

    def overlaps(self, other: Region) -> bool:
        same_columns = self.pitch != other.pitch or intersect(self.columns, other.columns)
        return self.buffer == other.buffer and intersect(self.hull, other.hull) and same_columns


@dataclass(frozen=True)
class Access:
    region: Region
    writes: bool


def intersect(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def accesses(op: MicroOp) -> Iterator[Access]:
    """The global memory that all of an op's SMs touch together."""
    match op.routine:
        case Loops(loops):
            for loop in loops:
                for read in reads(*loop.exprs):
                    if isinstance(read.source, Buffer):
                        yield Access(_region(read.source, read.offset, op), writes=False)
                if isinstance(loop.target, Buffer):
                    yield Access(_region(loop.target, loop.offset, op), writes=True)
        case LoadWeights(weight=weight):
            yield _whole(weight.buffer)
        case LoadKeys(key=key, value=value, span=span):
            yield from map(_whole, (key.buffer, value.buffer, span))
        case Attend() as attend:
            yield Access(Region(attend.result, _attended(attend, op.parts)), writes=True)
            if attend.mask:
                yield _whole(attend.mask.buffer)


def _whole(buffer: Buffer) -> Access:
    return Access(Region(buffer, range(buffer.size)), writes=False)


def _region(buffer: Buffer, offset: Index, op: MicroOp) -> Region:
    own = {PART: Var(PART, len(op.parts)) + op.parts.start, STEP: fixed(op.step)}
    offset = substitute(offset, {var: own[var.name] for var in offset.free if var.name in own})
    pitch = max((abs(factor) for _, factor in offset.terms), default=1)
    (low, high), (left, right) = offset.bounds, (offset % pitch).bounds
    return Region(buffer, range(low, min(high + 1, buffer.size)), pitch, range(left, right + 1))


def _attended(attend: Attend, parts: range) -> range:
    blocks, head_rows = attend.blocks, attend.group * attend.tokens

    def start(unit: int) -> int:
        head, row_block = divmod(unit, blocks.row_blocks)
        return (head * head_rows + row_block * attend.rows) * blocks.row_bytes // attend.result.dtype.itemsize

    return range(start(parts[0] // blocks.splits), start(parts[-1] // blocks.splits + 1))


def arena_use(routine: Routine) -> tuple[set[Local], set[Local]]:
    """The locals that a routine reads, and those that it writes."""
    match routine:
        case Loops(loops):
            sources = {read.source for loop in loops for read in reads(*loop.exprs)}
            targets = {loop.target for loop in loops}
            return {s for s in sources if isinstance(s, Local)}, {t for t in targets if isinstance(t, Local)}
        case Multiply(x=x, sums=sums, partials=partials, accumulate=accumulate):
            return {x, sums} if accumulate else {x}, {sums, partials}
        case Attend(query=query, span=span, fresh=fresh, work=work):
            return {query, span, *(fresh or ())}, {work}
    return set(), set()


def consumers(ops: Sequence[MicroOp]) -> dict[int, int]:
    """For each load, the op that pops its tiles: the ring is granted in the order of consumption."""
    tiled = [index for index, op in enumerate(ops) if tiling(op.routine)]
    loads = [index for index in tiled if ops[index].engine == "load"]
    return dict(zip(loads, [index for index in tiled if ops[index].engine == "compute"], strict=False))


@dataclass(frozen=True)
class Conflict:
    """Op `earlier` must be over before the op that has this conflict touches `buffer`."""

    earlier: int
    buffer: Buffer


def conflicts(ops: Sequence[MicroOp]) -> list[list[Conflict]]:
    """For each op, the earlier ops that touch the same memory where either writes, latest first.

    A load is known to be over only when its tiles are used, so its consumer stands in for it.
    """
    consumer = consumers(ops)
    history: dict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
    result = []
    for index, op in enumerate(ops):
        own = list(dict.fromkeys(accesses(op)))
        found = dict.fromkeys(
            Conflict(earlier, access.region.buffer)
            for access in own
            for earlier, other in history[access.region.buffer]
            if (access.writes or other.writes) and access.region.overlaps(other.region)
        )
        result.append(sorted(found, key=lambda conflict: -conflict.earlier))
        for access in own:
            history[access.region.buffer].append((consumer.get(index, index), access))
    return result
