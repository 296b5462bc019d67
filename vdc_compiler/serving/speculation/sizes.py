"""Chooses how many tokens each row has in the next step, from the acceptance that is seen."""

from collections.abc import Callable, Sequence

from ...frontend.rows import planned_rows
from ...ir.target import MAX_LAUNCH_ROWS

_MEMORY = 0.85  # the weight that all earlier cycles keep at the next
_MOST_PRICE = 0.5  # Whoever has asked for a costlier draft gets it while most of it is accepted.
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 128  # plain steps, between two tries of a draft that has not paid


def sizes_up_to(most: int) -> list[int]:
    """Each takes traces and kernels of its own, so there are few."""
    return sorted({1, most, *(size for size in (2, 4, 8) if 3 * size <= 2 * most)})


def fits(rows: int, tokens: int) -> bool:
    return planned_rows(rows) * tokens <= MAX_LAUNCH_ROWS


class StepSizes:
    """It takes each drafted token to be accepted with the same chance, if the one before it is."""

    def __init__(self, most: int, price: Callable[[int], float]) -> None:
        """`price` gives the share of a plain step that one more token adds, for a number of rows."""
        self.all, self._price = sizes_up_to(most), lambda rows: min(price(rows), _MOST_PRICE)
        self.drafted = self.accepted = 0
        self._hits, self._misses = 2.0, 0.2  # hopeful, so that the first draft is the longest
        self._pause, self._paused = _FIRST_PAUSE, 0

    def next(self, rows: int, room: int) -> int:
        if not (sizes := [size for size in self.all[1:] if rows and size <= room and fits(rows, size)]):
            return 1
        chance, price = self._hits / (self._hits + self._misses), self._price(rows)
        if paying := [size for size in sizes if chance ** (size - 1) >= price]:
            self._pause, self._paused = _FIRST_PAUSE, 0
            return paying[-1]
        self._paused += 1
        return sizes[0] if self._paused > self._pause else 1

    def begin(self, size: int) -> None:
        """A step of that size is queued. Its result comes a few steps later, which need not repeat a try."""
        if size > 1 and self._paused > self._pause:
            self._pause, self._paused = min(2 * self._pause, _LONGEST_PAUSE), 0

    def observe(self, size: int, kept: Sequence[int]) -> None:
        """A step of that size has given each of its rows so many tokens."""
        if not kept:
            return
        hits, misses = sum(kept) - len(kept), sum(count < size for count in kept)
        self.drafted, self.accepted = self.drafted + (size - 1) * len(kept), self.accepted + hits
        self._hits = _MEMORY * self._hits + hits / len(kept)
        self._misses = _MEMORY * self._misses + misses / len(kept)
        if hits / (hits + misses) >= self._price(len(kept)):  # It has paid, so the next try is now.
            self._pause = self._paused = _FIRST_PAUSE
