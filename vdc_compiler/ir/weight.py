"""A matmul's weight: where it is stored, in which format, and perhaps which of several matrices an index chooses."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .expr.index import axes
from .expr.scalar import Buffer
from .expr.size import Extent
from .expr.tree import Expr
from .expr.view import Strided, View
from .formats import WeightFormat


@dataclass(frozen=True)
class WeightIndex:
    """The input's rows fall into equal blocks, and block `b` uses the matrix `matrices[b] * stride` elements on.

    With `members`, a block is the rows that it lists. A block without any has the matrix -1, and is skipped.
    """

    matrices: Buffer  # of int32, known to be in range
    stride: int
    blocks: Extent
    members: View | None = None  # [block, row] of int32; a place that is left over names the input's end
    expected_blocks: int | None = None  # with `members`, how many would have any if the rows chose independently


@dataclass(frozen=True)
class Scales:
    """A quantized value means `stored * factor + offset`."""

    values: tuple[View, ...]  # the factor and perhaps the offset, each `[block of rows, column, group]` of float32
    group: int  # this many neighbours along the depth share them
    outliers: tuple[View, ...] = ()  # places in the depth, and what is added there: `[block of rows, column, outlier]`

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.values[0].shape

    @property
    def views(self) -> tuple[View, ...]:
        return *self.values, *self.outliers

    def mapped(self, change: Callable[[View], View]) -> "Scales":
        return Scales(tuple(map(change, self.values)), self.group, tuple(map(change, self.outliers)))


def is_shared(view: View, run: int) -> bool:
    """Whether it is constant in each run of this length along its last axis."""
    by_run = view.reshape((*view.shape[:-1], view.shape[-1] // run, run))
    return axes(by_run.shape)[-1] not in by_run.element.free


def shared_run(view: View) -> int:
    length = view.shape[-1]
    return next(
        length // runs for runs in range(1, length + 1) if length % runs == 0 and is_shared(view, length // runs)
    )


def by_group(view: View, group: int) -> View:
    return view.along(view.rank - 1, view.shape[-1] // group, lambda number: number * group)


@dataclass(frozen=True)
class Weight:
    storage: Strided  # `[columns, stored elements]`, dense along one of the two, in runs that start on 16 bytes
    format: WeightFormat
    scales: Scales | None = None
    index: WeightIndex | None = None
    table: View | None = None  # of float32: what each stored value stands for, before the scales

    @property
    def columns(self) -> int:
        return self.storage.shape[0]

    @property
    def is_transposed(self) -> bool:
        """Whether it lies as `[in, out]`."""
        return self.storage.strides[1] != 1

    @property
    def streamed(self) -> tuple[Expr, ...]:
        """What must lie in memory, because the load engine reads it or a task's addresses come from it."""
        matrices = [View.whole(self.index.matrices, [self.index.blocks])] if self.index else []
        members = [self.index.members] if self.index and self.index.members else []
        return tuple(view.element for view in (self.storage.view, *matrices, *members))

    @property
    def exprs(self) -> tuple[Expr, ...]:
        views = *(self.scales.views if self.scales else ()), self.table
        return *self.streamed, *(view.element for view in views if view)

    @property
    def kind(self) -> Hashable:
        """Weights of one kind can be tiled alike."""
        return self.format, self.is_transposed, self.index, bool(self.table), self.scales and self.scales.group
