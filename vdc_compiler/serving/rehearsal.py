"""Runs made-up requests before the loop starts. Their tokens are never read."""

from torch import Tensor

from ..decoding.packing import CHUNK_TOKENS
from .request import Request
from .runner import Prompts, Runner
from .scheduler import Part, Scheduler
from .settings import Settings
from .stream import Stream

SHORT_CHUNK = 3  # tokens


class Rehearsal:
    def __init__(self, scheduler: Scheduler, vocabulary: int) -> None:
        self.scheduler, self._vocabulary, self._made_up = scheduler, vocabulary, 0

    def fill(self, runner: Runner, rows: int) -> None:
        """With that many short requests, and no others."""
        self.clear(runner)
        for number in range(rows):
            self.join(runner, 2 + number % 3)

    def join(self, runner: Runner, length: int) -> None:
        part, logits = self.prompt(runner.prompts, 0, length)
        runner.choose_first(part.row, logits)
        runner.enter(part.row)

    def prompt(self, prompts: Prompts, first: int, last: int) -> tuple[Part, Tensor]:
        """A new request's, in chunks of those lengths. It gives the last part, and the logits after that."""
        self._made_up += (length := first + last)
        ids = [token % self._vocabulary for token in range(self._made_up - length, self._made_up)]
        self.scheduler.waiting.append(Request(ids, Settings(max_tokens=CHUNK_TOKENS), None, Stream()))
        while True:
            (part,) = self.scheduler.next_chunk(lambda past: last if past or not first else first, 1)
            logits, write = prompts([part], lambda _: None)
            logits = logits[0].clone()
            write()
            self.scheduler.finish_part(part)
            if part.is_last:
                return part, logits

    def clear(self, runner: Runner | None = None) -> None:
        for request in list(self.scheduler.rows):
            self.scheduler.remove(request)
        if runner:
            runner.keep([])
        self.scheduler.cache.forget_prefixes()
