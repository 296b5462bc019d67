"""Recording: launches inside `recording()` use a second kernel, which notes when each engine did what."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from ..ir.program import Mark
from ..ir.schedule import Schedule
from .plan import Plan


@dataclass(frozen=True)
class Recording:
    schedule: Schedule
    marks: torch.Tensor  # [micro-op, SM, mark]


_recordings: ContextVar[list[Recording] | None] = ContextVar("recordings", default=None)


@contextmanager
def recording() -> Iterator[list[Recording]]:
    recordings: list[Recording] = []
    token = _recordings.set(recordings)
    try:
        yield recordings
    finally:
        _recordings.reset(token)


def new_recording(plan: Plan, device: torch.device) -> int:
    """The address for a launch's marks, or zero if nobody is recording."""
    if (recordings := _recordings.get()) is None:
        return 0
    schedule = plan.schedule
    marks = torch.zeros(len(schedule.ops), schedule.sms, len(Mark), dtype=torch.int64, device=device)
    recordings.append(Recording(schedule, marks))
    return marks.data_ptr()
