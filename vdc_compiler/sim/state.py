"""The simulated machine's memory and barriers. Whatever has not been written holds garbage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ir.expr.scalar import Local
from ..ir.expr.size import Values, evaluator
from ..ir.instructions import SCRATCH_BIT, SIZE_BIT
from ..ir.program import SIGNAL_BYTES, Cause, Program
from ..ir.target import PIECE_BYTES, PIECES

POISON = 0xFF


class Until(NamedTuple):
    """What an engine yields to wait, or just to let the others run."""

    ready: Callable[[], bool]
    cause: Cause = Cause.SLOT_TIMEOUT
    detail: int = 0


Steps = Iterator[Until]


class BadIndex(Exception):
    """Its argument is the index."""


class Unwritten(Exception):
    """A read of a polled buffer found elements unwritten. Its argument is what to wait for."""


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int16 if values.dtype.itemsize == 2 else torch.int32)


def gather(elements: Tensor, offsets: Tensor) -> Tensor:
    """`elements[offsets]` takes up to three times as long, and would wrap an offset below zero."""
    return elements.index_select(0, offsets.flatten()).view(offsets.shape)


def poll(elements: Tensor, offsets: Tensor) -> Tensor:
    values = gather(elements, offsets)
    if len(late := offsets.numpy()[_bits(values).numpy() == -1]):
        bits = _bits(elements).numpy()  # Waiters ask on every turn, and NumPy is faster than torch.
        raise Unwritten(Until(lambda: bits[late[-1]] != -1 and -1 not in bits[late], Cause.DATA_TIMEOUT))
    return values


def publishable(values: Tensor) -> Tensor:
    """Replaces the NaN that means "unwritten" by another NaN."""
    return torch.where(_bits(values) == -1, -2, _bits(values)).view(values.dtype)


class Memory:
    """Global memory, as bytes."""

    def __init__(self, program: Program, tensors: Sequence[Tensor], values: Values) -> None:
        scratch_bytes, *sizes = evaluator((program.scratch_bytes, *program.sizes))(values)
        self.values, self._arguments = values, list[Any]([*values, *map(_bytes, tensors), *sizes])
        self._scratch = torch.full((scratch_bytes,), POISON, dtype=torch.uint8, device="cpu")
        self._scratch[program.reset_bytes :] = POISON - 1  # huge in every type, and no poll would wait on it
        self.signals = self._scratch.numpy().view(np.int32)[SIGNAL_BYTES // 4 :: SIGNAL_BYTES // 4]

    def resolved(self, word: int) -> int:
        return self._arguments[word ^ SIZE_BIT] if word & SIZE_BIT else word

    def operand(self, word: int) -> Tensor:
        return self._scratch[self.resolved(word ^ SCRATCH_BIT) * 16 :] if word & SCRATCH_BIT else self._arguments[word]


def _bytes(tensor: Tensor) -> Tensor:
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,)).view(torch.uint8)


@dataclass
class Barrier:
    """As in hardware, a waiter sees only the parity of the phase."""

    phase: int = 0

    def passing(self, lap: int) -> Until:
        return Until(lambda: self.phase % 2 != lap % 2)


@dataclass
class Slot:
    lines: np.ndarray = field(default_factory=lambda: np.full((PIECES, PIECE_BYTES), POISON, np.uint8))
    landed: Barrier = field(default_factory=Barrier)
    freed: Barrier = field(default_factory=Barrier)

    def place(self, tile: np.ndarray) -> np.ndarray:
        """Where a tile's pieces lie. More than eight are shorter."""
        rows = self.lines if len(tile) <= PIECES else self.lines.ravel()[: tile.size].reshape(tile.shape)
        return rows[: len(tile), : tile.shape[1]]


class Sm:
    def __init__(self, number: int, program: Program) -> None:
        self.number = number
        self.slots = [Slot() for _ in range(program.ring.slots)]
        self.copies: list[Callable[[], None]] = []  # issued, and yet to land
        self._arena = torch.full((program.ring.arena_bytes,), POISON, dtype=torch.uint8, device="cpu")

    def tile(self, count: int) -> tuple[Slot, int]:
        """The slot that the ring grants to tile number `count`, and on which lap."""
        lap, slot = divmod(count, len(self.slots))
        return self.slots[slot], lap

    def local(self, local: Local) -> Tensor:
        return self._arena[local.start_bytes : local.stop_bytes].view(local.dtype)
