"""A draft model, whose keys and values lie in further layers of the target's pages.

Its first step of a cycle takes a row's last two tokens, since it has not seen the last that it drafted. While drafts do
not pay it does not run, and it catches up before it is tried again.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from ...decoding.compiled import first_rows, mark_varying
from ...decoding.replay import ReplayedCall
from .. import draws
from ..code import Code
from ..request import Row
from ..runner import KEPT_GRAPHS, Pause, Prompts, Steps
from ..sampler import Sampler
from ..scheduler import Part
from .sizes import fits

CATCH_UP_TOKENS = 8
"""Before each of the target's steps."""

RowsOf = Callable[[int], Tensor]


def draft_steps(tokens: int) -> list[int]:
    """The tokens of each, before a step of the target that has so many."""
    return [2, *[1] * (tokens - 2)]


class Assistant:
    def __init__(
        self, make_steps: Callable[[RowsOf], Steps], sampler: Sampler, rows: int, code: Code, catches_up: bool
    ) -> None:
        """`make_steps` is given the draft's lengths, for each number of rows. Unless it catches up, it leaves gaps."""
        lengths = sampler.of_prompt.lengths.new_zeros(rows)
        self._seen = torch.zeros_like(lengths)  # the tokens of each row that it is known to have taken
        self._lengths = cache(partial(first_rows, lengths))
        self.steps, self._sampler = make_steps(self._lengths), sampler
        self._propose, self._replay = code.launch(draws.propose), lru_cache(KEPT_GRAPHS)(lambda *_: ReplayedCall())
        self._catches_up = catches_up
        self._last_cycle = 0  # the tokens of the last step, if it had a draft

    def enter(self, index: int, row: Row, length: int) -> None:
        self.steps.enter(index, row, length - 1)
        self._seen[index].fill_(length - 1)

    def copy(self, source: int, to: int) -> None:
        self.steps.copy(source, to)
        self._seen[to].copy_(self._seen[source])

    def reach(self, rows: Sequence[Row], tokens: int) -> int:
        return CATCH_UP_TOKENS if tokens > 1 and any(row.lag > 0 for row in rows) else tokens

    def draft(self, rows: Sequence[Row], tokens: int) -> int:
        if tokens > 1 and all(row.lag <= 0 for row in rows):
            self._cycle(rows, tokens)
            self._last_cycle = tokens
            return tokens
        if tokens > 1:
            self._catch_up(rows)
        for row in rows if self._catches_up else ():
            row.lag += 1 + self._last_cycle
        self._last_cycle = 0
        return 1

    def _cycle(self, rows: Sequence[Row], tokens: int) -> None:
        state, lengths = self._sampler.of_step(len(rows), 1), self._lengths(len(rows))
        slots = [row.slot for row in rows]
        torch.sub(state.lengths, 1, out=lengths)
        torch.add(state.lengths, 1, out=self._seen[: len(rows)])
        for count in draft_steps(tokens):
            logits = mark_varying(self.steps(slots, count).detach(), 0)
            self._replay(logits.shape, logits.data_ptr())(partial(self._propose, logits, state, lengths))
        for row in rows:
            row.lag = 0

    def _catch_up(self, rows: Sequence[Row]) -> None:
        """A row that needs fewer tokens takes those that happen to follow in its history, and takes them back."""
        count = CATCH_UP_TOKENS if fits(len(rows), CATCH_UP_TOKENS) else 2
        known = self._sampler.of_step(len(rows), 1).lengths
        lengths, seen = self._lengths(len(rows)), self._seen[: len(rows)]
        for _ in range(CATCH_UP_TOKENS // count):
            torch.minimum(seen, known - 1, out=lengths)
            self.steps([row.slot for row in rows], count)
            torch.minimum(lengths, known + 1, out=seen)
        for row in rows:
            row.lag = max(row.lag - CATCH_UP_TOKENS, -2)


class BothPrompts:
    """The draft takes each chunk after the target, but for a prompt's last token, with which its first step begins."""

    def __init__(self, target: Prompts, draft: Prompts) -> None:
        self._target, self._draft, self.most_parts = target, draft, target.most_parts

    def most_tokens(self, past: int) -> int:
        return min(self._target.most_tokens(past), self._draft.most_tokens(past))

    def __call__(self, parts: Sequence[Part], pause: Pause) -> tuple[Tensor, Callable[[], None]]:
        logits, write = self._target(parts, pause)

        def rest() -> None:
            write()
            shorter = [
                Part(part.row, tokens) for part in parts if (tokens := part.tokens[: -1 if part.is_last else None])
            ]
            for first in range(0, len(shorter), self._draft.most_parts):
                self._draft(shorter[first : first + self._draft.most_parts], lambda _: None)[1]()

        return logits, rest

    def prepare(self) -> None:
        self._target.prepare()
        self._draft.prepare()
