"""Turns stages into load, compute and store micro-ops, in rounds that each fit on the GPU at once."""

from collections.abc import Iterator, Sequence

from ..ir.graph import Attention
from ..ir.scalar import Buffer, Scalar, buffers
from ..ir.schedule import MicroOp
from ..ir.stages import Fused, MapStage, Stage, results
from ..ir.target import Target
from .cut import cut_attention, cut_map
from .cut_product import cut_product
from .script import Script

Round = tuple[MicroOp, ...]
"""Micro-ops that are placed together. Their SMs count from zero."""


def decompose(fused: Fused, target: Target) -> list[Round]:
    rounds: list[Round] = []
    producers: dict[Buffer, int] = {}

    def awaited(main_input: Scalar) -> list[Buffer]:
        """The results of the last stage to contribute to it."""
        latest = [producers[source] for source in buffers(main_input) if source in producers]
        return results(fused.stages[max(latest)]) if latest else []

    for index, stage in enumerate(fused.stages):
        if isinstance(stage, MapStage):
            phases = [[cut_map(stage.loop, awaited(stage.loop.value), target)]]
        elif isinstance(stage, Attention):
            phases = [[cut_attention(stage, awaited(stage.query.element), target)]]
        else:
            phases = list(cut_product(stage, awaited(stage.x.element), target))
        rounds += (ops for scripts in phases for ops in _rounds(index, stage, scripts, target.sms))
        producers.update(dict.fromkeys(results(stage), index))
    return rounds


def _rounds(index: int, stage: Stage, scripts: Sequence[Script], sms: int) -> Iterator[Round]:
    ops: list[MicroOp] = []
    free = 0
    for script in scripts:
        parts = range(script.parts)
        while parts:
            now, parts = parts[: sms - free], parts[sms - free :]
            ops += [
                MicroOp(routine, index, stage.origin, now, range(free, free + len(now)), step)
                for routine, step in script.steps
            ]
            free += len(now)
            if free == sms:
                yield tuple(ops)
                ops, free = [], 0
    if ops:
        yield tuple(ops)
