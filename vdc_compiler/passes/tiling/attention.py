"""Divides attention among SMs. A work item takes one KV split of one head, and a block of the query rows for it."""

from collections.abc import Collection
from functools import partial
from math import prod

import torch

from ...ir.expr.index import Checked, Index, Var, axes, fixed, unflatten
from ...ir.expr.scalar import Buffer, Local, as_int32, const
from ...ir.expr.size import Size, planned
from ...ir.expr.view import Strided, View
from ...ir.graph import Attention, KvSplit, NewKvRows, SharedKvRows
from ...ir.loop import WORK_ITEM, Guard, Loop, guards
from ...ir.routines.attend import Attend, NewRows, SharedRows
from ...ir.routines.loads import LoadKeys
from ...ir.target import Target
from ..graph.kv_splits import row_slice
from ..graph.kv_tiling import kv_tiling
from .task import Task


def tile_attention(stage: Attention, awaited: Collection[Buffer], target: Target) -> Task:
    tiling, splits, size = kv_tiling(stage, target), stage.splits, stage.query.shape[3]
    group, tokens = stage.query.shape[1] // tiling.heads, stage.query.shape[2]
    rows = min(group * planned(tokens), tiling.block_rows)
    assert splits and splits.table.buffer

    grid = (splits.table.shape[0], tiling.heads, tiling.row_blocks)
    task = Task.within(target, prod(grid), awaited)
    split, head, row_block = unflatten(Var(WORK_ITEM, task.work_items) + 0, grid)
    request = split // splits.max_splits
    if splits.balanced:
        request = Checked(splits.table.at(split, fixed(KvSplit.REQUEST)).to(torch.int64), tiling.requests)
    task.live_items = splits.live * tiling.items_per_split if isinstance(splits.live, Size) else None
    loops: list[Loop] = []

    def staged(value: View, pitch: int = 0, limits: tuple[Guard, ...] = ()) -> Local:
        local, loop = task.staged(value, pitch, limits)
        loops.append(loop)
        return local

    def by_row(x: View, pitch: int = 0) -> Local:
        """The work item's rows of `x[request, query head, token, ...]`."""
        row, *rest = axes(shape := (rows, *x.shape[3:]))
        at = row_block * rows + row
        value = x.at(request, head * group + at // tokens, at % tokens, *(axis + 0 for axis in rest))
        return staged(View(shape, value), pitch, guards((at, group * tokens)))

    query = by_row(stage.query, size + 8)  # padded against bank conflicts
    sinks = by_row(stage.sinks) if stage.sinks else None
    split_row = staged(View.of([len(KvSplit)], partial(splits.table.at, split)))
    new, new_rows, shared_rows, sliced = stage.new_rows, None, None, None
    if tiling.row_slices > 1 and not splits.balanced:
        count = splits.table.at(split, fixed(KvSplit.COUNT))
        sliced = staged(View((1,), row_slice(tiling, as_int32(split % splits.max_splits), count)))
    if new:
        positions = View.of(new.positions.shape[1:], partial(new.positions.at, request))
        key, value = (View.of(x.shape[2:], partial(x.at, request, head)) for x in (new.key, new.value))
        new_rows = NewRows(staged(positions), staged(key), staged(value))
    needed = staged(View((1,), new.shared.needed.at(request))) if new and new.shared else None
    task.run_loops(loops)
    if new and new.shared and needed:
        shared_rows = _stage_all_new_rows(task, needed, new, new.shared, head)

    merged = task.work_items if splits.max_splits > 1 else 1
    partial_size = Attend.partial_size(rows, stage.result_size)
    task.run(LoadKeys(tiling, _strided(stage.key), _strided(stage.value), splits.table.buffer, stage.pages))
    task.run(
        Attend(
            tiling, group, tokens, stage.softmax, query, split_row, sliced, splits.max_splits, task.work_items,
            new_rows, shared_rows, sinks, stage.is_latent,
            work=task.local(torch.uint8, Attend.work_bytes(rows, size, tiling)),
            result=stage.result,
            partials=Buffer(f"{stage.result}_partials", torch.float32, merged * partial_size),
            tickets=Buffer(f"{stage.result}_tickets", torch.int32, merged),
            mask=_strided(stage.mask) if stage.mask else None,
        )
    )  # fmt: skip
    return task


def _stage_all_new_rows(task: Task, needed: Local, new: NewKvRows, shared: SharedKvRows, head: Index) -> SharedRows:
    key, value = (
        View.of((x.shape[0], *x.shape[2:]), lambda request, token, column, x=x: x.at(request, head, token, column))
        for x in (new.key, new.value)
    )
    offsets = shared.offsets.padded(0, 0, planned(key.shape[0]), const(-1, torch.int64))  # a dead row lies nowhere
    staged, loops = zip(*map(task.staged, (offsets, key, value)), strict=True)
    task.run_loops_if(needed, loops)
    starts = shared.page_starts
    return SharedRows(
        needed, NewRows(*staged), _strided(starts).buffer, starts.shape[1], shared.page_keys, shared.key_stride
    )


def _strided(view: View) -> Strided:
    assert view.strided, "`legalise` has put it in memory"
    return view.strided
