"""Queues prompts, steps and choices on the device, and never waits for them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Protocol

import torch
from torch import Tensor

from ..decoding.replay import ReplayedCall
from .draws import NOT_REACHED
from .request import Row
from .sampler import Form, Sampler, upload
from .scheduler import Part

KEPT_GRAPHS = 32
"""Of steps, and of choices. Each holds its logits."""

Pause = Callable[[float], None]
"""A chunk may call it between its layers, with the share of them that is queued. It may queue a step of other rows.

The rest of a chunk's work may call it with zero, so that a first token that has come is given out at once."""


class Prompts(Protocol):
    most_parts: int

    def most_tokens(self, past: int) -> int:
        """Of a chunk that follows so many."""

    def __call__(self, parts: Sequence[Part], pause: Pause) -> tuple[Tensor, Callable[[], None]]:
        """The logits after each part, and the rest of the work, for which a first token need not wait."""

    def prepare(self) -> None:
        """Makes the chunks so far quicker the next time. That takes a while, once for each size."""


class RowsCannotDiffer(Exception):
    """The model knows one position for the whole batch."""


class Steps(Protocol):
    lengths_of: Callable[[int], Tensor]
    """Those of the first rows, on the device. A step adds its tokens to them."""

    def enter(self, index: int, row: Row, length: int) -> None:
        """Puts a row whose prompt has ended, after that many tokens, at that place in the step."""

    def copy(self, source: int, to: int) -> None: ...

    def __call__(self, slots: Sequence[int], tokens: int) -> Tensor:
        """The logits after each of the first rows' next tokens. Their pages are in these slots."""


class Drafter(Protocol):
    def enter(self, index: int, row: Row, length: int) -> None: ...

    def copy(self, source: int, to: int) -> None: ...

    def reach(self, rows: Sequence[Row], tokens: int) -> int:
        """The tokens of each row that `draft` needs pages for."""

    def draft(self, rows: Sequence[Row], tokens: int) -> int:
        """Before a step that should have that many in each row. It returns how many it can have."""


Drawn = tuple[int, float | None, dict[int, float] | None]
"""A token, its log-probability, and those of the best tokens."""


class Choice:
    """Some rows' next tokens, on their way to the host."""

    def __init__(self, rows: Sequence[Row], logits: Tensor, tokens: Tensor) -> None:
        self.rows, self.tokens, parts = rows, tokens.shape[1], [tokens]
        self._asking = [index for index, row in enumerate(rows) if row.request.settings.logprobs is not None]
        if self._asking:
            at = upload(self._asking, torch.int64, logits.device)
            logprobs = logits[at].log_softmax(2, dtype=torch.float32)
            most = max(row.request.settings.logprobs or 0 for row in rows)
            parts += [logprobs.gather(2, tokens[at, :, None].clamp(min=0)), *logprobs.topk(min(most, logits.shape[2]))]
        self._parts = [part.to("cpu", non_blocking=True, copy=True) for part in parts]
        for row in rows:
            row.unread.append(self.tokens)

    def read(self) -> list[list[Drawn]]:
        """Those of each row. Call it once the device has got this far."""
        tokens, *asked = (part.tolist() for part in self._parts)
        drawn: list[list[Drawn]] = [[(token, None, None) for token in row if token != NOT_REACHED] for row in tokens]
        for index, *columns in zip(self._asking, *asked, strict=True):
            count = self.rows[index].request.settings.logprobs
            drawn[index] = [
                (token, own, dict(zip(best[:count], values[:count], strict=True)))
                for (token, _, _), (own,), values, best in zip(drawn[index], *columns, strict=False)
            ]
        return drawn


class Runner:
    def __init__(self, prompts: Prompts, steps: Steps, sampler: Sampler, drafter: Drafter | None) -> None:
        self.prompts, self.drafter, self.steps, self._sampler = prompts, drafter, steps, sampler
        self.batch: list[Row] = []
        """The rows of a step, in the device's order."""
        self._holders: list[Steps | Drafter] = [steps, drafter] if drafter else [steps]  # of state for each row
        self._replay = lru_cache(KEPT_GRAPHS)(lambda *_: ReplayedCall())

    def keep(self, rows: Sequence[Row]) -> None:
        """All others leave the batch. The last row moves into each gap."""
        batch, kept = self.batch, set(rows)
        for index in reversed(range(len(batch))):
            if batch[index] not in kept and (last := batch.pop()) in kept:
                batch[index] = last
                for holder in (self._sampler, *self._holders):
                    holder.copy(len(batch), index)

    def choose_first(self, row: Row, logits: Tensor) -> Choice:
        """After its prompt."""
        sampler, logits = self._sampler, logits[None, None].clone()
        sampler.start(row.request)
        self._constrain([row], sampler.of_prompt)
        choice = Choice([row], logits, sampler.choose(logits, sampler.of_prompt, self._form([row])))
        sampler.copy(None, len(self.batch))
        self.batch.append(row)
        return choice

    def enter(self, row: Row) -> None:
        """Call it once it has its first token, and the rest of its prompt's work is queued."""
        for holder in self._holders:
            holder.enter(self.batch.index(row), row, row.prompt_length)
        row.state = {}

    def step(self, tokens: int) -> Tensor:
        """All but the first of each row's tokens are drafted, so it may have fewer."""
        tokens = self.drafter.draft(self.batch, tokens) if self.drafter else tokens
        return self.steps([row.slot for row in self.batch], tokens)

    def choose(self, logits: Tensor, form: Form | None = None) -> Choice:
        """A row with a grammar must have read all its tokens."""
        rows, state = list(self.batch), self._sampler.of_step(*logits.shape[:2])
        form = form or self._form(rows)
        self._constrain(rows, state)

        def choose() -> Tensor:
            return self._sampler.choose(logits.detach(), state, form)

        tokens = choose() if form is Form.SORTED else self._replay(logits.shape, form, logits.data_ptr())(choose)
        return Choice(rows, logits, tokens)

    def _form(self, rows: Sequence[Row]) -> Form:
        return max(Form.of(row.request, self._sampler.vocabulary) for row in rows)

    def _constrain(self, rows: Sequence[Row], state: SimpleNamespace) -> None:
        for index, row in enumerate(rows):
            if (grammar := row.request.settings.grammar) and not row.request.has_ended:
                try:
                    self._sampler.allow(state, index, grammar.compute_bitmask())
                except Exception as error:
                    row.request.fail(error)
