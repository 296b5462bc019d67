"""What the tilings of a matmul stage have in common, whichever instruction they use."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import gcd
from typing import ClassVar

import torch

from ....ir.expr.index import Checked, Index, Var, ceil_div, fixed, round_up, unflatten
from ....ir.expr.scalar import Local, Read, Scalar, within
from ....ir.expr.size import Size, bounds, planned, varies
from ....ir.expr.view import Strided, View
from ....ir.formats import WeightFormat
from ....ir.loop import STEP, WORK_ITEM, Loop
from ....ir.routines.dequantizer import Dequantizer
from ....ir.stages import Branch, MatmulStage
from ....ir.target import LINE_BYTES, PIECES, Target
from ....ir.tiles import WeightTiling
from ....ir.weight import Weight, WeightIndex
from ..task import Task
from .scales import ChunkScales


@dataclass(frozen=True)
class MatmulTiling(ABC):
    """A work item takes a block of rows, some of a branch's columns, and one K split, in one or more chunks."""

    stage: MatmulStage
    target: Target

    streams_input: ClassVar[bool] = False
    """Whether the routine reads the input from memory. If not, the task computes it into the arena."""

    takes_transposed: ClassVar[bool] = False
    """Whether it is for weights that lie as `[in, out]`, or for the others."""

    @abstractmethod
    def is_possible(self) -> bool:
        """Whether the instruction and the target can do this stage, with its number of splits."""

    @property
    @abstractmethod
    def rows(self) -> int:
        """Of one work item."""

    @property
    def chunk(self) -> int:
        """How much of a K split's depth is multiplied at once."""
        return self.depth

    @property
    def chunks(self) -> int:
        return ceil_div(self.depth, self.chunk)

    @property
    @abstractmethod
    def max_columns(self) -> int:
        """Of one work item, summed over a branch's weights."""

    @property
    @abstractmethod
    def memory_share(self) -> float:
        """The fraction of the bandwidth, of the memory and of L2, that its pattern of copies reaches."""

    @abstractmethod
    def input_bytes(self, branch: Branch) -> int:
        """What a work item reads of the input, through L2."""

    @abstractmethod
    def compute_us(self, branch: Branch, columns: int) -> float:
        """A work item's time after its input is ready, if it never had to wait for a tile."""

    @abstractmethod
    def multiply(self, task: Task, branch: Branch, columns: int, split: int) -> tuple[Sequence[Local], int]:
        """Adds the loads and the routines to a task. Gives each weight's sums, and the pitch of their rows."""

    def total(self, sums: Local, at: Index, columns: int) -> Scalar:
        """One element of the result, from what `multiply` has left."""
        return Read(sums, at)

    def columns_of(self, branch: Branch, weight_rows: int) -> int:
        """A work item's columns, if it may stream that many rows of the branch's weights in all."""
        return PIECES * max(weight_rows // PIECES // len(branch.weights), 1)

    @property
    def format(self) -> WeightFormat:
        return self.stage.weights[0].format

    @property
    def index(self) -> WeightIndex | None:
        return self.stage.weights[0].index

    @property
    def all_rows(self) -> int:
        """At most. Grouped rows count with the places that are left over."""
        return self.members.size if self.members else planned(self.stage.x.shape[0])

    @property
    def members(self) -> View | None:
        return self.index.members if self.index else None

    @property
    def load_index(self) -> WeightIndex | None:
        """The load engine needs no rows."""
        return self.index and replace(self.index, members=None)

    def row(self, block: Index, in_block: Var) -> Index:
        """A row of the input and the result. It may be past their end."""
        if not self.members:
            return block * self.rows + in_block
        return Checked(self.members.at(block, in_block + 0).to(torch.int64), planned(self.stage.x.shape[0]) + 1)

    @property
    def depth(self) -> int:
        """Of one K split."""
        return self.stage.x.shape[1] // self.stage.k_splits

    @property
    def step(self) -> tuple[Index, ...]:
        """The K split and its chunk. They are one variable, so that all splits share their code."""
        shape = self.stage.k_splits, self.chunks
        return unflatten(Var(STEP, shape[0] * shape[1]) + 0, shape)

    def stored(self, weight: Weight, start: int, depth: int) -> Strided:
        """The storage of some of a weight's depth."""
        storage, itemsize = weight.storage, weight.storage.buffer.dtype.itemsize
        first, length = (self.format.bytes_of(values) // itemsize for values in (start, depth))
        return Strided(storage.buffer, (weight.columns, length), storage.strides, storage.offset + first)

    @property
    def has_tensor_maps(self) -> bool:
        """A map is made once, and holds the stride of a weight's rows."""
        strides = (stride for weight in self.stage.weights for stride in weight.storage.strides)
        return self.target.has_tensor_maps and not any(map(varies, strides))

    def swizzles(self, *lengths_bytes: int) -> bool:
        """Whether tensor maps can copy such lengths of the weights' rows as whole lines."""
        return self.has_tensor_maps and not any(n % LINE_BYTES for n in lengths_bytes)

    def tiles(self, branch: Branch, columns: int, depth: int, piece: int, tile_columns: int = PIECES) -> WeightTiling:
        lengths = self.format.bytes_of(depth), self.format.bytes_of(piece)
        return WeightTiling(branch.columns, columns, *lengths, tile_columns, self.swizzles(*lengths))

    def grid(self, branch: Branch, columns: int) -> tuple[int, int]:
        return ceil_div(self.all_rows, self.rows), ceil_div(branch.columns, columns)

    def live_items(self, branch: Branch, columns: int) -> Size | None:
        """How many work items have rows in a launch, if that varies."""
        row_blocks = ceil_div(self.stage.x.shape[0], self.rows)
        varying = len(set(bounds(row_blocks))) > 1 and not self.members
        return row_blocks * ceil_div(branch.columns, columns) if varying else None

    def block(self, branch: Branch, columns: int) -> tuple[Index, ...]:
        """A work item's place in the grid."""
        grid = self.grid(branch, columns)
        return unflatten(Var(WORK_ITEM, grid[0] * grid[1]) + 0, grid)

    def work_items(self, columns: Sequence[int]) -> int:
        return self.stage.k_splits * sum(down * across for down, across in map(self.grid, self.stage.branches, columns))

    @cached_property
    def item_columns(self) -> list[int]:
        """For each branch. Every work item streams equally many weight rows: the fewest that need no further wave."""

        def columns(weight_rows: int) -> list[int]:
            return [self.columns_of(branch, weight_rows) for branch in self.stage.branches]

        choices = range(PIECES, self.max_columns + 1, PIECES)
        room = round_up(self.work_items(columns(choices[-1])), self.target.sms)
        return columns(choices[bisect_left(choices, True, key=lambda rows: self.work_items(columns(rows)) <= room)])

    def chunk_scales(self, weight: Weight) -> ChunkScales | None:
        alignment = gcd(self.chunk, self.depth) if self.chunk < self.stage.x.shape[1] else 0
        return ChunkScales(weight.scales, self.chunk, alignment) if weight.scales else None

    def group_of(self, weight: Weight) -> int:
        """How many values along a chunk share their scales."""
        return scales.group if (scales := self.chunk_scales(weight)) else self.chunk

    @property
    def scales_column_bytes(self) -> int:
        """What a column's scales and outliers take of the arena, at most."""
        beside = ((self.chunk_scales(weight), ChunkScales.of_outliers(weight)) for weight in self.stage.weights)
        return max(sum(part.column_bytes for part in parts if part) for parts in beside)

    def staged_dequantizer(
        self, task: Task, branch: Branch, weight: Weight, columns: int, fills: list[Loop]
    ) -> Dequantizer:
        """Adds to `fills` the loops that bring a weight's table and a chunk's scales into the arena."""
        table = None
        if weight.table:
            local, fill = task.staged(weight.table)
            table = View.of(weight.table.shape, partial(Read, local))
            fills.append(fill)
        scales, start = self.chunk_scales(weight), self.step[0] * self.depth + self.step[1] * self.chunk
        views = self.staged_scales(task, scales, branch, columns, start, fills) if scales else ()
        return Dequantizer(self.format, self.group_of(weight), views, table)

    def staged_scales(
        self, task: Task, scales: ChunkScales, branch: Branch, columns: int, start: Index, fills: list[Loop]
    ) -> tuple[View, ...]:
        row_block, column_block = self.block(branch, columns)
        block = within(row_block, self.index.blocks) if self.index else fixed(0)
        views, loops = scales.staged(task, block, column_block * columns, columns, start)
        fills += loops
        return views
