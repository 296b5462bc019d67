"""Moves states between transformers' recurrent layers and our rings, and shows the rings to a model as such a layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ..compiled import first_rows, mark_varying
from ..states import RecurrentStates

_STATES = ("conv_states", "recurrent_states")  # each is a dictionary, whose unused entries are None
_LENGTH = "cumulative_length_linear"  # only in newer versions


def states_in(layers: Sequence[Any]) -> Iterator[tuple[tuple[int, str, int], Tensor]]:
    """Each state, under the number of its layer, its attribute and its key."""
    for number, layer in enumerate(layers):
        for kind in _STATES:
            held = getattr(layer, kind, {})
            yield from (((number, kind, key), state) for key, state in held.items() if state is not None)


def layers_with_states(states: RecurrentStates) -> set[int]:
    return {name[0] for name in states.rings if isinstance(name, tuple)}


def counts_tokens(layer: Any) -> bool:
    return not isinstance(layer, LinearAttentionLayer) or hasattr(layer, _LENGTH)


def load_states(states: RecurrentStates, layers: Sequence[Any], length: int) -> None:
    for name, state in states_in(layers):
        states.load(name, state, length)


def store_states(states: RecurrentStates, layers: Sequence[Any], length: int) -> None:
    """Brings the layers to where they are after that many tokens."""
    for name, state in states_in(layers):
        state.copy_(states.after(name, length))
        if counts_tokens(layer := layers[name[0]]):
            getattr(layer, _LENGTH).fill_(length)


@dataclass
class Rings:
    """What a step needs of one layer."""

    settings: dict[str, Any]  # the layer's attributes, but for its tensors
    rings: dict[str, dict[int, Tensor | None]]

    @staticmethod
    def of(states: RecurrentStates, layer: Any, number: int) -> "Rings":
        def ring(kind: str, key: int) -> Tensor | None:
            found = states.rings.get((number, kind, key))
            return None if found is None else mark_varying(found, 0)

        settings = {name: value for name, value in vars(layer).items() if name not in (*_STATES, _LENGTH)}
        return Rings(settings, {kind: {key: ring(kind, key) for key in getattr(layer, kind)} for kind in _STATES})

    def first_rows(self, count: int) -> "Rings":
        def first(ring: Tensor | None) -> Tensor | None:
            return None if ring is None else first_rows(ring, count)

        return Rings(self.settings, {kind: {k: first(x) for k, x in each.items()} for kind, each in self.rings.items()})

    @property
    def tensors(self) -> list[Tensor]:
        return [ring for rings in self.rings.values() for ring in rings.values() if ring is not None]


class RingLayer(LinearAttentionLayer):
    """One layer during one step. The model changes a gathered copy of the states, which the backend never makes."""

    def __init__(self, layer: Rings, rows: Tensor, versions: Tensor, length: Tensor) -> None:
        """`versions` are `[row, token + 1]`: before the step, and after each of its tokens."""
        for name, value in layer.settings.items():
            setattr(self, name, value)
        for kind, rings in layer.rings.items():
            setattr(self, kind, {key: None if x is None else x[rows, versions[:, 0]] for key, x in rings.items()})
        setattr(self, _LENGTH, length.clone())
        self._rings = [
            (kind, key, x) for kind, rings in layer.rings.items() for key, x in rings.items() if x is not None
        ]
        self._rows, self._versions = rows, versions[:, 1:]
        self._kept: list[list[Tensor]] = [[] for _ in self._rings]

    def keep_version(self) -> None:
        """Call it between two tokens."""
        for kept, (kind, key, _) in zip(self._kept, self._rings, strict=True):
            kept.append(getattr(self, kind)[key].clone())

    def write(self) -> None:
        """A convolution's states are small, and take one write for all tokens. Others are written as they are made."""
        for kept, (kind, key, ring) in zip(self._kept, self._rings, strict=True):
            states = [*kept, getattr(self, kind)[key]]
            if kept and kind == "conv_states":
                ring[self._rows[:, None], self._versions] = torch.stack(states, dim=1)
            else:
                for version, state in zip(self._versions.unbind(1), states, strict=True):
                    ring[self._rows, version] = state
