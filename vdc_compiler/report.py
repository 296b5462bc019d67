"""`explain`: what the backend would do with a call, without running it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .frontend.capture import AtenGraph, Boxed, capture
from .frontend.partition import Fallback
from .ir import printer
from .ir.effects import hand_overs
from .passes.cost import loaded_bytes
from .runtime.executable import Executable
from .runtime.launcher import Launcher
from .runtime.options import Options
from .runtime.plan import Plan

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or take `to_dict()`."""

    _plans: Sequence[Plan]
    _fallbacks: Sequence[Fallback]

    def to_dict(self) -> dict[str, Any]:
        ops = [op for plan in self._plans for op in plan.schedule.ops]
        kinds = Counter(op.kind for op in ops)
        return {
            "version": FORMAT_VERSION,
            "launches": len(self._plans),
            "fallbacks": [{"op": f.origin.op, "reason": f.reason, "line": f.origin.line} for f in self._fallbacks],
            "stages": sum(len(plan.fused.stages) for plan in self._plans),
            "hops": sum(plan.prediction.hops for plan in self._plans),
            "micro_ops": {kind: kinds[kind] for kind in ("load", "compute", "store")},
            "bytes_loaded": sum(map(loaded_bytes, ops)),
            "predicted_us": round(sum(plan.prediction.time_us for plan in self._plans), 1),
            "schedules": [_schedule(plan) for plan in self._plans],
        }

    def __repr__(self) -> str:
        facts = self.to_dict()
        rows = {
            "launches": facts["launches"],
            "stages": facts["stages"],
            "hops": facts["hops"],
            "micro-ops": ", ".join(f"{count} {kind}" for kind, count in facts["micro_ops"].items()),
            "loaded": f"{facts['bytes_loaded'] / 1e6:,.2f} MB, if every key is live",
            "predicted": f"{facts['predicted_us']:,} us, by the cost model",
        }
        if self._plans:
            target = self._plans[0].schedule.target
            rows = {"target": f"{target.name}, {target.sms} SMs, {target.smem_bytes} bytes of shared memory each"} | rows
        lines = [f"{name:<10} {value}" for name, value in (rows | {"fallbacks": len(self._fallbacks)}).items()]
        lines += [f"  {n} x {kind.origin}: {kind.reason}" for kind, n in Counter(self._fallbacks).items()]
        return "\n".join(lines)


def _schedule(plan: Plan) -> dict[str, Any]:
    schedule = plan.schedule
    return {
        "target": schedule.target.name,
        "sms": schedule.sms,
        "slots": schedule.ring.slots,
        "arena_bytes": schedule.ring.arena_bytes,
        "ops": [
            {
                "kind": op.kind,
                "engine": op.engine,
                "stage": op.stage,
                "does": printer.summary(op),
                "first_sm": op.sms.start,
                "sm_count": len(op.sms),
                "waits": [{"signal": wait.signal, "count": wait.count} for wait in op.waits],
                "signal": op.signal,
                "after": list(sources),
                "op": op.origin.op,
                "line": op.origin.line,
            }
            for op, sources in zip(schedule.ops, hand_overs(schedule), strict=True)
        ],
    }


class _Planned(Exception):
    """Leaves the traced call before it has any effect."""


def explain(fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any) -> Report:
    """Plan `fn(*args, **kwargs)` for inference, and run none of it. Tensors may be on the meta device.

    The exception is a function with graph breaks. Its later graphs can be reached only by running the earlier ones,
    so it runs once, in eager mode.
    """
    parsed = Options.parse(options)
    plans: list[Plan] = []
    fallbacks: list[Fallback] = []

    def planner(graph: AtenGraph) -> Boxed:
        def plan_call(inputs: list[Any]) -> Sequence[Any]:
            partition = Executable(graph, parsed).partition(inputs)
            fallbacks.extend(partition.fallbacks)
            plans.extend(Launcher(segment, partition.device, parsed).variant().plan for segment in partition.segments)
            if whole:
                raise _Planned
            return graph(*inputs)

        return plan_call

    def call() -> Any:
        return fn(*args, **kwargs)

    for whole in (True, False):
        call.__code__ = call.__code__.replace()  # Dynamo keeps its results, and its limits, with the code object
        compiled = torch.compile(call, backend=lambda m, i: capture(m, i, planner), fullgraph=whole, dynamic=False)
        try:
            with torch.no_grad():
                compiled()
        except _Planned:
            pass
        except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError):
            if whole:
                continue
            raise
        break
    return Report(plans, fallbacks)
