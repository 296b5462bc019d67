"""Packs a batch's prompts into chunks of one row, which have no padding between requests and a bounded length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir.expr.index import round_up
from .pages import Span

CHUNK_TOKENS = 2048
"""Enough for the tensor cores to run at their peak."""

_MIN_LENGTH, _LENGTHS_PER_OCTAVE = 16, 8


@dataclass(frozen=True)
class Chunk:
    live: list[Span]  # at most one for each row, in the order of the rows
    padding: list[Span]  # tokens that no other attends to, and that attend to none

    @property
    def spans(self) -> list[Span]:
        return [*self.live, *self.padding]

    @property
    def ends(self) -> np.ndarray:
        """Where each live span ends in the chunk."""
        return np.cumsum([len(span.tokens) for span in self.live], dtype=np.int64)

    @property
    def tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    @property
    def padded_tokens(self) -> int:
        """One of a few lengths, so that what a library or a tape has prepared for it is used again."""
        unit = (1 << self.tokens.bit_length()) // (2 * _LENGTHS_PER_OCTAVE)
        return round_up(self.tokens, max(unit, _MIN_LENGTH))

    def packed(self, values: np.ndarray, start: int) -> np.ndarray:
        """`values[..., row, token - start]` for each token, and zeros up to the padded length."""
        pieces = [values[..., row, tokens.start - start : tokens.stop - start] for row, tokens in self.spans]
        return np.concatenate([*pieces, np.zeros((*values.shape[:-2], self.padded_tokens - self.tokens), np.int64)], -1)


def chunks(firsts: Sequence[int], tokens: range, with_padding: bool, length: int) -> Iterator[Chunk]:
    """`tokens` of every row, which is padding before its entry of `firsts`."""
    chunk, room = Chunk([], []), length
    for row, first in enumerate(firsts):
        padding = max(first - tokens.start, 0)
        for is_live, left in ((False, tokens[: padding * with_padding]), (True, tokens[padding:])):
            while left:
                if not room:
                    yield chunk
                    chunk, room = Chunk([], []), length
                (chunk.live if is_live else chunk.padding).append(Span(row, left[:room]))
                left, room = left[room:], max(room - len(left), 0)
    yield chunk
