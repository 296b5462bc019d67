"""Decides which requests have rows and pages. It keeps only books, and starts no work.

Requests are served in their order. When the pages run out, the youngest gives its own up and is recomputed later. A row
that is alone always fits, so the oldest always goes on.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..decoding.pages import PAGE_TOKENS
from ..ir.expr.index import ceil_div
from .prefixes import PrefixCache
from .request import Request, Row

_LEAST_KEPT_PREFIX = 2 * PAGE_TOKENS  # To keep a recurrent state, a prompt takes one more chunk.


class Part(NamedTuple):
    """Some tokens of a row's prompt."""

    row: Row
    tokens: range

    @property
    def is_last(self) -> bool:
        return self.tokens.stop == self.row.prompt_length


class Scheduler:
    def __init__(self, cache: PrefixCache, rows: int, is_recurrent: bool) -> None:
        self.cache, self._is_recurrent = cache, is_recurrent
        self.waiting = deque[Request]()
        self.rows: dict[Request, Row] = {}
        """From the oldest to the youngest."""
        self.recomputed = 0
        self._prompting: Row | None = None  # Only the youngest can be in its prompt.
        self.in_chunk = set[Row]()
        """Those whose parts are being queued."""
        self._slots = list(reversed(range(rows)))

    def has(self, row: Row) -> bool:
        return self.rows.get(row.request) is row

    @property
    def stepping(self) -> list[Row]:
        rows = (row for row in self.rows.values() if row is not self._prompting and row not in self.in_chunk)
        return [row for row in rows if row.wants_a_step]

    @property
    def can_step_in_chunk(self) -> bool:
        """Whether a step would leave the youngest its pages, to which its chunk is writing."""
        return all(pool.available >= len(self.rows) - len(self.in_chunk) for pool in self.cache.pools)

    def remove(self, request: Request) -> None:
        if row := self.rows.pop(request, None):
            self.cache.clear(row.slot)
            self._slots.append(row.slot)
            self.in_chunk.discard(row)
            self._prompting = None if row is self._prompting else self._prompting

    def put_back(self, row: Row) -> None:
        """It must be the youngest, so that the order holds."""
        self.remove(row.request)
        self.waiting.appendleft(row.request)
        self.recomputed += 1

    def next_chunk(self, room: Callable[[int], int], most_parts: int) -> list[Part]:
        """Parts of prompts, whose pages are now held. `room` gives the most tokens that may follow a past."""
        parts, used = list[Part](), 0
        while len(parts) < most_parts and (row := self._prompting or self._admit()):
            past = self.cache.lengths[row.slot]
            longest_past = max([past, *(part.tokens.start for part in parts)])
            part = Part(row, range(past, min(self._pause(row, past), past + room(longest_past) - used)))
            if (parts and not part.is_last) or not self.cache.has_room(row.slot, part.tokens.stop, len(part.tokens)):
                break
            self.cache.extend(row.slot, part.tokens.stop, len(part.tokens))
            parts.append(part)
            self.in_chunk.add(row)
            if not part.is_last:
                break
            self._prompting, used = None, used + len(part.tokens)
        return parts

    def finish_part(self, part: Part) -> None:
        """Call it once the part's work is queued."""
        row, length = part.row, part.tokens.stop
        self.in_chunk.remove(row)
        self.cache.share(row, length)
        if self._is_recurrent and not part.is_last and length == _last_page_end(row):
            self.cache.keep_state(row)
        self.cache.extend(row.slot, length)  # which frees the pages behind its windows

    @property
    def room(self) -> int:
        """The most tokens that a step can add to each row."""
        return self.cache.context - max((row.greatest_length for row in self.stepping), default=0)

    def next_step(self, tokens: int) -> list[Row]:
        """The rows that take a step, each of which now has the pages for that many more tokens."""
        cache, rows = self.cache, list[Row]()
        for row in self.stepping:
            length, unsure = row.greatest_length + tokens, sum(row.unread) + tokens
            takes_a_page = ceil_div(length, PAGE_TOKENS) > ceil_div(cache.lengths[row.slot], PAGE_TOKENS)
            while self.has(row) and takes_a_page and not cache.has_room(row.slot, length, unsure):
                self.put_back(next(reversed(self.rows.values())))
            if self.has(row):
                cache.extend(row.slot, length, unsure)
                rows.append(row)
        return rows

    def _admit(self) -> Row | None:
        """The next request gets a row if its prompt fits, beside a further page for each other row."""
        if not (self.waiting and self._slots):
            return None
        request, cache = self.waiting[0], self.cache
        row = Row(request, self._slots[-1], len(request.tokens))
        cache.reuse_prefix(row, self._is_recurrent)
        if not cache.has_room(row.slot, row.prompt_length, 0, spare=len(self.rows)):
            cache.clear(row.slot)
            return None
        if not request.generated:
            request.stream.reused_tokens = cache.lengths[row.slot]
        self.rows[self.waiting.popleft()] = self._prompting = row
        self._slots.pop()
        return row

    def _pause(self, row: Row, past: int) -> int:
        """Where its next chunk ends at the latest."""
        end = _last_page_end(row)
        keeps_state = self._is_recurrent and past < end and end - row.request.stream.reused_tokens >= _LEAST_KEPT_PREFIX
        return end if keeps_state else row.prompt_length


def _last_page_end(row: Row) -> int:
    return (row.prompt_length - 1) // PAGE_TOKENS * PAGE_TOKENS
