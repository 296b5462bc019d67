"""What the load and compute engines have in common: a stream to decode, and signals to wait for."""

from types import SimpleNamespace

from ..ir.instructions import FORMATS, NO_SIGNAL, Opcode
from ..ir.program import Cause, Program
from ..ir.schedule import Engine
from .state import Memory, Sm, Steps, Until


class StreamEngine:
    name: Engine

    def __init__(self, program: Program, memory: Memory, sm: Sm) -> None:
        self.program, self.memory, self.sm = program, memory, sm
        self.op = 0
        self.tiles = 0  # how many have passed this engine's end of the ring

    def run(self) -> Steps:
        for words in self.program.streams[self.name].tolist():
            instruction = FORMATS[self.name].decode(words)
            if not 0 <= self.sm.number - instruction.first_sm < instruction.sm_count:
                continue
            self.op = instruction.op
            for signal, count in zip(instruction.signals, instruction.counts, strict=True):
                if count:
                    yield self._signalled(signal, count)
            work_item = instruction.first_work_item + self.sm.number - instruction.first_sm
            is_dead = instruction.live_items and work_item >= self.memory.resolved(instruction.live_items)
            if instruction.opcode != Opcode.WAIT and not is_dead:
                yield from self.execute(instruction, work_item)
            if (signal := getattr(instruction, "signal", NO_SIGNAL)) != NO_SIGNAL:
                self.memory.signals[signal] += 1

    def _signalled(self, signal: int, count: int) -> Until:
        return Until(lambda: self.memory.signals[signal] >= count - 1, Cause.SIGNAL_TIMEOUT, signal)

    def execute(self, instruction: SimpleNamespace, work_item: int) -> Steps:
        raise NotImplementedError
