"""`vdc dump`: the schedule of one decode step, with no GPU and no weights."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from ..ir import printer
from ..ir.schedule import ENGINES
from ..report import Report, explain
from ..runtime.options import Options
from .models import UsageError, build, find_config, static_cache


def dump(model_name: str, batch: int, context: int, options: dict[str, Any], form: str, sm: int) -> str:
    Options.parse(options)  # before the seconds that building a model takes
    model = build(find_config(model_name), torch.bfloat16, "meta")
    token = torch.zeros(batch, 1, dtype=torch.int64, device="meta")
    report = explain(model, token, past_key_values=static_cache(model, batch, context), options=options)
    if form == "json":
        return json.dumps(report.to_dict(), indent=1)
    if form == "cuda":
        return "\n// The next kernel, a file of its own.\n".join(dict.fromkeys(plan.cuda for plan in report._plans))
    return "\n".join(
        [f"{'model':<10} {model_name}, batch {batch}, cache of {context}", str(report), *_streams(report, sm)]
    )


def _streams(report: Report, sm: int) -> Iterator[str]:
    for number, plan in enumerate(report._plans):
        schedule, ring = plan.schedule, plan.schedule.ring
        if sm >= schedule.target.sms:
            raise UsageError(f"--sm {sm} is past the last of the {schedule.target.sms} SMs.")
        yield f"\nlaunch {number}: {ring.slots} slots, {ring.in_flight} in flight, an arena of {ring.arena_bytes} bytes"
        for engine in ENGINES:
            yield f"\n{engine} engine of SM {sm}"
            yield from (f"  {line}" for line in printer.stream(schedule, engine, sm))
