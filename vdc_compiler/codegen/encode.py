"""Encodes a schedule. Buffers become operands, so routines that differ only in them (one layer from the next) merge."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir.errors import CompileError
from ..ir.expr.index import round_up
from ..ir.expr.scalar import Buffer, Read
from ..ir.expr.size import Extent, Size, tree
from ..ir.instructions import (
    FORMATS,
    INSTRUCTION_WORDS,
    MAX_OPERANDS,
    MAX_WAITS,
    NO_SIGNAL,
    SCRATCH_BIT,
    SIZE_BIT,
    Opcode,
)
from ..ir.program import SIGNAL_BYTES, Bundle, Program, check_arguments, poison_of
from ..ir.routines.base import ComputeRoutine, LoadRoutine
from ..ir.routines.loads import WeightLoad
from ..ir.routines.loops import Loops
from ..ir.schedule import ENGINES, Engine, MicroOp, Schedule
from ..ir.tiles import Box
from ..ir.transform import rename_buffers, rewrite_reads

Fields = dict[str, Any]

_WINDOW_BYTES = 128  # A window starts at a multiple of this, so its vectors stay aligned.


def encode(schedule: Schedule) -> Program:
    memory = _Memory(schedule)
    ops = [
        replace(op, routine=memory.with_windows(op.routine)) if isinstance(op.routine, Loops) else op
        for op in schedule.ops
    ]
    bundles: dict[Bundle, int] = {}
    boxes: dict[Box, int] = {}
    instructions: list[list[Fields]] = [[] for _ in ops]  # those that each op starts

    def append(index: int, fields: Fields, operands: Iterable[Buffer]) -> None:
        fields |= {
            "live_items": memory.word(ops[index].live_items or 0),
            "operands": list(map(memory.operand, operands)),
        }
        instructions[index] += _with_waits(ops[index], fields)

    for index, op in enumerate(ops):
        if isinstance(op.routine, LoadRoutine):
            fields = dict(op.routine.descriptor(memory.word))
            if isinstance(op.routine, WeightLoad):
                fields |= {field: boxes.setdefault(box, len(boxes) + 1) for field, box in op.routine.boxes.items()}
            append(index, fields, (access.buffer for access in op.effects.accesses))
    for run in _runs(ops):
        first, signal, operands = min(run), ops[max(run)].signal, dict[Buffer, Buffer]()
        bundle = tuple((at - first, _abstracted(routine, operands, memory.polled)) for at, routine in run.items())
        opcode = Opcode.RUN + bundles.setdefault(bundle, len(bundles))
        fields = {"opcode": opcode, "step": ops[first].step, "signal": NO_SIGNAL if signal is None else signal}
        append(first, fields, operands)
    outputs = tuple(map(memory.output, schedule.outputs))
    return Program(
        _streams(schedule, instructions),
        tuple(bundles),
        tuple(boxes),
        outputs,
        schedule.physical_sm_count,
        schedule.ring,
        tuple(map(tree, memory.sizes)),
        schedule.symbols,
        memory.arguments,
        tree(memory.scratch_bytes),
        memory.reset_bytes,
    )


def _streams(schedule: Schedule, instructions: Sequence[Sequence[Fields]]) -> dict[Engine, np.ndarray]:
    """A task's instructions appear once for each of its waves."""
    streams: dict[Engine, list[list[int]]] = {engine: [] for engine in ENGINES}
    for wave in schedule.waves():
        for index in wave.ops:
            op, sms = schedule.ops[index], wave.physical_sms
            place = {"first_sm": sms[0], "sm_count": len(sms), "first_work_item": op.work_item_on(wave.sms[0])}
            streams[op.engine] += (
                FORMATS[op.engine].encode(op=index, **place, **fields) for fields in instructions[index]
            )
    return {engine: np.array(words, np.uint32).reshape(-1, INSTRUCTION_WORDS) for engine, words in streams.items()}


def _runs(ops: Sequence[MicroOp]) -> list[dict[int, ComputeRoutine]]:
    """The compute ops, by number, in runs that can each be one instruction. Dispatch costs as much as a small op."""
    runs: list[dict[int, ComputeRoutine]] = []
    operands: dict[Buffer, None] = {}
    for index, op in enumerate(ops):
        if isinstance(op.routine, ComputeRoutine):
            last, added = ops[max(runs[-1])] if runs else None, dict.fromkeys(op.routine.operands)
            follows = last and (last.task, last.sms, last.step) == (op.task, op.sms, op.step) and last.signal is None
            if not follows or op.waits or len(operands | added) > MAX_OPERANDS:
                runs.append({})
                operands = {}
            runs[-1][index] = op.routine
            operands |= added
    return runs


