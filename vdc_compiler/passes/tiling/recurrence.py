"""Divides a recurrence among SMs. A work item holds some columns of the state in the arena, and needs no other's."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod

from ...ir.expr.index import Index, Var, unflatten
from ...ir.expr.scalar import Buffer, Read, Reduce, Scalar, buffers
from ...ir.expr.size import Size, planned, varies
from ...ir.expr.tree import Expr, rewrite, substitute
from ...ir.graph import Recurrence
from ...ir.loop import STEP, WORK_ITEM, Loop
from ...ir.target import Target
from .task import Task, in_levels

_TILE_SMEM = 1 / 7  # the most of shared memory that a work item's float32 columns may take
_MIN_COLUMNS = 16  # With fewer, a row of the tile would be too short to use the memory well.
_MAX_WAVES = 8  # With more, separate maps lose less to their hops than the waves do to their latency.


def can_tile(points: Sequence[Var], axis: Var, target: Target) -> bool:
    if len(points) < 2 or varies(axis.extent) or axis.extent == 1:
        return False
    tiled = _tiled_axis(points, axis)
    if varies(tiled.extent) or 4 * planned(axis.extent) > target.smem_bytes * _TILE_SMEM:
        return False
    return prod(_grid(points, axis, target)[0].values()) <= _MAX_WAVES * target.sms


def _tiled_axis(points: Sequence[Var], axis: Var) -> Var:
    return max(reversed([point for point in points if point is not axis]), key=lambda point: point.extent != 1)


def _grid(points: Sequence[Var], axis: Var, target: Target) -> tuple[dict[Var, int], Var]:
    """The work items along each axis, and a work item's columns: the fewest that need no further wave."""
    tiled = _tiled_axis(points, axis)
    grid = {point: planned(point.extent) for point in points if point is not axis}
    length, room = grid[tiled], int(target.smem_bytes * _TILE_SMEM) // (4 * planned(axis.extent))
    divisors = [n for n in range(1, min(length, room) + 1) if length % n == 0]
    enough = (n for n in divisors if n >= _MIN_COLUMNS and prod(grid.values()) // n <= target.sms)
    columns = next(enough, divisors[-1])
    return grid | {tiled: length // columns}, Var(tiled.name, columns)


def tile_recurrence(stage: Recurrence, awaited: Collection[Buffer], target: Target) -> Task:
    points = stage.update.axes
    (grid, columns), tiled = _grid(points, stage.axis, target), _tiled_axis(points, stage.axis)
    task = Task.within(target, prod(grid.values()), awaited)
    if isinstance(rows := points[0].extent, Size):
        task.live_items = rows * (task.work_items // planned(rows))
    point = dict(zip(grid, unflatten(Var(WORK_ITEM, task.work_items) + 0, list(grid.values())), strict=True))
    point[tiled] = point[tiled] * columns.extent + columns
    tile = tuple(columns if axis is tiled else axis for axis in points if axis in (tiled, stage.axis))

    staging = _Staging(task, stage, {axis for axis in tile if axis.extent != 1})
    readouts = [staging.of(loop.at(point, (columns,))) for loop in stage.readouts]
    update, tokens = staging.of(stage.update.at(point, tile)), planned(stage.token.extent)
    if tokens == 1:
        for loops in (*in_levels([*staging.operands, *staging.sums]), readouts, [update]):
            task.run_loops(loops, reads_together=True)
        return task

    for loops in in_levels(staging.operands):  # of all tokens
        task.run_loops(loops, reads_together=True)
    turn = [each for loops in (*in_levels(staging.sums), readouts, [update]) for each in task.prepare(loops)]
    keeping = task.prepare([staging.keeping(update)])
    for token in range(tokens):
        for routine in turn + keeping * (token + 1 < tokens):
            task.run(routine, token)
    return task


def operands(stage: Recurrence) -> Iterator[Expr]:
    """The greatest subexpressions that do not depend on the state."""
    seen = set(left := list(stage.exprs))
    for expr in left:
        if stage.state not in buffers(expr):
            yield expr
        else:
            left += (new := [child for child in expr.children if child not in seen])
            seen.update(new)


class _Staging:
    """Computes into the arena what several points of the tile share: the old state, vectors, and sums."""

    def __init__(self, task: Task, stage: Recurrence, tile: set[Var]) -> None:
        self._task, self._stage, self._tile = task, stage, tile
        self._staged: dict[Scalar, Read] = {}
        self._kept: Read | None = None  # the state in the arena
        self._step = {stage.token: Var(STEP, stage.token.extent) + 0}
        self.operands: list[Loop] = []
        self.sums: list[Loop] = []  # of the state, so each token needs its own

    def keeping(self, update: Loop) -> Loop:
        """Leaves the new state in the arena, for the next token."""
        assert self._kept
        return replace(update, target=self._kept.source, offset=self._kept.offset)

    def of(self, loop: Loop) -> Loop:
        """For the token whose number is the step. A readout's own sum goes straight to memory."""
        return replace(loop, offset=substitute(loop.offset, self._step), value=self._in_step(loop.value))

    def _in_step(self, value: Scalar) -> Scalar:
        if isinstance(value, Reduce):
            return Reduce(value.op, value.var, substitute(rewrite(value.body, self._rule), self._step))
        return substitute(rewrite(value, self._rule), self._step)

    def _rule(self, expr: Scalar) -> Expr | None:
        if isinstance(expr, Index) or not (sources := buffers(expr)):
            return expr
        if expr in self._staged:
            return self._staged[expr]
        has_state = self._stage.state in sources
        if not (isinstance(expr, Reduce) or (isinstance(expr, Read) if has_state else not self._tile <= expr.free)):
            return None
        if has_state and isinstance(expr, Reduce):
            self._staged[expr] = self._task.hoist(self._in_step(expr), (), self.sums)
        else:
            self._staged[expr] = self._task.hoist(expr, (), self.operands)
            if has_state:
                self._kept, self.operands[-1] = self._staged[expr], replace(self.operands[-1], in_background=True)
        return self._staged[expr]
