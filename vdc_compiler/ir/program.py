"""What runs: a schedule's encoded streams, the parameter of its launch, and how the launch reports a fault."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from types import SimpleNamespace

import numpy as np
import torch

from .errors import CompileError
from .expr.size import Tree
from .instructions import FORMATS
from .routines.base import ComputeRoutine
from .schedule import Engine, Ring
from .tiles import Box

MAX_ARGUMENTS = 4064
"""Sizes and pointers are kernel parameters, of which there are 32 KB."""

SIGNAL_BYTES = 128
"""Scratch memory starts with the word that stops a launch, then the signals, each on a cache line of its own."""


class Cause(IntEnum):
    """Why a launch stopped."""

    NONE = 0
    BAD_INDEX = 1
    SIGNAL_TIMEOUT = 2
    DATA_TIMEOUT = 3
    SLOT_TIMEOUT = 4
    QUEUE_TIMEOUT = 5


class Mark(IntEnum):
    """What a traced kernel records for each micro-op on each SM, in nanoseconds: three moments and a duration."""

    BEGUN = 0
    SIGNALLED = 1
    ENDED = 2
    STARVED = 3  # the time spent waiting for tiles


@dataclass(frozen=True)
class Fault:
    cause: Cause
    sm: int
    engine: Engine
    op: int
    detail: int  # the bad index, or the signal

    def describe(self, origin: str) -> str:
        what = {
            Cause.BAD_INDEX: f"met the index {self.detail}, which is out of range",
            Cause.SIGNAL_TIMEOUT: f"gave up waiting for signal {self.detail}",
            Cause.DATA_TIMEOUT: "gave up waiting for another SM's data",
            Cause.SLOT_TIMEOUT: "gave up waiting for a slot of the ring",
            Cause.QUEUE_TIMEOUT: "gave up waiting for its next instruction",
        }[self.cause]
        return f"The {self.engine} engine of SM {self.sm} {what}, in micro-op {self.op}, of the stage for {origin}."


def check_arguments(count: int) -> int:
    if count > MAX_ARGUMENTS:
        raise CompileError(
            f"This graph takes and gives {count} tensors and sizes, and one launch has room for {MAX_ARGUMENTS}. "
            "Compile it in parts, or split it with torch._dynamo.graph_break()."
        )
    return count


LAUNCH_FIELDS = (
    "scratch", "stop", "marks", "mailbox", "kernel", "deadline_cycles", "traps",
    "load_stream", "load_length", "compute_stream", "compute_length", "outputs_table", "outputs_length",
    "maps_table", "maps_length", "ring_start_bytes", "slots", "in_flight", "prefetch", "pace_cycles", "gap_cycles",
)  # fmt: skip
"""The kernel's parameter: these 64-bit words, then the arguments: symbols, inputs, outputs and sizes."""

OUTPUT_FIELDS = ("argument", "varies", "bytes", "poison")
"""The 64-bit words from which a failed launch learns what to overwrite. A size that varies is an argument's number."""


def poison_of(dtype: torch.dtype) -> int:
    """Eight bytes of NaN, of the integer furthest from zero, or of True."""
    if dtype not in (torch.bool, torch.int8, torch.int16, torch.int32, torch.int64):
        return (1 << 64) - 1
    value = 1 if dtype == torch.bool else -torch.iinfo(dtype).min
    return int.from_bytes(value.to_bytes(dtype.itemsize, "little") * (8 // dtype.itemsize), "little")


MAILBOX_FIELDS = ("cause", "kernel", "sm", "loading", "op", "detail")
"""The 64-bit words, in host memory, through which a launch reports its fault."""


Bundle = tuple[tuple[int, ComputeRoutine], ...]
"""What one compute instruction runs: micro-ops that follow each other on the same SMs with no signal between them.

Each is the distance of its number from the instruction's `op`, and its routine, whose buffers are named after their
operand's number.
"""


@dataclass(frozen=True, eq=False)
class Program:
    """A schedule, encoded. All SMs read the same streams, and each skips the instructions that are not for it."""

    streams: Mapping[Engine, np.ndarray]  # [instruction, word]
    bundles: tuple[Bundle, ...]  # each distinct one once
    boxes: tuple[Box, ...]  # each gets a tensor map
    outputs: tuple[tuple[int, ...], ...]  # each one's `OUTPUT_FIELDS`
    sms: int
    ring: Ring
    sizes: tuple[Tree, ...]  # the last arguments: what the instructions' words that vary stand for
    symbols: int
    arguments: int
    scratch_bytes: Tree
    reset_bytes: int  # this much of scratch memory is set to all ones before each launch

    @property
    def routines(self) -> list[ComputeRoutine]:
        """Each distinct one once."""
        return list(dict.fromkeys(routine for bundle in self.bundles for _, routine in bundle))

    @property
    def loads(self) -> list[SimpleNamespace]:
        return list(map(FORMATS["load"].decode, self.streams["load"].tolist()))

    @property
    def argument_capacity(self) -> int:
        """One of two sizes, so that the number of layers seldom shows in the kernel's source."""
        return 768 if self.arguments <= 768 else MAX_ARGUMENTS
