"""Has a product take its first tiles into registers before it waits for its input.

The load engine stops once the ring is full. Where the memory is quick, that is before a hop is over, and the compute
engine's registers are all the room that is left.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..ir.effects import accesses, consumers, prologues
from ..ir.routines import LoadWeights, Multiply
from ..ir.scalar import Buffer
from ..ir.schedule import MicroOp

_EARLY_PAIRS = 2  # each takes 32 of a thread's registers


def take_early(ops: Sequence[MicroOp], polled: Collection[Buffer]) -> tuple[MicroOp, ...]:
    result, before = list(ops), prologues(ops)
    for loader, index in consumers(ops).items():
        load, product = ops[loader].routine, ops[index].routine
        polls = any(own.region.buffer in polled for op in before.get(index, ()) for own in accesses(op))
        if polls and isinstance(load, LoadWeights) and isinstance(product, Multiply) and _suits(load, product):
            pairs = min(_EARLY_PAIRS, product.panel.depth_pieces)
            result[index] = replace(ops[index], routine=replace(product, early_pairs=pairs))
    return tuple(result)


def _suits(load: LoadWeights, product: Multiply) -> bool:
    """Picked tiles come late, fetching several rows needs the registers, and float32 is read from its slot."""
    return not load.picks and product.rows == 1 and product.weight_type.itemsize < 4