class _Memory:
    """Inputs and outputs are pointers. Everything else gets a place in scratch memory."""

    def __init__(self, schedule: Schedule) -> None:
        external = (*schedule.inputs, *schedule.outputs)
        self._operands = {buffer: number for number, buffer in enumerate(external, schedule.symbols)}
        self._first_size, self._aliases = schedule.symbols + len(external), schedule.scratch_aliases
        self.sizes: dict[Size, int] = {}
        self.polled = set(schedule.polled)
        self.scratch_bytes: Any = SIGNAL_BYTES * (1 + schedule.signals)
        routines = [op.routine for op in schedule.ops if isinstance(op.routine, ComputeRoutine)]
        self._place(counter for routine in routines for counter in routine.effects.counters)
        self._place(sorted(schedule.polled, key=str))
        self.reset_bytes = self.scratch_bytes
        used = [buffer for routine in routines for buffer in routine.operands if buffer not in self._aliases]
        self._place(
            sorted(used, key=lambda buffer: isinstance(buffer.reserved_bytes, Size))
        )  # so that few offsets vary

    @property
    def arguments(self) -> int:
        return check_arguments(self._first_size + len(self.sizes))

    def _place(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer not in self._operands:
                self._operands[buffer] = SCRATCH_BIT | self.word(self.scratch_bytes // 16)
                self.scratch_bytes += round_up(buffer.reserved_bytes, 128)

    def with_windows(self, routine: Loops) -> Loops:
        """Moves the start of what loops read of scratch memory from their code to their operand.

        Layers that each read their own slice of one tensor then share their code.
        """
        starts: dict[object, int] = {}
        for access in routine.effects.accesses:
            buffer, word = access.buffer, self.operand(access.buffer)
            is_movable = not access.writes and word & (SCRATCH_BIT | SIZE_BIT) == SCRATCH_BIT
            lowest = max(access.offset.bounds[0], 0) if is_movable and access.offset else 0
            unit = _WINDOW_BYTES // buffer.dtype.itemsize
            starts[buffer] = min(starts.get(buffer, lowest), lowest) // unit * unit

        def in_window(read: Read) -> Read | None:
            if not (isinstance(buffer := read.source, Buffer) and (start := starts[buffer])):
                return None
            window = replace(buffer, name=f"{buffer.name}+{start}")
            self._operands[window] = self.operand(buffer) + start * buffer.dtype.itemsize // 16
            self.polled |= {window} if buffer in self.polled else set()
            return Read(window, read.offset - start)

        return rewrite_reads(routine, in_window) if any(starts.values()) else routine

    def word(self, units: Extent) -> int:
        """Encodes a count, or an offset or a stride in units of 16 bytes."""
        if isinstance(units, Size):
            return SIZE_BIT | self._argument(units)
        if units >= SIZE_BIT:
            raise CompileError("This graph's intermediate values, or a cache, take over 16 GB. Compile it in parts.")
        return units

    def _argument(self, size: Size) -> int:
        return self.sizes.setdefault(size, self._first_size + len(self.sizes))

    def output(self, buffer: Buffer) -> tuple[int, ...]:
        size_bytes = buffer.size_bytes
        varies = isinstance(size_bytes, Size)
        return (
            self._operands[buffer],
            int(varies),
            self._argument(size_bytes) if varies else size_bytes,
            poison_of(buffer.dtype),
        )

    def operand(self, buffer: Buffer) -> int:
        return self._operands[self._aliases.get(buffer, buffer)]


def _with_waits(op: MicroOp, fields: Fields) -> Iterator[Fields]:
    only_waits: Fields = {"opcode": Opcode.WAIT} | ({"signal": NO_SIGNAL} if op.engine == "compute" else {})
    starts = range(0, max(len(op.waits), 1), MAX_WAITS)
    for start in starts:
        waits = op.waits[start : start + MAX_WAITS]
        awaited = {"signals": [wait.signal for wait in waits], "counts": [wait.count for wait in waits]}
        yield awaited | (fields if start == starts[-1] else only_waits)


def _abstracted(routine: ComputeRoutine, numbered: dict[Buffer, Buffer], polled: Collection[Buffer]) -> ComputeRoutine:
    """The routine with each buffer named after its operand's number. New buffers are added to `numbered`."""

    def operand(buffer: Buffer) -> Buffer:
        if buffer not in numbered:
            numbered[buffer] = replace(buffer, name=str(len(numbered)), polled=buffer in polled)
        return numbered[buffer]

    return rename_buffers(routine, operand)
