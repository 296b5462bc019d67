"""Has a gemv take its first tiles into registers before it waits for its input.

The load engine stops once the ring is full. With a high bandwidth for each SM that happens before a hop is over, and
the compute engine's registers are the only room that is left. Elsewhere it gains less than those registers are worth.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...ir.dependencies import prologues
from ...ir.expr.scalar import Buffer
from ...ir.routines.gemv import MAX_PRELOADED_PAIRS, Gemv
from ...ir.schedule import MicroOp
from ...ir.target import HELD_TILES, PIECES


def preload(ops: Sequence[MicroOp], polled: Collection[Buffer]) -> tuple[MicroOp, ...]:
    result = list(ops)
    for index, before in prologues(ops).items():
        polls = (access.buffer in polled for op in before for access in op.effects.accesses)
        if isinstance(gemv := ops[index].routine, Gemv) and any(polls):
            pairs = min(MAX_PRELOADED_PAIRS, gemv.tiling.item_columns // (HELD_TILES * PIECES))
            result[index] = replace(ops[index], routine=replace(gemv, preloaded_pairs=pairs))
    return tuple(result)
