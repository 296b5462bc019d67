"""A task: the routines that one work item of a stage runs, in order, and the arena that they share."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse, groupby
from math import prod

import torch

from ...ir.expr.index import Index, Var, axes, fixed, flatten, padded, round_up
from ...ir.expr.scalar import (
    Apply,
    Buffer,
    Cast,
    Const,
    Local,
    Position,
    Read,
    Reduce,
    Scalar,
    buffers,
    folded,
    reads,
    uncast,
)
from ...ir.expr.size import Size, ample, capacity, is_bounded, varies
from ...ir.expr.tree import E, Expr, rewrite, substitute, walk
from ...ir.expr.view import View
from ...ir.instructions import MAX_OPERANDS
from ...ir.loop import STEP, Guard, Loop, guards, shuffled
from ...ir.routines.base import Routine
from ...ir.routines.loops import Loops
from ...ir.target import COMPUTE_THREADS, COMPUTE_WARPS, CONTROL_BYTES, LINE_BYTES, Target
from .reductions import (
    by_group,
    in_bands,
    is_short,
    loop_vars,
    needs_a_warp,
    one_warps_terms,
    points_of,
    reduces,
    runs_down_columns,
    unrolled,
    warp_reductions,
    with_few_reads_unrolled,
)
from .windows import windows

_WARP_TERMS = 256  # the fewest terms of a reduction that are worth another warp
_PASS_POINTS = 8 * COMPUTE_THREADS  # what the compute engine takes in one pass of the widest vectors
SPARE_SMEM = 1 / 9  # the fraction of shared memory that optional copies may take


@dataclass
class Task:
    """Turns loops over whole expressions into loops that templates can run.

    Reductions are computed first, into the arena. Whatever a later routine needs that does not depend on the `awaited`
    buffers, such as a norm's weight or a residual, is fetched at the task's start, while the hop is still under way.
    """

    work_items: int
    awaited: Collection[Buffer] = ()
    spare_bytes: int = 0  # of the arena, for copies that are needed only for speed
    live_items: Size | None = None  # where rows vary: the work items from this one on have none
    _steps: list[tuple[Routine, int]] = field(default_factory=list)
    _early: list[Loop] = field(default_factory=list)
    _pending: list[Loop] = field(default_factory=list)
    _hoisted: dict[Scalar, Scalar] = field(default_factory=dict)
    _used_bytes: int = 0

    @staticmethod
    def within(target: Target, work_items: int, awaited: Collection[Buffer], spare: float = SPARE_SMEM) -> Task:
        return Task(work_items, awaited, int(target.smem_bytes * spare))

    @property
    def steps(self) -> list[tuple[Routine, int]]:
        """Each routine, with its value of `step`."""
        (first, step), *rest = self._steps
        if not isinstance(first, Loops):
            return [*((loops, step) for loops in _side_by_side(self._early)), *self._steps]
        needs_them = set(first.effects.arena_reads) & {loop.target for loop in self._early}
        levels = [self._early, first.loops] if needs_them else [[*self._early, *first.loops]]
        return [*((loops, step) for level in levels for loops in _side_by_side(level)), *rest]

    @property
    def most_bytes(self) -> int:
        """Of shared memory beside the ring, if it gets no further locals but optional copies."""
        return round_up(CONTROL_BYTES + self._used_bytes + self.spare_bytes, LINE_BYTES)

    def local(self, dtype: torch.dtype, size: int, alignment_bytes: int = 16) -> Local:
        local = Local(round_up(CONTROL_BYTES + self._used_bytes, alignment_bytes) - CONTROL_BYTES, dtype, size)
        self._used_bytes = round_up(local.stop_bytes, 16)
        return local

    def run(self, routine: Routine, step: int = 0) -> None:
        self._steps.append((routine, step))

    def run_loops(self, loops: Sequence[Loop], step: int = 0, reads_together: bool = False) -> None:
        for routine in self.prepare(loops, reads_together):
            self.run(routine, step)

    def run_loops_if(self, condition: Local, loops: Sequence[Loop]) -> None:
        """For a rare case, which must cost nothing otherwise. So no part of it moves to the task's start."""
        awaited, self.awaited, hoisted = self.awaited, (), dict(self._hoisted)
        for routine in self.prepare(loops):
            self.run(replace(routine, condition=condition))
        self.awaited, self._hoisted = awaited, hoisted

    def staged(self, value: View, pitch: int = 0, limits: Sequence[Guard] = ()) -> tuple[Local, Loop]:
        """A new local, and the loop that fills it with a view. Its rows are `pitch` elements apart, or else dense."""
        points, shape = axes(value.shape), padded((*value.shape[:-1], pitch or value.shape[-1]))
        local = self.local(value.dtype, prod(shape))
        return local, Loop(local, points, flatten(points, shape), value.element, tuple(limits)).with_constant_axes()

    def prepare(self, loops: Sequence[Loop], reads_together: bool = False) -> list[Loops]:
        """The routines that compute these loops, apart from what has moved to the task's start.

        With `reads_together`, a loop that only fetches goes beside the first that reductions need, and saves a trip.
        """
        loops = [replace(part, value=with_few_reads_unrolled(part.value)) for loop in loops for part in _parts(loop)]
        is_first = not self._steps and not any(warp_reductions(loop.value) or self._shuffled(loop) for loop in loops)
        finals = []
        for loop in loops:
            if is_first:
                finals.append(self._without_reductions(loop))
            elif isinstance(loop.target, Local) and self._is_early(loop.value):
                self._early.append(loop)
            else:
                value = self._fetch_early(replace(loop, value=self._fetch_once(loop)))
                finals.append(self._without_reductions(replace(loop, value=value)))
        if reads_together and self._pending:
            self._pending += filter(_only_fetches, finals)
            finals = list(filterfalse(_only_fetches, finals))
        levels, self._pending = in_levels(self._pending), []
        return [routine for level in (*levels, finals) for routine in _side_by_side(level)]

    def hoist(self, value: Scalar, limits: Sequence[Guard], into: list[Loop], *inner: Var) -> Read:
        """Computes a value into the arena, once for each point of the loop variables that it depends on."""
        points = (*loop_vars(value.free - set(inner)), *inner)
        if isinstance(value, Read) and set(points) <= (strides := dict(value.offset.terms)).keys():  # in memory order
            points = tuple(sorted(points, key=lambda var: -strides[var]))
        shape = padded([var.extent for var in points])
        local, offset = self.local(value.dtype, prod(shape)), flatten(points, shape)
        kept = tuple(guard for guard in limits if set(loop_vars(guard.index.free)) <= set(points))
        into.append(Loop(local, points, offset, value, kept))
        return Read(local, offset)

    def _is_early(self, value: Scalar) -> bool:
        for expr in walk(value):
            if isinstance(expr, Read) and (isinstance(expr.source, Local) or expr.source in self.awaited):
                return False
            if isinstance(expr, Reduce) or (isinstance(expr, Var) and expr.name == STEP):
                return False
        return bool(self.awaited and buffers(value))

    def _fetch_early(self, loop: Loop) -> Scalar:
        """Moves reads to the task's start, except those of the target: its store would then wait for all SMs."""

        def rule(expr: Scalar) -> Scalar | None:
            if isinstance(expr, Index):
                return expr
            if isinstance(expr, Reduce):
                return self._fetch_factors(expr, loop.guards)
            if self.work_items > 1 and loop.target in buffers(expr):
                return expr if isinstance(expr, Read) else None
            widens = isinstance(expr, Cast) and expr.dtype.itemsize > expr.value.dtype.itemsize
            if expr not in self._hoisted and not widens and self._is_early(expr) and self._reserve(expr):
                self._hoisted[expr] = self.hoist(expr, loop.guards, self._early)
            return self._hoisted.get(expr, expr if isinstance(expr, Read) else None)

        return rewrite(loop.value, rule)

    def _fetch_factors(self, reduce: Reduce, limits: Sequence[Guard]) -> Reduce:
        """For a small matmul: fetches the weight early if warps sum it, and the input just once if threads do."""
        body, by_warps = reduce.body, needs_a_warp(reduce)
        if not (isinstance(body, Apply) and body.op == "mul" and len(set(body.args)) > 1):
            return reduce

        def fetched(factor: Scalar) -> Scalar:
            value = uncast(factor)
            if by_warps:
                pays = isinstance(value, Read) and self._is_early(value)
            else:
                pays = points_of(value) < points_of(body) and bool(buffers(value)) and not reduces(value)
            if value not in self._hoisted and pays and self._reserve(value):
                self._hoisted[value] = self.hoist(value, limits, self._early if by_warps else self._pending)
            return self._hoisted.get(value, value).to(factor.dtype)

        return Reduce(reduce.op, reduce.var, fetched(body.args[0]) * fetched(body.args[1]))

    def _fetch_once(self, loop: Loop) -> Scalar:
        """Copies into the arena what is shuffled, reduced from an awaited buffer, or read again by a norm."""
        value, copies = loop.value, dict[Expr, Read]()
        sources = dict.fromkeys([*buffers(*warp_reductions(value)), *(gathered := self._shuffled(loop))])
        for source in sorted(sources, key=lambda source: source not in self.awaited):
            all_offsets = [read.offset for read in reads(value) if read.source == source]
            is_reread = len(all_offsets) > 1 or source in gathered
            is_early = bool(self.awaited) and source not in (*self.awaited, loop.target) and is_reread
            if not (is_early or source in self.awaited) or not is_bounded(source.size):
                continue
            for start, size, offsets in windows(all_offsets):
                element = Read(source, start + Var("element", size))
                if (self._is_early(element) or not is_early) and self._reserve(element):
                    # A window may start at an index from data, which only a live row has.
                    limits = (*(loop.guards if buffers(start) else ()), *guards((element.offset, source.size)))
                    copy = self.hoist(element, limits, self._early if is_early else self._pending)
                    copies |= {Read(source, offset): Read(copy.source, offset - start) for offset in offsets}
        return rewrite(value, copies.get)

    def _shuffled(self, loop: Loop) -> list[Buffer]:
        """The buffers of which a fill of the arena, after a hop, gathers most elements one at a time."""
        sources = shuffled(loop) if self.awaited and isinstance(loop.target, Local) else ()
        return [x for x in sources if is_bounded(x.size) and capacity(x.size) <= 2 * capacity(loop.points)]

    def _without_reductions(self, loop: Loop) -> Loop:
        """Hoists a loop's reductions. One that is the whole loop stays, if it has a result for every warp."""

        def rule(expr: Expr) -> Scalar | None:
            if not isinstance(expr, Reduce):
                return None
            if expr not in self._hoisted:
                reduce, groups = by_group(expr, loop.guards)
                result = self._reduce(Reduce(reduce.op, reduce.var, hoisted(reduce.body)), loop.guards)
                self._hoisted[expr] = substitute(result, groups)
            return self._hoisted[expr]

        def hoisted(expr: E) -> E:
            return rewrite(expr, rule)

        value = loop.value
        if isinstance(value, Reduce) and needs_a_warp(value) and capacity(loop.points) >= COMPUTE_WARPS:
            whole = self._banded(Reduce(value.op, value.var, hoisted(value.body)), loop.guards)
            return replace(loop, offset=hoisted(loop.offset), value=whole)
        return replace(loop, offset=hoisted(loop.offset), value=hoisted(value))

    def _reduce(self, reduce: Reduce, limits: Sequence[Guard]) -> Scalar:
        """Templates reduce within one warp. A few long rows are divided among warps, and readers add up the pieces."""
        if not needs_a_warp(reduce):
            return unrolled(reduce)
        if not isinstance(banded := self._banded(reduce, limits), Reduce):
            return self.hoist(banded, limits, self._pending)
        reduce = banded
        extent, rows = reduce.var.extent, points_of(reduce)
        fitting = (n for n in range(1, COMPUTE_WARPS // rows + 1) if varies(extent) or extent % (8 * n) == 0)
        warps = max((n for n in fitting if ample(extent) // n >= _WARP_TERMS), default=1)
        warp = Var("way", warps)
        read = self.hoist(one_warps_terms(reduce, warp), limits, self._pending, warp)
        return folded(reduce.op, [substitute(read, {warp: fixed(n)}) for n in range(warps)])

    def _banded(self, reduce: Reduce, limits: Sequence[Guard]) -> Scalar:
        """Down a column, a warp's reads would be scattered. So a map first folds a few whole rows at a time."""
        if not runs_down_columns(reduce):
            return reduce
        band, value = in_bands(reduce)
        if not self._reserve(value):
            return reduce
        bands = Reduce(reduce.op, band, self.hoist(value, limits, self._pending))
        return unrolled(bands) if is_short(bands) else bands

    def _reserve(self, value: Scalar) -> bool:
        """Takes room for an optional copy of a value, if there is enough left."""
        size_bytes = points_of(value) * value.dtype.itemsize
        fits = size_bytes <= self.spare_bytes
        self.spare_bytes -= fits * size_bytes
        return fits


def in_levels(loops: Sequence[Loop]) -> list[list[Loop]]:
    """The loops of a level read only what those of earlier levels write."""
    depths: dict[object, int] = {}
    for loop in loops:
        depths[loop.target] = 1 + max((depths.get(read.source, 0) for read in reads(*loop.exprs)), default=0)
    by_depth = sorted(loops, key=lambda loop: depths[loop.target])
    return [list(level) for _, level in groupby(by_depth, lambda loop: depths[loop.target])]


def _parts(loop: Loop) -> list[Loop]:
    """A loop for each side of a long concatenation into the arena. One loop would compute both sides at every point."""
    match loop.value:
        case Apply("where", (Apply("lt", (Position(Var() as axis), Const(int(seam)))), before, after)):
            is_long = capacity(loop.points) > _PASS_POINTS and isinstance(loop.target, Local)
            if is_long and axis in loop.axes and not varies(axis.extent) and 0 < seam < axis.extent:
                sides = (before, Var(axis.name, seam), 0), (after, Var(axis.name, axis.extent - seam), seam)
                return [
                    replace(loop, value=side).at({axis: var + start}, tuple(var if x is axis else x for x in loop.axes))
                    for side, var, start in sides
                ]
    return [loop]


def _only_fetches(loop: Loop) -> bool:
    return isinstance(loop.target, Local) and all(isinstance(read.source, Buffer) for read in reads(*loop.exprs))


def _side_by_side(loops: Sequence[Loop]) -> Iterator[Loops]:
    """As few routines as the operands of an instruction allow."""
    batch: list[Loop] = []
    for loop in loops:
        if batch and len(Loops((*batch, loop)).operands) > MAX_OPERANDS:
            yield Loops(tuple(batch))
            batch = []
        batch.append(loop)
    if batch:
        yield Loops(tuple(batch))
