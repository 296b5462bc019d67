"""From the tensor graph to a verified schedule. Each pass takes IR and returns new IR.

The folders are in the pipeline's order: `graph`, `fusion`, `tiling`, `schedule`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..ir.errors import CompileError
from ..ir.expr.size import Varies
from ..ir.graph import Graph
from ..ir.schedule import Schedule
from ..ir.stages import Fused
from ..ir.target import Target
from ..ir.verify import verified
from .fusion.chains import chain_maps
from .fusion.compact import compact
from .fusion.fuse import fuse
from .graph.legalise import legalise
from .graph.recurrences import find_recurrences
from .optimizations import Optimizations
from .schedule.physical_sms import assign_physical_sms
from .schedule.place import place
from .schedule.polling import choose_polled
from .schedule.preload import preload
from .schedule.ring import allocate_ring
from .schedule.scratch import reuse_scratch
from .schedule.staging import Staging, stream_from_pools
from .schedule.synchronise import synchronise
from .tiling.decompose import decompose


def plan(
    graph: Graph, target: Target, enabled: Optimizations, after: Callable[[str, Any], Any] = lambda _, program: program
) -> tuple[Fused, Schedule]:
    """`after` is shown each pass's result, and gives it back."""
    target = replace(target, swizzles=enabled.swizzle, elides_barriers=enabled.elision)
    staging = Staging.of(graph, target)
    workers = replace(target, sms=staging.sms.start)
    try:
        legal = legalise(graph, workers, enabled.balance)
        legal = after("legalise", find_recurrences(legal, workers) if enabled.fusion else legal)
        fused = fuse(legal, workers, enabled.fusion)
        fused = after("fuse", chain_maps(fused) if enabled.fusion else fused)
        fused = compact(fused) if graph.symbols else fused
    except Varies:
        message = "An index could overflow, with so many sizes that vary. Compile with `dynamic=False`."
        raise CompileError(message) from None
    external = {*fused.inputs, *fused.outputs}
    groups = after("decompose", decompose(fused, workers))
    ops = after("place", stream_from_pools(place(groups, workers), staging))
    polled = choose_polled(ops, external)
    ops = preload(ops, polled) if enabled.run_ahead and target.high_bandwidth else ops
    ops = after("synchronise", synchronise(ops, polled, target))  # after placing: an SM's own order spares signals
    aliases = reuse_scratch(ops, external | polled | {staging.buffer}, target)  # relies on the waits that now exist
    physical_sms = assign_physical_sms(ops, target, workers.sms)  # late, so that a budget of SMs changes nothing above
    ring = allocate_ring(ops, set(fused.inputs), target, max(physical_sms) + 1, enabled)
    schedule = Schedule(target, fused.inputs, fused.outputs, ops, ring, polled, aliases, physical_sms, graph.symbols)
    return fused, verified(schedule)
