"""From the tensor graph to a verified schedule. Each pass takes IR and returns new IR."""

from ..ir.graph import Graph
from ..ir.schedule import Schedule
from ..ir.stages import Fused
from ..ir.target import Target
from ..ir.verify import verified
from .allocate import allocate_slots
from .decompose import decompose
from .fuse import fuse
from .hand_over import choose_polled
from .legalise import legalise
from .place import place
from .synchronise import synchronise


def plan(graph: Graph, target: Target) -> tuple[Fused, Schedule]:
    fused = fuse(legalise(graph))
    ops = place(decompose(fused, target), target)
    polled = choose_polled(ops, external=(*graph.inputs, *graph.outputs))
    ops = synchronise(ops, polled, target)  # after placing, because an SM's own order spares signals
    return fused, verified(Schedule(target, graph.inputs, graph.outputs, ops, allocate_slots(ops, target), polled))
