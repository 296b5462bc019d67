"""The engine's loop. Chunks of prompts and steps take turns, and the host reads their tokens a little later.

A row that has ended may so take two more steps. They write only to its own last pages, and their tokens are dropped.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import torch

from ..ir.errors import LaunchError
from ..runtime.faults import finish, raise_pending_fault
from .pacing import ChunkSize, Pace
from .request import Request, Row
from .runner import Choice, Drafter, Drawn, Pause, Runner
from .scheduler import Scheduler
from .speculation.sizes import StepSizes

log = logging.getLogger("vdc_compiler")

_AHEAD = 1  # chunks or steps that are queued behind the one that the host waits for


@dataclass
class _Work:
    """A chunk or a step."""

    rows: Sequence[Row]
    choices: list[Choice] = field(default_factory=list)
    done: torch.cuda.Event | None = None


class Loop:
    def __init__(self, scheduler: Scheduler, runner: Runner, pace: Pace, sizes: StepSizes) -> None:
        self.scheduler, self.sizes, self.runner, self._pace = scheduler, sizes, runner, pace
        self._device = scheduler.cache.device
        self.steps = 0
        self._unread = deque[_Work]()
        self._queuing: list[_Work] = []  # a chunk, a step, or a step within a chunk

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.waiting or self.scheduler.rows or self._unread)

    def rest(self) -> None:
        self.runner.keep([])

    def drop_ended(self) -> None:
        scheduler = self.scheduler
        scheduler.waiting = deque(request for request in scheduler.waiting if not request.has_ended)
        for request in [request for request in scheduler.rows if request.has_ended]:
            scheduler.remove(request)

    def turn(self) -> None:
        try:
            has_queued = [self._isolated(self._chunk), self._isolated(self._step)]
            self._read(keep=_AHEAD if any(has_queued) else 0)
            if has_queued[0]:
                self.runner.prompts.prepare()
        except Exception as error:
            self._recover(error)

    def _isolated(self, queue: Callable[[], bool]) -> bool:
        """While a request is suspect, nothing else is under way when a launch is queued."""
        if self._has_suspect:
            self._read(keep=0)
        return queue()

    @property
    def _has_suspect(self) -> bool:
        return any(request.is_suspect for request in self.scheduler.rows)

    def _chunk(self) -> bool:
        scheduler, runner = self.scheduler, self.runner
        others = scheduler.stepping

        @cache
        def size(past: int) -> ChunkSize:
            most = runner.prompts.most_tokens(past)
            tokens, slices = self._pace(past, scheduler.cache.held_bytes) if others else ChunkSize(most)
            return ChunkSize(min(most, tokens), slices)

        if not (parts := scheduler.next_chunk(lambda past: size(past).tokens, runner.prompts.most_parts)):
            return False
        work = self._begin([part.row for part in parts])
        logits, write = runner.prompts(parts, self._pausing(size(parts[0].tokens.start).slices))
        runner.keep(scheduler.stepping)
        work.choices = [runner.choose_first(part.row, logits[n]) for n, part in enumerate(parts) if part.is_last]
        self._end(work)
        write()
        for part in parts:
            scheduler.finish_part(part)
            if part.row.request.has_ended:
                scheduler.remove(part.row.request)
            elif part.is_last:
                runner.enter(part.row)
        return True

    def _pausing(self, slices: int) -> Pause:
        """Gives out the tokens that have come, and takes a step after each slice of a chunk."""
        passed = 0

        def pause(progress: float) -> None:
            nonlocal passed
            self._read(keep=len(self._unread))
            if int(progress * slices) > passed and self.scheduler.can_step_in_chunk and not self._has_suspect:
                passed = int(progress * slices)
                self._step()

        return pause

    def _step(self) -> bool:
        runner, scheduler = self.runner, self.scheduler
        tokens, reach = self._draft_size(runner.drafter) if runner.drafter else (1, 1)
        runner.keep(rows := scheduler.next_step(reach))
        if not rows:
            return False
        work = self._begin(rows)
        logits, self.steps = runner.step(tokens), self.steps + 1
        self.sizes.begin(logits.shape[1])
        # A grammar needs the last token, and finds the next ones while the step runs. A first token should not wait.
        self._read(keep=0 if any(row.request.settings.grammar for row in rows) else _AHEAD + 1)
        work.choices = [runner.choose(logits)]
        self._end(work)
        return True

    def _draft_size(self, drafter: Drafter) -> tuple[int, int]:
        """The tokens of each row in the next step, and those that it needs pages for."""
        if (room := self.scheduler.room) < 1:  # if all drafts that are under way are accepted
            self._read(keep=0)
            room = self.scheduler.room
        rows = self.scheduler.stepping
        tokens = 1 if all(row.request.settings.grammar for row in rows) else self.sizes.next(len(rows), room)
        reach = drafter.reach(rows, tokens)
        return (tokens, reach) if reach <= room else (1, 1)

    def _begin(self, rows: Sequence[Row]) -> _Work:
        self._queuing.append(work := _Work(rows))
        return work

    def _end(self, work: _Work) -> None:
        work.done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        self._unread.append(self._queuing.pop())

    def _read(self, keep: int) -> None:
        """Waits until no more than that is unread, and also reads whatever is there already."""
        while self._unread and (len(self._unread) > keep or ((done := self._unread[0].done) and done.query())):
            if done := self._unread[0].done:
                done.synchronize()
                raise_pending_fault()
            for choice in self._unread[0].choices:
                pairs = [pair for pair in zip(choice.rows, choice.read(), strict=True) if self.scheduler.has(pair[0])]
                if choice.tokens > 1:
                    kept = [len(drawn) for row, drawn in pairs if not row.request.settings.grammar]
                    self.sizes.observe(choice.tokens, kept)
                for row, drawn in pairs:
                    self._give(row, drawn)
            self._unread.popleft()

    def _give(self, row: Row, drawn: Sequence[Drawn]) -> None:
        request = row.request
        row.unread.popleft()
        try:
            for token in drawn:
                if not request.has_ended:
                    request.add(*token)
            self.scheduler.cache.share(row, len(request.tokens) - 1 - max(row.lag, 0))  # with the draft's keys
        except Exception as error:
            request.fail(error)
        if request.has_ended and row not in self.scheduler.in_chunk:  # whose keys are still being written
            self.scheduler.remove(request)

    def _recover(self, error: Exception) -> None:
        """Trusts nothing on the device, and recomputes all rows. It raises if the device itself is lost.

        If several launches were under way, it is not known which has failed. Their requests then go on with one launch
        at a time, so that a second failure ends only those in it.
        """
        works, scheduler = [*self._unread, *self._queuing], self.scheduler
        suspects: list[Request] = [row.request for work in works for row in work.rows] or list(scheduler.rows)
        self._unread.clear()
        self._queuing.clear()
        log.error("vdcores: a step or a prompt has failed. %s: %s", type(error).__name__, error)
        with suppress(LaunchError):  # of a later launch, which has met what the first left behind
            finish(self._device)
        for request in suspects:
            request.is_suspect = True
            if len(works) <= 1:
                request.fail(error)
        for row in reversed(list(scheduler.rows.values())):
            scheduler.put_back(row)
        scheduler.cache.forget_prefixes()
        self.runner.keep([])
        self.drop_ended()
