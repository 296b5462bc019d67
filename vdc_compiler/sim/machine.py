"""Interleaves every SM's engines and copies in an order that a seed decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..ir.expr.size import Values
from ..ir.program import Cause, Fault, Program
from .compute import ComputeEngine
from .engine import StreamEngine
from .load import LoadEngine
from .state import BadIndex, Memory, Sm, Steps, Until


@dataclass
class _Actor:
    engine: StreamEngine
    steps: Steps
    eagerness: float  # some engines lag far behind others, all through a run
    until: Until | None = Until(lambda: True)  # noqa: RUF009 (None once it has halted)

    def fault(self, cause: Cause, detail: int) -> Fault:
        return Fault(cause, self.engine.sm.number, self.engine.name, self.engine.op, detail)


def simulate(program: Program, tensors: Sequence[Tensor], values: Values = (), seed: int = 0) -> Fault | None:
    """Run a program on its inputs and outputs. Where the GPU would wait for its deadline, report the deadlock."""
    # A dispatch mode may inspect a graph's ops, as AOTAutograd's and a tape's do. The simulator's are none of them.
    with torch.inference_mode(), _disable_current_modes():
        return _run(program, tensors, values, seed)


def _run(program: Program, tensors: Sequence[Tensor], values: Values, seed: int) -> Fault | None:
    random, memory = Random(seed), Memory(program, tensors, values)
    sms = [Sm(number, program) for number in range(program.sms)]
    engines = [kind(program, memory, sm) for sm in sms for kind in (LoadEngine, ComputeEngine)]
    actors = [_Actor(engine, engine.run(), random.choice((0.1, 0.5, 1.0))) for engine in engines]
    while actors := [actor for actor in actors if actor.until]:
        ready = [actor for actor in actors if actor.until and actor.until.ready()]
        if not ready and not any(sm.copies for sm in sms):
            return _deadlock(actors)
        random.shuffle(ready)
        for actor in ready:
            try:
                _advance(actor, random.randint(1, 8) if random.random() < actor.eagerness else 0)
            except BadIndex as error:
                return actor.fault(Cause.BAD_INDEX, *error.args)
        for sm in sms:
            while sm.copies and random.random() < 0.7:
                sm.copies.pop(random.randrange(len(sm.copies)))()
    return None


def _advance(actor: _Actor, steps: int) -> None:
    while steps and actor.until and actor.until.ready():
        actor.until, steps = next(actor.steps, None), steps - 1


def _deadlock(actors: Sequence[_Actor]) -> Fault:
    """A lost hand-over stalls the rings behind it, so the earliest wait for one is the likeliest cause."""
    faults = [actor.fault(actor.until.cause, actor.until.detail) for actor in actors if actor.until]
    return min(faults, key=lambda fault: (fault.cause > Cause.DATA_TIMEOUT, fault.op))
