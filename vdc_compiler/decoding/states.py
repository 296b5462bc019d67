"""The states of recurrent layers. A step that overwrote them could be neither repeated nor taken back.

So each row has a ring of versions, and its state after `n` tokens is version `n % VERSIONS`. A step reads one version
and writes the next, and so moves no more bytes than an update in place.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

VERSIONS = 4
"""One for each step that the loop has queued, and one for the last token that it has given out."""


class RecurrentStates:
    def __init__(self) -> None:
        self.rings: dict[Hashable, Tensor] = {}
        """Each is `[row, version, ...]`."""
        self._oldest: list[int] = []  # the least length of each row whose state is still there

    def load(self, name: Hashable, state: Tensor, length: int) -> None:
        """The state of every row, after that many tokens."""
        self.rings[name] = state.new_empty(len(state), VERSIONS, *state.shape[1:])
        self.after(name, length).copy_(state)
        self._oldest = [length] * len(state)

    def after(self, name: Hashable, length: int) -> Tensor:
        return self.rings[name][:, length % VERSIONS]

    def join(self, rows: int) -> None:
        """They start from zeros."""
        self._oldest += [0] * rows
        self.rings = {name: torch.cat([x, x.new_zeros(rows, *x.shape[1:])]) for name, x in self.rings.items()}

    def leave(self, row: int) -> None:
        del self._oldest[row]
        self.rings = {name: torch.cat([x[:row], x[row + 1 :]]) for name, x in self.rings.items()}

    def advance(self, lengths: Sequence[int]) -> None:
        """A step is about to make the rows that long."""
        if self.rings:
            self._oldest = [max(old, length + 1 - VERSIONS) for old, length in zip(self._oldest, lengths, strict=True)]

    def holds(self, row: int, length: int) -> bool:
        return not self.rings or length >= self._oldest[row]
