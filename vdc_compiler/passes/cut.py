"""Cuts each kind of stage into equal parts, and writes the script that a part runs."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import torch

from ..ir.expr import Expr, rewrite, substitute, walk
from ..ir.graph import Attention
from ..ir.index import Index, Var, axes, ceil_div, flatten, round_up, unflatten
from ..ir.routines import PART, STEP, Attend, Blocks, Guard, LoadKeys, LoadWeights, Loop, Multiply, Panel
from ..ir.scalar import Buffer, Local, Read, Reduce
from ..ir.stages import Branch, MapStage, ProductStage
from ..ir.target import COMPUTE_WARPS, HELD_TILES, MAX_PRODUCT_ROWS, MAX_QUERY_ROWS, PIECE_BYTES, PIECES, Target
from ..ir.view import Strided, View
from .script import Script, guarded

_PART_WORK = 2048  # elements of a map that are worth an SM
_SPLIT_BLOCKS = 3  # merging splits costs a hop, which is about the time that one SM takes for this many blocks

_PARTIAL_SUMS = 256  # that each warp may hold before they are added up, which takes a barrier

# What the arena takes, the ring loses. These are shares of the SM's shared memory.
_X_SHARE = 1 / 7  # a product's input, or a chunk of it
_X_SHARE_MANY_ROWS = 0.3  # it may grow to this before tiles are made narrower
_SUMS_SHARE = 1 / 24
_SPARE_SHARE = 1 / 9  # copies that only save time


def _script(parts: int, awaited: Collection[Buffer], target: Target) -> Script:
    return Script(parts, awaited, spare_bytes=int(target.smem_bytes * _SPARE_SHARE))


def cut_map(stage: MapStage, awaited: Collection[Buffer], target: Target) -> Script:
    """Leading axes go to different SMs, one axis is cut into blocks, and the rest stay whole."""
    loop = stage.loop
    shape = [axis.extent for axis in loop.axes]
    repeated = max((inner.var.extent for inner in walk(*loop.value.children) if isinstance(inner, Reduce)), default=0)
    wanted = min(ceil_div(loop.work, max(_PART_WORK, repeated)), target.sms, loop.points)
    if wanted == 1:
        script = _script(1, awaited, target)
        script.run_loops([loop])
        return script
    cut = next(axis for axis in range(len(shape)) if prod(shape[: axis + 1]) >= wanted)
    block = ceil_div(shape[cut], wanted // prod(shape[:cut]))
    if cut == len(shape) - 1 and not isinstance(loop.value, Reduce):
        block = round_up(block, 8)  # whole vectors
    grid = (*shape[:cut], ceil_div(shape[cut], block))
    *leading, which = unflatten(Var(PART, prod(grid)) + 0, grid)
    inner = Var(loop.axes[cut].name, block)
    point = dict(zip(loop.axes, (*leading, which * block + inner), strict=False))
    offset, value = substitute(loop.offset, point), substitute(loop.value, point)
    script = _script(prod(grid), awaited, target)
    guards = guarded((point[loop.axes[cut]], shape[cut]))
    script.run_loops([Loop(loop.target, (inner, *loop.axes[cut + 1 :]), offset, value, guards)])
    return script


def cut_product(stage: ProductStage, awaited: Collection[Buffer], target: Target) -> list[Script]:
    """The branches run side by side, with as many weight rows for each SM as for any other."""
    rows = min(stage.x.shape[0], MAX_PRODUCT_ROWS)
    passes = ceil_div(stage.x.shape[0], rows)

    def shares(groups: int) -> list[int]:
        return [PIECES * max(groups // len(branch.weights), 1) for branch in stage.branches]

    def parts(groups: int) -> int:
        return passes * sum(map(ceil_div, (branch.columns for branch in stage.branches), shares(groups)))

    most = max(int(target.smem_bytes * _SUMS_SHARE) // (4 * rows * PIECES), 2)
    places = round_up(parts(most), target.sms)
    groups = 1 + bisect_left(range(1, most), True, key=lambda groups: parts(groups) <= places)
    cuts = zip(stage.branches, shares(groups), strict=True)
    return [_cut_branch(stage.x, branch, rows, share, awaited, target) for branch, share in cuts]


def _chunking(x: View, rows: int, target: Target) -> tuple[int, int]:
    """How much of a row of `x` the arena holds at once, and how much of that one tile covers, in bytes."""
    depth_bytes = x.shape[1] * x.dtype.itemsize
    widest = min(PIECE_BYTES, max(int(target.smem_bytes * _X_SHARE_MANY_ROWS) // rows // 256, 1) * 256)
    piece = round_up(ceil_div(depth_bytes, ceil_div(depth_bytes, widest)), 64)
    pieces = ceil_div(depth_bytes, piece)
    chunks = ceil_div(pieces, max(int(target.smem_bytes * _X_SHARE) // rows // piece, 1))
    return min(ceil_div(pieces, chunks) * piece, depth_bytes), piece


def _cut_branch(x: View, branch: Branch, rows: int, share: int, awaited: Collection[Buffer], target: Target) -> Script:
    (all_rows, depth), itemsize = x.shape, x.dtype.itemsize
    grid = ceil_div(all_rows, rows), ceil_div(branch.columns, share)
    script = _script(prod(grid), awaited, target)
    row_block, column_block = unflatten(Var(PART, script.parts) + 0, grid)
    chunk_bytes, piece_bytes = _chunking(x, rows, target)
    chunk, pitch = chunk_bytes // itemsize, (round_up(chunk_bytes, 128) + 16) // itemsize  # no bank conflicts
    step, (m, k), n = Var(STEP, ceil_div(depth, chunk)), axes((rows, chunk)), axes((rows, share))[1]
    row, position, column = row_block * rows + m, step * chunk + k, column_block * share + n

    staged = script.local(x.dtype, rows * pitch)
    sums = {name: script.local(torch.float32, rows * share) for name, _ in branch.weights}
    pair = HELD_TILES * PIECES
    batched = min(round_up(share, pair), max(_PARTIAL_SUMS // rows // pair, 1) * pair)
    partials = script.local(torch.float32, COMPUTE_WARPS * rows * batched)
    fill = Loop(staged, (m, k), m * pitch + k, x.at(row, position), guarded((row, all_rows), (position, depth)))
    prologue = script.prepare([fill])
    per_chunk = any(isinstance(expr, Reduce) and step in expr.free for expr in walk(fill.value))
    for at in range(step.extent):
        length = min(chunk, depth - at * chunk)
        panel = Panel(branch.columns, share, length * itemsize, piece_bytes)
        for routine in prologue if at == 0 or per_chunk else prologue[-1:]:
            script.run(routine, at)
        for name, weight in branch.weights:
            script.run(
                LoadWeights(panel, replace(weight, shape=(branch.columns, length), offset=weight.offset + at * chunk))
            )
            script.run(Multiply(panel, rows, staged, sums[name], partials, accumulate=at > 0))

    def local_sums(expr: Expr) -> Read | None:
        return Read(sums[expr.source], m * share + n) if isinstance(expr, Read) and expr.source in sums else None

    def own_share(store: Loop) -> Loop:
        point = dict(zip(store.axes, (row, column), strict=True))
        value = rewrite(substitute(store.value, point), local_sums)
        guards = guarded((row, all_rows), (column, branch.columns))
        return Loop(store.target, (m, n), substitute(store.offset, point), value, guards)

    script.run_loops([own_share(store) for store in branch.stores])
    return script


def cut_attention(stage: Attention, awaited: Collection[Buffer], target: Target) -> Script:
    """A part takes one key head of one request, the query rows that share it, and a split of its live keys."""
    batch, heads, keys, size = stage.key.shape
    group, tokens, dtype = stage.query.shape[1] // heads, stage.query.shape[2], stage.query.dtype
    rows = min(group * tokens, MAX_QUERY_ROWS)
    row_blocks, row_bytes = ceil_div(group * tokens, rows), size * dtype.itemsize
    piece_keys = min(PIECE_BYTES // row_bytes // 2 * 2, 16)
    units = batch * heads * row_blocks
    splits = max(min(target.sms // units, ceil_div(keys, _SPLIT_BLOCKS * PIECES * piece_keys)), 1)
    blocks = Blocks(heads, row_blocks, splits, keys, row_bytes, piece_keys, _SPLIT_BLOCKS)

    script = _script(units * splits, awaited, target)
    request, head, row_block, _ = unflatten(Var(PART, script.parts) + 0, (batch, heads, row_blocks, splits))
    loops: list[Loop] = []

    def staged(value: View, pitch: int = 0, guards: Sequence[Guard] = ()) -> Local:
        points, padded = axes(value.shape), (*value.shape[:-1], pitch or value.shape[-1])
        local = script.local(value.dtype, prod(padded))
        loops.append(Loop(local, points, flatten(points, padded), value.element, tuple(guards)))
        return local

    def of_head(x: View) -> View:
        return View.of(x.shape[2:], lambda token, column: x.at(request, head, token, column))

    row = row_block * rows + axes((rows, size))[0]
    own_rows = View.of(
        (rows, size), lambda _, column: stage.query.at(request, head * group + row // tokens, row % tokens, column)
    )
    query = staged(own_rows, size + 8, guarded((row, group * tokens)))
    assert stage.span and stage.span.buffer
    span = staged(View.of([3], partial(stage.span.at, request)))
    new = stage.fresh
    fresh = (staged(new.positions), staged(of_head(new.key)), staged(of_head(new.value))) if new else None
    script.run_loops(loops)

    work_bytes = 6 * rows * (blocks.block_keys + 8) + 8 * blocks.block_keys + row_bytes + 208  # `Attend::Work`
    merged = script.parts if splits > 1 else 1
    script.run(LoadKeys(blocks, _strided(stage.key), _strided(stage.value), stage.span.buffer))
    script.run(
        Attend(
            blocks, group, tokens, stage.scale, query, span, fresh,
            work=script.local(torch.uint8, work_bytes),
            result=stage.result,
            partials=Buffer(f"{stage.result}_partials", torch.float32, merged * rows * (size + 4)),
            tickets=Buffer(f"{stage.result}_tickets", torch.int32, units),
            mask=_strided(stage.mask) if stage.mask else None,
        )
    )  # fmt: skip
    return script


def _strided(view: View) -> Strided:
    assert view.strided, "`legalise` has put it in memory"
    return view.strided
