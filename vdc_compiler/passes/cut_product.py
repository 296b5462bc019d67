"""Cuts a stage of products into parts: by columns, and where the input would outweigh the weights also by depth."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod

import torch

from ..ir.expr import Expr, rewrite, substitute, walk
from ..ir.index import Index, Var, axes, ceil_div, flatten, round_up, unflatten
from ..ir.routines import PART, STEP, LoadWeights, Loop, Multiply, Panel
from ..ir.scalar import Buffer, Local, Read, Reduce, Scalar, folded
from ..ir.stages import Branch, ProductStage
from ..ir.target import COMPUTE_WARPS, HELD_TILES, MAX_PRODUCT_ROWS, PIECE_BYTES, PIECES, Target
from .cut import cut_map
from .script import Script, guarded

# What the arena takes, the ring loses. These are shares of the SM's shared memory.
_X_SHARE = 1 / 7  # a product's input, or a chunk of it
_X_SHARE_MANY_ROWS = 0.3  # it may grow to this before tiles are made narrower
_SUMS_SHARE = 1 / 14
_SUMS, _SUMS_COLUMNS = 2048, 256  # of one part: it may have either many
_PARTIAL_SUMS, _PARTIAL_COLUMNS = 128, 32  # that each warp may hold before they are added up, which takes a barrier

# Splitting the depth costs a hop. It pays where an SM would spend that long on chunks of the input, and could not make
# up for it because it has few tiles for each.
_SPLITS = 4
_SPLIT_CHUNKS = 4
_SPLIT_COLUMNS_PER_ROW = 2
_SUM_WORK = 512  # elements of the splits' sum that are worth an SM


@dataclass(frozen=True)
class _Cut:
    """What the branches of a stage have in common."""

    stage: ProductStage
    splits: int
    target: Target

    @property
    def weight_type(self) -> torch.dtype:
        return self.stage.branches[0].weights[0][1].buffer.dtype

    @property
    def rows(self) -> int:
        rows, picks = self.stage.x.shape[0], self.stage.picks
        return rows // picks.matrices.size if picks else min(rows, MAX_PRODUCT_ROWS)

    @property
    def depth(self) -> int:
        return self.stage.x.shape[1] // self.splits

    @cached_property
    def chunking(self) -> tuple[int, int]:
        """How much of the depth the arena holds of `x` at once, and how much of that one tile covers."""
        itemsize, room = self.weight_type.itemsize, self.target.smem_bytes // self.rows // self.stage.x.dtype.itemsize
        widest = min(PIECE_BYTES, max(int(room * _X_SHARE_MANY_ROWS) * itemsize // 256, 1) * 256) // itemsize
        piece = round_up(ceil_div(self.depth, ceil_div(self.depth, widest)), 64 // itemsize)
        pieces = ceil_div(self.depth, piece)
        chunks = ceil_div(pieces, max(int(room * _X_SHARE) // piece, 1))
        return min(ceil_div(pieces, chunks) * piece, self.depth), piece

    @property
    def chunks(self) -> int:
        return ceil_div(self.depth, self.chunking[0])

    @property
    def grouping(self) -> tuple[int, int]:
        """How many groups of scales a chunk has, and the depth of each."""
        (chunk, piece), scales = self.chunking, self.stage.branches[0].scales
        group = gcd(scales[0].group, piece, self.depth) if scales and scales[0].group < self.stage.x.shape[1] else chunk
        return (ceil_div(chunk, group), group) if scales else (0, 0)

    def shares(self, branches: Collection[Branch]) -> list[int]:
        """Each branch's columns for one part, so that any SM has as many weight rows as any other."""
        passes = self.splits * ceil_div(self.stage.x.shape[0], self.rows)

        def shares(groups: int) -> list[int]:
            return [PIECES * max(groups // len(branch.weights), 1) for branch in branches]

        def parts(groups: int) -> int:
            return passes * sum(map(ceil_div, (branch.columns for branch in branches), shares(groups)))

        scales = self.grouping[0] * max((len(own.values) for branch in branches for own in branch.scales), default=0)
        room = int(self.target.smem_bytes * _SUMS_SHARE) // (4 * (self.rows + scales))
        most = max(min(max(_SUMS // self.rows, _SUMS_COLUMNS), room) // PIECES, 2)
        places = round_up(parts(most), self.target.sms)
        return shares(1 + bisect_left(range(1, most), True, key=lambda groups: parts(groups) <= places))


def cut_product(stage: ProductStage, awaited: Collection[Buffer], target: Target) -> Iterator[list[Script]]:
    """The branches run side by side. If the depth is split, a second list of scripts adds up the splits."""
    cut = _Cut(stage, _splits(stage, target), target)
    branches = [_storing_sums(branch, cut) for branch in stage.branches] if cut.splits > 1 else stage.branches
    yield [
        _cut_branch(cut, branch, share, split, awaited)
        for split in range(cut.splits)
        for branch, share in zip(branches, cut.shares(branches), strict=True)
    ]
    if cut.splits > 1:
        sums = [_summing_splits(store, branch, cut) for branch in stage.branches for store in branch.stores]
        yield [cut_map(loop, (), target, _SUM_WORK) for loop in sums]


def _splits(stage: ProductStage, target: Target) -> int:
    whole = _Cut(stage, 1, target)
    columns = sum(branch.columns * len(branch.weights) for branch in stage.branches) / target.sms
    pays = not stage.picks and whole.chunks >= _SPLIT_CHUNKS and columns <= _SPLIT_COLUMNS_PER_ROW * whole.rows
    return _SPLITS if pays and whole.depth % (16 * _SPLITS) == 0 else 1


def _split_sums(sums: Buffer, splits: int) -> Buffer:
    return Buffer(f"{sums}_splits", sums.dtype, splits * sums.size)


def _step(cut: _Cut) -> tuple[Index, ...]:
    """The split and its chunk. They are one variable, so that all splits share their code."""
    return unflatten(Var(STEP, cut.splits * cut.chunks) + 0, (cut.splits, cut.chunks))


def _storing_sums(branch: Branch, cut: _Cut) -> Branch:
    shape = cut.stage.x.shape[0], branch.columns
    at = flatten(axes(shape), shape)
    stores = [
        Loop(_split_sums(sums, cut.splits), axes(shape), _step(cut)[0] * sums.size + at, Read(sums, at))
        for sums, _ in branch.weights
    ]
    return replace(branch, stores=tuple(stores))


def _summing_splits(store: Loop, branch: Branch, cut: _Cut) -> Loop:
    def total(sums: Buffer, offset: Index) -> Scalar:
        splits = _split_sums(sums, cut.splits)
        return folded("add", [Read(splits, offset + split * sums.size) for split in range(cut.splits)])

    return replace(store, value=_with_sums(store.value, branch, total))


def _with_sums(value: Scalar, branch: Branch, found: Callable[[Buffer, Index], Scalar]) -> Scalar:
    def rule(expr: Expr) -> Scalar | None:
        is_sum = isinstance(expr, Read) and any(expr.source == sums for sums, _ in branch.weights)
        return found(expr.source, expr.offset) if is_sum else None  # type: ignore[attr-defined]

    return rewrite(value, rule)


def _cut_branch(cut: _Cut, branch: Branch, share: int, split: int, awaited: Collection[Buffer]) -> Script:
    x, rows, (chunk, piece) = cut.stage.x, cut.rows, cut.chunking
    grid = ceil_div(x.shape[0], rows), ceil_div(branch.columns, share)
    script = Script.within(cut.target, prod(grid), awaited)
    row_block, column_block = unflatten(Var(PART, script.parts) + 0, grid)
    itemsize, (groups, group) = cut.weight_type.itemsize, cut.grouping
    pitch = (round_up(chunk * x.dtype.itemsize, 128) + 16) // x.dtype.itemsize  # no bank conflicts
    (m, k), n, (own_split, own_chunk) = axes((rows, chunk)), axes((rows, share))[1], _step(cut)
    row, position, column = row_block * rows + m, own_chunk * chunk + k, column_block * share + n

    staged = script.local(x.dtype, rows * pitch)
    sums = {name: script.local(torch.float32, rows * share) for name, _ in branch.weights}
    batched = round_up(min(share, _PARTIAL_COLUMNS, _PARTIAL_SUMS // rows), HELD_TILES * PIECES)
    partials = script.local(torch.float32, COMPUTE_WARPS * rows * batched)
    value = x.at(row, own_split * cut.depth + position)
    fills = [Loop(staged, (m, k), m * pitch + k, value, guarded((row, x.shape[0]), (position, cut.depth)))]
    own_column, own_group = points = axes((share, max(groups, 1)))
    at_column, at_depth = column_block * share + own_column, own_chunk * chunk + own_group * group
    scale_pitch = round_up(groups, 8) | 8 if groups > 1 else groups  # whole vectors, in few bank conflicts
    scales: dict[Buffer, list[Local]] = {name: [] for name in sums}
    for name, own in zip(sums, branch.scales, strict=False):
        for view in own.values:
            scales[name].append(local := script.local(torch.float32, share * scale_pitch))
            guards = guarded((at_column, branch.columns), (at_depth, cut.depth))
            scale = view.at(at_column, own_split * cut.depth + at_depth)
            fills.append(Loop(local, points, own_column * scale_pitch + own_group, scale, guards))
    prologue = script.prepare(fills)
    per_chunk = any(
        isinstance(expr, Reduce) and STEP in {var.name for var in expr.free}
        for expr in walk(*(fill.value for fill in fills))
    )
    for at in range(cut.chunks):
        step, length = split * cut.chunks + at, min(chunk, cut.depth - at * chunk)
        panel = Panel(branch.columns, share, length * itemsize, piece * itemsize)
        for routine in prologue if at == 0 or per_chunk else prologue[-1:]:
            script.run(routine, step)
        for name, weight in branch.weights:
            offset = weight.offset + split * cut.depth + at * chunk
            script.run(
                LoadWeights(panel, replace(weight, shape=(branch.columns, length), offset=offset), cut.stage.picks)
            )
            script.run(
                Multiply(
                    panel, rows, staged, sums[name], partials, at > 0, cut.weight_type, tuple(scales[name]), group
                ),
                step,
            )

    def own_share(store: Loop) -> Loop:
        point = dict(zip(store.axes, (row, column), strict=True))
        value = _with_sums(substitute(store.value, point), branch, lambda name, _: Read(sums[name], m * share + n))
        guards = guarded((row, x.shape[0]), (column, branch.columns))
        return Loop(store.target, (m, n), substitute(store.offset, point), value, guards)

    script.run_loops([own_share(store) for store in branch.stores], step)
    return script
