"""From the tensor graph to a verified schedule. Each pass takes IR and returns new IR."""

from collections.abc import Callable
from typing import Any

from ..ir.errors import CompileError
from ..ir.graph import Graph
from ..ir.schedule import Schedule
from ..ir.size import Varies
from ..ir.stages import Fused
from ..ir.target import Target
from ..ir.verify import verified
from .allocate import allocate_slots
from .compact import compact
from .decompose import decompose
from .fuse import fuse
from .hand_over import choose_polled
from .legalise import legalise
from .levers import Levers
from .place import place
from .reuse import reuse_scratch
from .synchronise import synchronise


def plan(
    graph: Graph, target: Target, levers: Levers, after: Callable[[str, Any], Any] = lambda _, program: program
) -> tuple[Fused, Schedule]:
    """`after` is shown each pass's result, and gives it back."""
    try:
        legal = after("legalise", legalise(graph, target, levers.balance))
        fused = after("fuse", fuse(legal, levers.fusion))
        fused = compact(fused) if graph.symbols else fused
    except Varies:
        raise CompileError(
            "An index could overflow, with so many sizes that vary. Compile with `dynamic=False`."
        ) from None
    external = {*fused.inputs, *fused.outputs}
    rounds = after("decompose", decompose(fused, target))
    ops = after("place", place(rounds, target))
    polled = choose_polled(ops, external)
    ops = after("synchronise", synchronise(ops, polled, target))  # after placing: an SM's own order spares signals
    homes = reuse_scratch(ops, external | polled, target)  # last, because it relies on the waits that are there
    ring = allocate_slots(ops, target, levers)
    return fused, verified(Schedule(target, fused.inputs, fused.outputs, ops, ring, polled, homes, graph.symbols))
