"""Chooses the buffers whose readers poll the data itself, in place of a signal.

A signal costs its producer a fence, and its consumer a second trip to L2. A polled buffer starts each launch as all
ones, a NaN that no store produces, and a reader repeats its read until that is gone: one trip, and only for the
elements that it needs. Polling a large buffer from every SM would crowd out the weights, so those keep their signals.
"""

from collections.abc import Collection, Sequence

from ...ir.dependencies import pollable
from ...ir.expr.scalar import Buffer
from ...ir.schedule import MicroOp

_MAX_POLLED_BYTES = 512 * 1024


def choose_polled(ops: Sequence[MicroOp], external: Collection[Buffer]) -> frozenset[Buffer]:
    return frozenset(buffer for buffer in pollable(ops) - set(external) if buffer.reserved_bytes <= _MAX_POLLED_BYTES)
