"""Writes the tasks of a matmul stage: its branches with their epilogues and, under split-K, the sum of the splits."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from math import prod

from ....ir.expr.index import Index, axes, flatten
from ....ir.expr.scalar import Buffer, Read, Scalar, folded
from ....ir.expr.tree import Expr, rewrite, substitute
from ....ir.loop import Loop, guards
from ....ir.stages import Branch, MatmulStage
from ....ir.target import Target
from ..maps import tile_map
from ..task import Task
from .select import TILINGS
from .tiling import MatmulTiling

_SUM_ITEM_WORK = 512  # elements of the splits' sum that are worth another SM


def tile_matmul(stage: MatmulStage, awaited: Collection[Buffer], target: Target) -> Iterator[list[Task]]:
    """The branches run side by side. Under split-K, a second list of tasks adds up the splits."""
    tiling = TILINGS[stage.instruction](stage, target)
    by_branch = list(zip(stage.branches, tiling.item_columns, strict=True))
    splits = [_SplitK(tiling, branch, columns) for branch, columns in by_branch if stage.k_splits > 1]
    by_branch = [(split.storing_sums, split.columns) for split in splits] or by_branch
    yield [_task(tiling, *pair, split, awaited) for split in range(stage.k_splits) for pair in by_branch]
    if splits:
        stores = (split.on_total(store) for split in splits for store in split.branch.stores)
        yield [tile_map(store, (), target, _SUM_ITEM_WORK) for store in stores]


@dataclass(frozen=True)
class _SplitK:
    """The sums of each split of a branch, in memory."""

    tiling: MatmulTiling
    branch: Branch
    columns: int

    @property
    def _stride(self) -> int:
        """It includes what the last work items skip, so that the splits' regions provably do not overlap."""
        row_blocks, column_blocks = self.tiling.grid(self.branch, self.columns)
        return (row_blocks * self.tiling.rows - 1) * self.branch.columns + column_blocks * self.columns

    def _buffer(self, sums: Buffer) -> Buffer:
        return Buffer(f"{sums}_splits", sums.dtype, self.tiling.stage.k_splits * self._stride)

    @property
    def storing_sums(self) -> Branch:
        """The branch, with stores of its raw sums in place of its epilogue."""
        shape = self.tiling.stage.x.shape[0], self.branch.columns
        at, start = flatten(axes(shape), shape), self.tiling.step[0] * self._stride
        stores = [Loop(self._buffer(sums), axes(shape), start + at, Read(sums, at)) for sums in self.branch.sums]
        return replace(self.branch, stores=tuple(stores))

    def on_total(self, store: Loop) -> Loop:
        """A store of the epilogue, which reads the total of the splits."""

        def total(sums: Buffer, offset: Index) -> Scalar:
            starts = range(0, self.tiling.stage.k_splits * self._stride, self._stride)
            return folded("add", [Read(self._buffer(sums), offset + start) for start in starts])

        return replace(store, value=_with_sums(store.value, self.branch, total))


def _with_sums(value: Scalar, branch: Branch, found: Callable[[Buffer, Index], Scalar]) -> Scalar:
    def rule(expr: Expr) -> Scalar | None:
        if isinstance(expr, Read) and isinstance(expr.source, Buffer) and expr.source in branch.sums:
            return found(expr.source, expr.offset)
        return None

    return rewrite(value, rule)


def _task(tiling: MatmulTiling, branch: Branch, columns: int, split: int, awaited: Collection[Buffer]) -> Task:
    task = Task.within(tiling.target, prod(tiling.grid(branch, columns)), awaited)
    task.live_items = tiling.live_items(branch, columns)
    locals_, pitch = tiling.multiply(task, branch, columns, split)
    sums = dict(zip(branch.sums, locals_, strict=True))
    (m, n), (row_block, column_block) = axes((tiling.rows, columns)), tiling.block(branch, columns)
    row, column = tiling.row(row_block, m), column_block * columns + n

    def in_work_item(store: Loop) -> Loop:
        point = dict(zip(store.axes, (row, column), strict=True))
        value = _with_sums(
            substitute(store.value, point), branch, lambda name, _: tiling.total(sums[name], m * pitch + n, columns)
        )
        limits = guards((row, tiling.stage.x.shape[0]), (column, branch.columns))
        return Loop(store.target, (m, n), substitute(store.offset, point), value, limits)

    task.run_loops(list(map(in_work_item, branch.stores)), (split + 1) * tiling.chunks - 1)
    return task
