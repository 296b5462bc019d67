"""Streams weights from pools. A pool's link is slow, so it should be busy from the launch's start to its end.

A few SMs do nothing but copy weights, in the order of their use, into a circular buffer in the GPU's memory. They run
as far ahead as it allows: its regions give the waits, as for any other buffer. A weight that does not fit, or that is
indexed, is streamed from its pool by the SMs that need it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby

import torch

from ...ir.expr.index import ceil_div, round_up
from ...ir.expr.scalar import Buffer
from ...ir.expr.view import Strided
from ...ir.graph import Graph, Matmul
from ...ir.routines.loads import LoadWeights, WeightLoad
from ...ir.routines.stage_weights import StageWeights
from ...ir.schedule import MicroOp
from ...ir.target import HELD_TILES, PIECE_BYTES, PIECES, Pool, Target, staging_bytes
from ...ir.tiles import WeightTiling
from .cost import loaded_bytes

_SM_IN_FLIGHT_BYTES = HELD_TILES * PIECES * PIECE_BYTES  # what even the smallest ring keeps in flight
# The other SMs are left a multiple of this. Matmuls seldom use the odd ones, and staging catches up faster with them.
_WORKERS_STEP = 4


@dataclass(frozen=True)
class Staging:
    pools: Mapping[Buffer, Pool]
    buffer: Buffer
    sms: range  # the GPU's last
    swizzles: bool

    @staticmethod
    def of(graph: Graph, target: Target) -> "Staging":
        pools = {graph.inputs[position]: target.pool(name) for position, name in graph.pools}
        read = {
            node.weight.storage.buffer for node in graph.nodes if isinstance(node, Matmul) and not node.weight.index
        }
        weights = [weight for weight in read if weight in pools and _is_whole_pieces(weight)]
        buffer = Buffer("staging", torch.uint8, staging_bytes(sum(weight.size_bytes for weight in weights)))
        fitting = (weight for weight in weights if weight.size_bytes <= buffer.size)
        wanted = max((_sms_to_fill(pools[weight], target) for weight in fitting), default=0)
        sms = min(wanted, ceil_div(target.sms - 1, 8))
        return Staging(pools, buffer, range(target.sms - sms, target.sms), target.has_tensor_maps)


def _sms_to_fill(pool: Pool, target: Target) -> int:
    """A link is kept busy by as many bytes in flight as it carries during its latency."""
    fewest = ceil_div(int(pool.bytes_per_us * pool.latency_us), _SM_IN_FLIGHT_BYTES)
    return fewest + (target.sms - fewest) % _WORKERS_STEP


def _is_whole_pieces(weight: Buffer) -> bool:
    """Staging sees a weight as rows of one piece each, whatever its shape."""
    return isinstance(weight.size, int) and weight.size_bytes % PIECE_BYTES == 0


def stream_from_pools(ops: Sequence[MicroOp], staging: Staging) -> tuple[MicroOp, ...]:
    result, tasks, end = list[MicroOp](), count(max((op.task for op in ops), default=0) + 1), 0
    for _, group in groupby(ops, lambda op: op.stage):
        stage, starts = list(group), dict[Buffer, int]()
        weights = _staged(stage, staging)
        end = end if end + sum(weight.size_bytes for weight in weights) <= staging.buffer.size else 0
        for weight in weights:
            result += _copy(weight, end, staging, replace(stage[0], task=next(tasks)))
            starts[weight], end = end, end + weight.size_bytes
        result += (_redirected(op, starts, staging) for op in stage)
    return tuple(result)


def _staged(stage: Sequence[MicroOp], staging: Staging) -> list[Buffer]:
    """The pooled weights that the stage reads whole, as far as they fit into the buffer together."""
    read, chosen, room = Counter[Buffer](), [], staging.buffer.size if staging.sms else 0
    for op in stage:
        if isinstance(load := op.routine, WeightLoad) and not load.index and load.weight.buffer in staging.pools:
            read[load.weight.buffer] += loaded_bytes(op)
    for weight, read_bytes in read.items():
        if _is_whole_pieces(weight) and weight.size_bytes <= min(read_bytes, room):
            chosen.append(weight)
            room -= weight.size_bytes
    return chosen


def _copy(weight: Buffer, start: int, staging: Staging, like: MicroOp) -> Iterator[MicroOp]:
    rows, row = weight.size_bytes // PIECE_BYTES, PIECE_BYTES // weight.dtype.itemsize
    item_rows = round_up(ceil_div(rows, len(staging.sms)), PIECES)
    tiling = WeightTiling(rows, item_rows, PIECE_BYTES, PIECE_BYTES, swizzled=staging.swizzles)
    items = range(ceil_div(rows, tiling.item_columns))
    load = LoadWeights(tiling, Strided(weight, (rows, row), (row, 1)), pool=staging.pools[weight])
    for routine in (load, StageWeights(tiling, staging.buffer)):
        yield replace(like, routine=routine, work_items=items, sms=staging.sms[: len(items)], step=start // PIECE_BYTES)


def _redirected(op: MicroOp, starts: Mapping[Buffer, int], staging: Staging) -> MicroOp:
    """A load of a pooled weight reads the staging buffer if the weight was staged, and else the pool."""
    if not isinstance(load := op.routine, WeightLoad) or (weight := load.weight).buffer not in staging.pools:
        return op
    if weight.buffer not in starts or load.index:
        return replace(op, routine=replace(load, pool=staging.pools[weight.buffer]))
    (rows, length), size = weight.shape, weight.buffer.dtype.itemsize
    start = starts[weight.buffer] + weight.offset * size
    copy = Strided(staging.buffer, (rows, length * size), (weight.strides[0] * size, 1), start)
    return replace(op, routine=replace(load, weight=copy))
