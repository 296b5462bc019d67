"""A loop nest around one assignment: the form that maps, reductions, gathers and scatters take after fusion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .expr.index import Checked, Index, Var, axes, flatten, volume
from .expr.scalar import Buffer, Local, Reduce, Scalar, reads
from .expr.size import Extent, capacity, is_bounded, typical, varies
from .expr.tree import Expr, substitute, walk
from .expr.view import View

WORK_ITEM = "work_item"
"""The variable that holds an SM's work item. A micro-op runs one routine on a range of SMs, one item on each."""
STEP = "step"
"""The variable that says which chunk of a long axis a micro-op is for, where several share one routine."""

_LONG_TERMS = 1 << 15


@dataclass(frozen=True)
class Guard:
    """Skips the points where `index >= limit`, such as those past the end of a last, shorter work item."""

    index: Index
    limit: Extent


def guards(*limits: tuple[Index, Extent]) -> tuple[Guard, ...]:
    """A guard for each index that can reach its limit."""
    return tuple(Guard(index, limit) for index, limit in limits if (index - limit).bounds[1] >= 0)


def is_long(terms: Extent) -> bool:
    """Whether a loop takes one SM so many trips to memory that only its throughput counts, as in widening a weight."""
    return not varies(terms) and terms >= _LONG_TERMS


def has_common_terms(reduce: Reduce) -> bool:
    """Whether many of its results read the same terms from the arena, as the ranks of a sort do."""
    terms = [read for read in reads(reduce) if reduce.var in read.offset.free]
    results = {var for var in reduce.free if var.name not in (WORK_ITEM, STEP)}
    in_arena = bool(terms) and all(isinstance(read.source, Local) for read in terms)
    return in_arena and bool(results.difference(*(read.offset.free for read in terms)))


@dataclass(frozen=True)
class Loop:
    """`target[offset] = value` at every point of `axes`. In a routine, only the top of `value` may be a `Reduce`."""

    target: Buffer | Local
    axes: tuple[Var, ...]
    offset: Index
    value: Scalar
    guards: tuple[Guard, ...] = ()
    in_background: bool = False  # If it only copies whole vectors into the arena, it takes no warps from other loops.

    @staticmethod
    def storing(target: Buffer | Local, value: View, offset: Index | None = None) -> "Loop":
        """Stores each element of a view at `offset`, or else in row-major order."""
        points = axes(value.shape)
        return Loop(target, points, offset or flatten(points, value.shape), value.element)

    def at(self, point: Mapping[Var, Index], axes: tuple[Var, ...], *limits: tuple[Index, Extent]) -> "Loop":
        """The loop over other `axes`, of which `point` makes its own, and within further limits."""
        kept = ((substitute(guard.index, point), guard.limit) for guard in self.guards)
        offset, value = substitute(self.offset, point), substitute(self.value, point)
        return Loop(self.target, axes, offset, value, guards(*kept, *limits))

    def with_constant_axes(self) -> "Loop":
        """A bounded axis runs to its greatest length, behind a guard. Constant counts unroll and vectorise."""
        bounded = (axis for axis in self.axes if varies(axis.extent) and is_bounded(axis.extent))
        point = {axis: Var(axis.name, capacity(axis.extent)) for axis in bounded}
        limits = ((longest, axis.extent) for axis, longest in point.items())
        return self.at(point, tuple(point.get(axis, axis) for axis in self.axes), *limits) if point else self

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.offset, self.value, *(guard.index for guard in self.guards)

    @property
    def points(self) -> Any:
        return volume(axis.extent for axis in self.axes)

    @property
    def terms(self) -> Any:
        return self.points * (self.value.var.extent if isinstance(self.value, Reduce) else 1)

    @property
    def work(self) -> int:
        return typical(self.terms)


def gathers_along(expr: Expr, axis: Var) -> bool:
    """Whether neighbouring points of the axis read unrelated elements, as an index from data names them."""
    return any(isinstance(part, Checked) and axis in part.free for part in walk(expr))


def shuffled(loop: Loop) -> list[Buffer]:
    """The buffers that a loop gathers from along its innermost axis."""
    found = (read.source for read in reads(loop.value) if loop.axes and gathers_along(read.offset, loop.axes[-1]))
    return [source for source in dict.fromkeys(found) if isinstance(source, Buffer)]
