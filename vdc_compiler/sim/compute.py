"""The compute engine. It runs each routine's own `simulate`, and is the `SimulatedSm` that those are given."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from ..ir.expr.scalar import Buffer, Local, Scalar
from ..ir.expr.size import Extent, value_of
from ..ir.expr.view import View
from ..ir.instructions import Opcode
from ..ir.loop import STEP, WORK_ITEM, Loop
from ..ir.program import Cause
from .engine import StreamEngine
from .evaluate import Evaluation, apply_function
from .state import POISON, Steps, Until, Unwritten, publishable

_GO_ON, _PRELOADED = Until(lambda: True), Until(lambda: True)


class ComputeEngine(StreamEngine):
    name = "compute"

    def execute(self, instruction: SimpleNamespace, work_item: int) -> Steps:
        self.work_item, self.step, self._operands = work_item, instruction.step, instruction.operands
        self.wave = range(instruction.first_work_item, instruction.first_work_item + instruction.sm_count)
        bundle = self.program.bundles[instruction.opcode - Opcode.RUN]
        simulations = [routine.simulate(self) for _, routine in bundle]
        for (_, routine), simulation in zip(bundle, simulations, strict=True):
            if routine.preloaded_tiles:
                yield from takewhile(lambda until: until is not _PRELOADED, simulation)
        for (distance, _), simulation in zip(bundle, simulations, strict=True):
            self.op = instruction.op + distance
            yield from simulation
            yield _GO_ON

    def elements(self, memory: Buffer | Local) -> Tensor:
        if isinstance(memory, Local):
            return self.sm.local(memory)
        return self.memory.operand(self._operands[int(memory.name)])[: self.size(memory.size_bytes)].view(memory.dtype)

    def size(self, extent: Extent) -> int:
        return value_of(extent, self.memory.values)

    def pop(self, tiles: Sequence[np.ndarray]) -> Steps:
        held = [self.sm.tile(self.tiles + number) for number in range(len(tiles))]
        yield from (slot.landed.passing(lap) for slot, lap in held)
        for tile, (slot, _) in zip(tiles, held, strict=True):
            tile[:] = slot.place(tile)
            slot.lines.fill(POISON)
            slot.freed.phase += 1
        self.tiles += len(tiles)

    def run_loop(self, loop: Loop) -> Steps:
        evaluation = Evaluation({WORK_ITEM: self.work_item, STEP: self.step}, self.memory.values, self.elements)
        while True:
            try:
                return evaluation.run(loop)
            except Unwritten as unwritten:
                yield unwritten.args[0]

    def apply(self, function: Scalar, values: Tensor) -> Tensor:
        return apply_function(function, values)

    def tabulate(self, view: View) -> Tensor:
        return Evaluation({}, (), self.elements).tabulate(view)

    def publishable(self, values: Tensor) -> Tensor:
        return publishable(values)

    def await_data(self, ready: Callable[[], bool]) -> Steps:
        yield Until(ready, Cause.DATA_TIMEOUT)

    def pause(self) -> Steps:
        yield _GO_ON

    def end_preload(self) -> Steps:
        yield _PRELOADED
