"""Divides a map among SMs, or gives a chain of small ones to one."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

from ...ir.expr.index import Var, axes, ceil_div, round_up, unflatten
from ...ir.expr.scalar import DTYPES, Buffer, Local, Read, Reduce, buffers
from ...ir.expr.size import Extent, ample, capacity, is_bounded, typical, varies
from ...ir.expr.tree import walk
from ...ir.loop import WORK_ITEM, Loop, is_long, shuffled
from ...ir.stages import MapChain
from ...ir.target import COMPUTE_THREADS, COMPUTE_WARPS, Target
from ...ir.transform import rewrite_reads
from .reductions import FEW_READS, is_short
from .task import SPARE_SMEM, Task

_ITEM_WORK = 2048  # elements that are worth another SM
_REDUCTION_SPARE_SMEM = 0.19  # A reduction may fetch more early, such as an adapter's weight.


def tile_map(
    loop: Loop, awaited: Collection[Buffer], target: Target, item_work: int = _ITEM_WORK, peers: int = 1
) -> Task:
    """Leading axes go to different SMs, one axis is divided into blocks, and the rest stay whole.

    `peers` maps run side by side, and share the SMs equally.
    """
    loop = loop.with_constant_axes()
    if not set(shuffled(loop)).isdisjoint(awaited):  # A thread would poll the elements of its vector one by one.
        item_work = min(item_work, COMPUTE_THREADS)
    shape = [typical(axis.extent) for axis in loop.axes]
    inner_reductions = [inner for inner in walk(*loop.value.children) if isinstance(inner, Reduce)]
    repeated = max((ample(inner.var.extent) for inner in inner_reductions), default=0)  # by every work item
    wanted = ceil_div(ample(loop.terms), max(item_work, repeated))
    if isinstance(loop.value, Reduce) and not is_short(loop.value) and not repeated:  # a warp takes one row at a time
        wanted = max(wanted, ceil_div(prod(shape), COMPUTE_WARPS))
    wanted = max([wanted, *(ceil_div(_rows_for_warps(inner, loop), COMPUTE_WARPS) for inner in inner_reductions)])
    wanted = min(wanted, max(target.sms // peers, 1), prod(shape))
    if wanted == 1:
        task = Task.within(target, 1, awaited)
        task.run_loops([loop])
        return task
    tiled = next(at for at, axis in enumerate(loop.axes) if prod(shape[: at + 1]) >= wanted or varies(axis.extent))
    extent, blocks = loop.axes[tiled].extent, wanted // prod(shape[:tiled])
    block = ceil_div(extent, blocks)
    if tiled == len(shape) - 1 and not isinstance(loop.value, Reduce):
        block = round_up(block, 8)  # whole vectors
    if isinstance(extent, int) and isinstance(block, int) and is_long(loop.terms // wanted):
        # Behind a guard, each point would wait for its own reads.
        block = next((even for even in range(block, block + block // 4 + 1) if extent % even == 0), block)
    grid = (*shape[:tiled], ceil_div(extent, block) if isinstance(extent, int) and isinstance(block, int) else blocks)
    *leading, which = unflatten(Var(WORK_ITEM, prod(grid)) + 0, grid)
    inner = Var(loop.axes[tiled].name, block)
    point = dict(zip(loop.axes, (*leading, which * block + inner), strict=False))
    spare = _REDUCTION_SPARE_SMEM if isinstance(loop.value, Reduce) else SPARE_SMEM
    task = Task.within(target, prod(grid), awaited, spare)
    task.run_loops([loop.at(point, (inner, *loop.axes[tiled + 1 :]), (point[loop.axes[tiled]], extent))])
    return task


def tile_chain(stage: MapChain, target: Target) -> Task:
    """Its small inputs are fetched together, and its results stored together. In between it works in the arena."""
    task = Task.within(target, 1, awaited=())
    targets = [loop.target for loop in stage.loops]
    fetched = [source for source in buffers(*stage.exprs) if source not in targets and _fits_a_chain(source)]
    local: dict[object, Local] = {x: task.local(x.dtype, capacity(x.size)) for x in (*fetched, *stage.local)}

    def copy(source: Buffer | Local, to: Buffer | Local, size: Extent) -> Loop:
        (element,) = axes([size])
        return Loop(to, (element,), element + 0, Read(source, element + 0)).with_constant_axes()

    task.run_loops([copy(source, local[source], source.size) for source in fetched])
    for loop in stage.loops:
        loop = rewrite_reads(loop, lambda read: Read(local.get(read.source, read.source), read.offset))
        task.run_loops([replace(loop, target=local.get(loop.target, loop.target)).with_constant_axes()])
    task.run_loops([copy(local[result], result, result.size) for result in stage.results if result in local])
    return task


def _fits_a_chain(source: Buffer) -> bool:
    return is_bounded(source.size) and 0 < capacity(source.size) <= COMPUTE_THREADS and source.dtype in DTYPES


def _rows_for_warps(reduce: Reduce, loop: Loop) -> int:
    """How often a loop computes a reduction, unless that is often enough for a thread to take each."""
    rows = prod(typical(axis.extent) for axis in loop.axes if axis in reduce.free)
    return 0 if is_short(reduce) and (rows >= COMPUTE_THREADS or reduce.var.extent <= FEW_READS) else rows


def fills_the_gpu(loop: Loop, target: Target) -> bool:
    return loop.work >= target.sms * _ITEM_WORK
