"""The routines that one part of a stage runs, in order, and the arena that they share."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod

import torch

from ..ir.expr import E, Expr, rewrite, substitute, walk
from ..ir.index import Index, Var, fixed, flatten, round_up
from ..ir.program import MAX_OPERANDS
from ..ir.routines import PART, STEP, Guard, Loop, Loops, Routine, operands_of
from ..ir.scalar import Buffer, Cast, Local, Read, Reduce, Scalar, buffers, folded, reads
from ..ir.target import COMPUTE_WARPS

_WARP_REDUCTION = 256  # the fewest elements that are worth a warp of their own


@dataclass
class Script:
    """Turns loops over whole expressions into loops that templates can run.

    Reductions are computed first, into the arena. And whatever does not depend on the `awaited` buffers (a norm's
    weight, a residual) is fetched before the wait for them, so that its latency is not added to the hop's.
    """

    parts: int
    awaited: Collection[Buffer] = ()
    spare_bytes: int = 0  # of the arena, for copies that only save time
    _steps: list[tuple[Routine, int]] = field(default_factory=list)
    _early: list[Loop] = field(default_factory=list)
    _pending: list[Loop] = field(default_factory=list)
    _hoisted: dict[Scalar, Scalar] = field(default_factory=dict)
    _copies: dict[Buffer | Local, Buffer | Local] = field(default_factory=dict)
    _used_bytes: int = 0

    @property
    def steps(self) -> list[tuple[Routine, int]]:
        """Each routine, with its value of `step`."""
        return [*((loops, 0) for loops in _side_by_side(self._early)), *self._steps]

    def local(self, dtype: torch.dtype, size: int) -> Local:
        local = Local(self._used_bytes, dtype, size)
        self._used_bytes = round_up(local.stop_bytes, 16)
        return local

    def run(self, routine: Routine, step: int = 0) -> None:
        self._steps.append((routine, step))

    def run_loops(self, loops: Sequence[Loop]) -> None:
        for routine in self.prepare(loops):
            self.run(routine)

    def prepare(self, loops: Sequence[Loop]) -> list[Loops]:
        """The routines that compute these loops, less what has moved to the script's start."""
        finals = []
        for loop in loops:
            if isinstance(loop.target, Local) and self._is_early(loop.value):
                self._early.append(loop)
            else:
                finals.append(
                    self._without_reductions(
                        replace(loop, value=self._fetch_once(self._fetch_early(loop.value, loop.guards)))
                    )
                )
        depths: dict[object, int] = {}
        for loop in self._pending:
            depths[loop.target] = 1 + max((depths.get(read.source, 0) for read in reads(*loop.exprs)), default=0)
        pending, self._pending = sorted(self._pending, key=lambda loop: depths[loop.target]), []
        levels = [list(level) for _, level in groupby(pending, lambda loop: depths[loop.target])]
        return [routine for level in (*levels, finals) for routine in _side_by_side(level)]

    def _hoist(self, value: Scalar, guards: Sequence[Guard], into: list[Loop], *inner: Var) -> Read:
        """Compute a value once for each point of the loop variables that it depends on."""
        points = (*_loop_vars(value.free - set(inner)), *inner)
        shape = [var.extent for var in points]
        local, offset = self.local(value.dtype, prod(shape)), flatten(points, shape)
        own_guards = tuple(guard for guard in guards if set(_loop_vars(guard.index.free)) <= set(points))
        into.append(Loop(local, points, offset, value, own_guards))
        return Read(local, offset)

    def _is_early(self, value: Scalar) -> bool:
        for expr in walk(value):
            if isinstance(expr, Read) and (isinstance(expr.source, Local) or expr.source in self.awaited):
                return False
            if isinstance(expr, Reduce) or (isinstance(expr, Var) and expr.name == STEP):
                return False
        return bool(self.awaited and buffers(value))

    def _fetch_early(self, value: Scalar, guards: Sequence[Guard]) -> Scalar:
        def rule(expr: Scalar) -> Scalar | None:
            widens = isinstance(expr, Cast) and expr.dtype.itemsize > expr.value.dtype.itemsize
            if expr not in self._hoisted and not widens and self._is_early(expr):
                size_bytes = prod(var.extent for var in _loop_vars(expr.free)) * expr.dtype.itemsize
                if size_bytes <= self.spare_bytes:
                    self.spare_bytes -= size_bytes
                    self._hoisted[expr] = self._hoist(expr, guards, self._early)
            return self._hoisted.get(expr, expr if isinstance(expr, Read | Reduce | Index) else None)

        return rewrite(value, rule)

    def _fetch_once(self, value: Scalar) -> Scalar:
        """Copy a small awaited buffer into the arena if a reduction reads it: the result's user reads it again."""
        for source in buffers(*(expr for expr in walk(value) if isinstance(expr, Reduce))):
            if source in self.awaited and source not in self._copies and source.size_bytes <= self.spare_bytes:
                self.spare_bytes -= source.size_bytes
                self._copies[source] = self._hoist(
                    Read(source, Var("element", source.size) + 0), (), self._pending
                ).source

        def rule(expr: Expr) -> Read | None:
            return (
                Read(self._copies[expr.source], expr.offset)
                if isinstance(expr, Read) and expr.source in self._copies
                else None
            )

        return rewrite(value, rule)

    def _without_reductions(self, loop: Loop) -> Loop:
        """A loop that is one reduction stays as it is, if it has a point for every warp."""

        def rule(expr: Expr) -> Scalar | None:
            if not isinstance(expr, Reduce):
                return None
            if expr not in self._hoisted:
                self._hoisted[expr] = self._reduce(Reduce(expr.op, expr.var, hoisted(expr.body)), loop.guards)
            return self._hoisted[expr]

        def hoisted(expr: E) -> E:
            return rewrite(expr, rule)

        value = loop.value
        if isinstance(value, Reduce) and loop.points >= COMPUTE_WARPS:
            return replace(loop, offset=hoisted(loop.offset), value=Reduce(value.op, value.var, hoisted(value.body)))
        return replace(loop, offset=hoisted(loop.offset), value=hoisted(value))

    def _reduce(self, reduce: Reduce, guards: Sequence[Guard]) -> Scalar:
        """Templates reduce within a warp. Few long rows are shared among warps, and their readers finish the job."""
        extent, rows = reduce.var.extent, prod(var.extent for var in _loop_vars(reduce.free))
        fitting = (n for n in range(1, COMPUTE_WARPS // rows + 1) if extent % (8 * n) == 0)
        ways = max((n for n in fitting if extent // n >= _WARP_REDUCTION), default=1)
        way, var = Var("way", ways), Var(reduce.var.name, extent // ways)
        share = Reduce(reduce.op, var, substitute(reduce.body, {reduce.var: way * var.extent + var}))
        read = self._hoist(share, guards, self._pending, way)
        shares = [substitute(read, {way: fixed(n)}) for n in range(ways)]
        return folded(reduce.op, shares)


def _loop_vars(variables: Collection[Var]) -> list[Var]:
    return sorted((var for var in variables if var.name not in (PART, STEP)), key=lambda var: var.name)


def _side_by_side(loops: Sequence[Loop]) -> Iterator[Loops]:
    """As few routines as the operands of an instruction allow."""
    batch: list[Loop] = []
    for loop in loops:
        if batch and len(operands_of(Loops((*batch, loop)))) > MAX_OPERANDS:
            yield Loops(tuple(batch))
            batch = []
        batch.append(loop)
    if batch:
        yield Loops(tuple(batch))
