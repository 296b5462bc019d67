"""A matmul's weight: where it is stored, in which format, and perhaps which of several matrices an index chooses."""

from collections.abc import Hashable
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Scales:
    """A quantized value means `(stored - zero) * factor`, computed in float32 and rounded to the input's type."""

    values: tuple[View, ...]  # the factor and perhaps the zero, each `[block of rows, column, depth]`
    group: int  # this many neighbours along the depth share them


@dataclass(frozen=True)
class Weight:
    storage: Strided  # `[columns, stored elements]`, dense along one of the two, in runs that start on 16 bytes
    format: WeightFormat
    scales: Scales | None = None
    index: WeightIndex | None = None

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
        return *self.streamed, *(view.element for view in (self.scales.values if self.scales else ()))

    @property
    def kind(self) -> Hashable:
        """Weights of one kind can be tiled alike."""
        return self.format, self.is_transposed, self.index, self.scales and (len(self.scales.values), self.scales.group)
