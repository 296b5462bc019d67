"""The tiling for `mma.sync`. The input is computed into the arena: whole if it fits, or else a chunk at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import gcd, lcm

import torch

from ....ir.expr.index import Index, axes, ceil_div, fixed, round_up
from ....ir.expr.scalar import Local, Read, Reduce, Scalar, apply, folded
from ....ir.expr.size import planned
from ....ir.expr.tree import walk
from ....ir.expr.view import View
from ....ir.loop import STEP, Loop, guards
from ....ir.routines.digits import SPAN_ROWS, Digits
from ....ir.routines.loads import LoadWeights
from ....ir.routines.loops import Loops
from ....ir.routines.mma import Mma
from ....ir.stages import Branch
from ....ir.target import COMPUTE_WARPS, HELD_TILES, LINE_BYTES, MAX_MMA_ROWS, PIECE_BYTES, PIECES, SLOT_BYTES
from ....ir.timing import DISPATCH_US, ELEMENTS_PER_US, L2_READ_US, QUEUE_US, TILE_PAIR_US
from ....ir.weight import Weight
from ..task import Task
from .scales import ChunkScales, add_outliers
from .tiling import MatmulTiling

# What the arena takes, the ring loses. These are fractions of the SM's shared memory:
_INPUT_SMEM = 1 / 7  # for the input, or a chunk of it
_MAX_INPUT_SMEM = 0.3  # what one piece of a many-rowed input may take, before pieces are made shorter
_SUMS_SMEM = 1 / 14
_PAIRS_SMEM = 1 / 7  # for the pairs of a table's entries
_MIN_SLOTS = 6  # Scales may take half of what is left beside these.

_MAX_SUMS, _MAX_COLUMNS = 2048, 256  # a work item may have this many sums, or this many columns if that is more
_MAX_SCALED_COLUMNS = 512  # The ring hides a further wave of so many, and has more room the fewer scales wait.
_WARP_SUMS, _WARP_COLUMNS = 128, 32  # what a warp holds before the warps' sums are added up, which takes a barrier
_SHARE, _HIGH_BANDWIDTH_SHARE = 0.99, 0.9  # of the memory's speed, which tiles of eight separate rows reach
_ROW_US = 0.03  # for a pair of tiles to read `PIECE_BYTES` of one further row of the input
_MAX_K_SPLITS = 4  # With eight, adding up the splits takes longer than the shorter input saves.
_TABLE_STEP = 32  # values
_PAIR = HELD_TILES * PIECES


class MmaTiling(MatmulTiling):
    def is_possible(self) -> bool:
        splits = self.stage.k_splits
        divides = self.stage.x.shape[1] % (self.format.block_values * splits) == 0
        return splits == 1 or (splits <= _MAX_K_SPLITS and divides and not self.index)

    @property
    def rows(self) -> int:
        return self.all_rows // planned(self.index.blocks) if self.index else min(self.all_rows, MAX_MMA_ROWS)

    @cached_property
    def chunk_and_piece(self) -> tuple[int, int]:
        """How much of the input's depth the arena holds at once, and how much of that one tile covers."""
        form, room = self.format, self.target.smem_bytes // self.rows // self.stage.x.dtype.itemsize
        longest = form.values_in(min(PIECE_BYTES, max(form.bytes_of(int(room * _MAX_INPUT_SMEM)) // 256, 1) * 256))
        lines = form.values_in(lcm(form.bytes_of(form.sweep_values), LINE_BYTES))  # whole ones can be swizzled
        unit = lines if self.depth % lines == 0 and lines <= longest else form.sweep_values
        piece = round_up(ceil_div(self.depth, ceil_div(self.depth, longest - longest % unit)), unit)
        pieces = ceil_div(self.depth, piece)
        chunks = ceil_div(pieces, max(int(room * _INPUT_SMEM) // piece, 1))
        return min(ceil_div(pieces, chunks) * piece, self.depth), piece

    @property
    def chunk(self) -> int:
        return self.chunk_and_piece[0]

    @cached_property
    def digit_span(self) -> int | None:
        """How many values of the input share a unit, if it is turned into digits. A span lies within one group."""
        if not self.format.takes_digits or self.stage.weights[0].table:
            return None
        common = gcd(*(group for group in map(self.group_of, self.stage.weights) if group < self.chunk))
        return next((span for span, rows in SPAN_ROWS.items() if common % span == 0 and self.rows <= rows), None)

    @property
    def max_columns(self) -> int:
        smem_bytes = self.target.smem_bytes
        room = int(smem_bytes * _SUMS_SMEM) // (4 * self.rows)
        if column_bytes := self.scales_column_bytes:
            scales_bytes = max((smem_bytes - _MIN_SLOTS * SLOT_BYTES) // 2, int(smem_bytes * _SUMS_SMEM / 2))
            room = min(room, scales_bytes // column_bytes, _MAX_SCALED_COLUMNS)
        return max(min(max(_MAX_SUMS // self.rows, _MAX_COLUMNS), room), _PAIR)

    @property
    def memory_share(self) -> float:
        return _HIGH_BANDWIDTH_SHARE if self.target.high_bandwidth else _SHARE

    def input_bytes(self, branch: Branch) -> int:
        return self.rows * self.depth * self.stage.x.dtype.itemsize

    def compute_us(self, branch: Branch, columns: int) -> float:
        """Nothing is multiplied while a chunk of the input is fetched. Each pair of tiles then reads its rows again."""
        fetch_us = self.chunks * (DISPATCH_US + L2_READ_US + QUEUE_US) + self.rows * self.depth / ELEMENTS_PER_US
        row_us = _ROW_US * self.depth * self.stage.x.dtype.itemsize / PIECE_BYTES
        pair_us = TILE_PAIR_US * self.format.bytes_of(self.depth) / PIECE_BYTES + row_us * (self.rows - 1)
        return fetch_us + len(branch.weights) * ceil_div(columns, _PAIR) * pair_us

    def multiply(self, task: Task, branch: Branch, columns: int, split: int) -> tuple[Sequence[Local], int]:
        rows, (chunk, piece), span = self.rows, self.chunk_and_piece, self.digit_span
        staged, has_rows, fills = self.staged_input(task, branch, columns)
        units = task.local(torch.float32, 2 * rows * ceil_div(chunk, span)) if span else None
        dequantizers = [self.staged_dequantizer(task, branch, weight, columns, fills) for weight in branch.weights]
        outliers = [self._staged_outliers(task, branch, weight, columns, fills) for weight in branch.weights]
        prologue = task.prepare(fills)  # before the sums, so that its place in the arena is the same for every branch
        adds_up, partials_size = self._adds_up(columns), COMPUTE_WARPS * rows * self._batched(columns)
        sums = [task.local(torch.float32, rows * columns if adds_up else partials_size) for _ in branch.weights]
        partials = task.local(torch.float32, partials_size) if adds_up else None
        pairs = self._room_for_pairs(task)
        for number, depth, step in self.filled_chunks(task, fills, prologue, split):
            tiling = self.tiles(branch, columns, depth, piece)
            if digits := Digits(staged, rows, depth, span, units, self.format) if span and units else None:
                task.run(digits, step)
            for weight, its_sums, dequantizer in zip(branch.weights, sums, dequantizers, strict=True):
                stored = self.stored(weight, split * self.depth + number * chunk, depth)
                task.run(LoadWeights(tiling, stored, self.load_index))
                total, by_warp = (its_sums, partials) if partials else (None, its_sums)
                mma = Mma(tiling, rows, staged, total, by_warp, number > 0, dequantizer)
                task.run(replace(mma, pairs=pairs, digits=digits, has_rows=has_rows), step)
            if any(outliers):
                start = self.step[0] * self.depth + self.step[1] * chunk
                x = View.of((rows, chunk), lambda row, k: Read(staged, row * (staged.size // rows) + k))
                task.run_loops(
                    [add_outliers(to, x, start, depth, *its) for to, its in zip(sums, outliers, strict=True)], step
                )
        return sums, columns if adds_up else self._batched(columns)

    def total(self, sums: Local, at: Index, columns: int) -> Scalar:
        warps = 1 if self._adds_up(columns) else COMPUTE_WARPS
        return folded("add", [Read(sums, at + warp * sums.size // warps) for warp in range(warps)])

    def _batched(self, columns: int) -> int:
        """Of how many columns the arena holds every warp's sums at once."""
        return round_up(min(columns, _WARP_COLUMNS, _WARP_SUMS // self.rows), _PAIR)

    def _adds_up(self, columns: int) -> bool:
        """Whether the mma adds up its warps' sums. A few final ones are left to the epilogue, to save a barrier."""
        are_few = columns <= self._batched(columns) <= _WARP_SUMS // self.rows
        are_final = self.chunks == 1 and not any(map(ChunkScales.of_outliers, self.stage.weights))
        return not (are_few and are_final and self.target.elides_barriers)

    def _room_for_pairs(self, task: Task) -> Local | None:
        """If `matmul/table.cuh` serves the weights. Without their scales, a table's entries might not fit a float16."""
        weights, smem_bytes = self.stage.weights, self.target.smem_bytes
        only_factors = all(x.table and x.scales and len(x.scales.values) == 1 for x in weights)
        groups = map(self.group_of, weights)
        if self.stage.x.dtype != torch.bfloat16 or not only_factors or any(group % _TABLE_STEP for group in groups):
            return None
        room = min(smem_bytes * _PAIRS_SMEM, smem_bytes - task.most_bytes - HELD_TILES * SLOT_BYTES)
        copies = next((n for n in (32, 16, 8, 4) if 4 * 256 * n <= room), 0)
        return task.local(torch.int32, 256 * copies) if copies else None

    def staged_input(self, task: Task, branch: Branch, columns: int) -> tuple[Local, Local | None, list[Loop]]:
        """Room for a chunk of the input and, if rows are grouped, for whether there are any; and loops to fill them."""
        x, rows, chunk = self.stage.x, self.rows, self.chunk
        padding = 64 if self.format.bits == 4 else 16  # against bank conflicts: what a quad of lanes reads of a row
        pitch = (round_up(chunk * x.dtype.itemsize, 128) + padding) // x.dtype.itemsize
        staged = task.local(x.dtype, rows * pitch)
        (m, k), (k_split, k_chunk) = axes((rows, chunk)), self.step
        row, position = self.row(self.block(branch, columns)[0], m), k_chunk * chunk + k
        value = x.at(row, k_split * self.depth + position)
        fill = Loop(staged, (m, k), m * pitch + k, value, guards((row, x.shape[0]), (position, self.depth)))
        if not (self.index and self.members):
            return staged, None, [fill]
        matrix = Read(self.index.matrices, self.block(branch, columns)[0])
        has_rows, test = task.staged(View((1,), apply("le", 0, matrix).to(torch.int32)))
        return staged, has_rows, [fill, test]

    def filled_chunks(
        self, task: Task, fills: Sequence[Loop], prologue: Sequence[Loops], split: int
    ) -> Iterator[tuple[int, int, int]]:
        """Each chunk's number, depth and step, once the task has the routines that fill the arena for it."""
        chunk = self.chunk
        # The prologue's reductions, such as a norm's, are computed once unless they depend on the chunk.
        reductions = (expr for expr in walk(*(fill.value for fill in fills)) if isinstance(expr, Reduce))
        per_chunk = any(var.name == STEP for reduction in reductions for var in reduction.free)
        for number in range(self.chunks):
            for routine in prologue if number == 0 or per_chunk else prologue[-1:]:
                task.run(routine, split * self.chunks + number)
            yield number, min(chunk, self.depth - number * chunk), split * self.chunks + number

    def _staged_outliers(
        self, task: Task, branch: Branch, weight: Weight, columns: int, fills: list[Loop]
    ) -> tuple[View, ...]:
        outliers = ChunkScales.of_outliers(weight)
        return self.staged_scales(task, outliers, branch, columns, fixed(0), fills) if outliers else ()
