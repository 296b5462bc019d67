"""Divides a tilewise node among SMs. A work item stages its tiles in the arena, runs the routine, and stores."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

from ...ir.expr.index import Var, axes, ceil_div, flatten
from ...ir.expr.scalar import Buffer, Read, buffers, math_type
from ...ir.expr.size import planned
from ...ir.expr.view import Strided, View
from ...ir.graph import Tilewise
from ...ir.loop import WORK_ITEM, Loop, guards
from ...ir.routines.tilewise import Tiles
from ...ir.target import COMPUTE_WARPS, Target
from .task import Task

_TILES_SMEM = 1 / 8  # the fraction of shared memory for a work item's tiles


def tile_tilewise(stage: Tilewise, awaited: Collection[Buffer], target: Target) -> Task:
    count = _tiles_per_item(stage, target)
    task = Task.within(target, ceil_div(planned(stage.tiles), count), awaited)
    first = Var(WORK_ITEM, task.work_items) * count

    def items_tiles(x: View) -> View:
        """The last work item wraps around to the first tiles, so that the routine meets no garbage."""
        return x if x.shape[0] == 1 else x.along(0, count, lambda tile: (first + tile) % stage.tiles)

    views = [items_tiles(x).to(math_type(x.dtype)) for x in stage.inputs]
    staged = [task.staged(view) for view in views]
    task.run_loops([loop for _, loop in staged])
    inputs = (
        Tiles(local, view.shape, x.dtype) for (local, _), view, x in zip(staged, views, stage.inputs, strict=True)
    )

    def room_for(output: Strided) -> Tiles:
        shape, dtype = (count, *output.shape[1:]), output.buffer.dtype
        return Tiles(task.local(math_type(dtype), prod(shape)), shape, dtype)

    def store(tiles: Tiles, output: Strided) -> Loop:
        tile, *inner = points = axes(tiles.shape)
        value = Read(tiles.local, flatten(points, tiles.shape)).to(tiles.dtype)
        offset = output.offset_of([first + tile, *inner])
        return Loop(output.buffer, points, offset, value, guards((first + tile, stage.tiles)))

    outputs = tuple(map(room_for, stage.outputs))
    task.run(replace(stage.routine, inputs=tuple(inputs), outputs=outputs))
    task.run_loops(list(map(store, outputs, stage.outputs)))
    return task


def _tiles_per_item(stage: Tilewise, target: Target) -> int:
    """One for each warp, or more if there are many, as far as they fit."""
    shapes = [*(output.shape for output in stage.outputs), *(x.shape for x in stage.inputs if x.shape[0] > 1)]
    fitting = max(int(target.smem_bytes * _TILES_SMEM) // sum(4 * prod(shape[1:]) for shape in shapes), 1)
    tiles = planned(stage.tiles)
    count = min(max(ceil_div(tiles, target.sms), COMPUTE_WARPS), fitting, tiles)
    if not set(stage.results).isdisjoint(buffer for x in stage.inputs for buffer in buffers(x.element)):
        # State is updated in place. A work item that wrapped around would read what another one writes.
        count = max(divisor for divisor in range(1, count + 1) if tiles % divisor == 0)
    return count
