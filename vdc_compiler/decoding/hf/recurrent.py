"""Moves states between transformers' recurrent layers and our rings, and shows the rings to a model as such a layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ..compiled import mark_varying
from ..states import RecurrentStates

_STATES = ("conv_states", "recurrent_states")  # each is a dictionary, whose unused entries are None
_LENGTH = "cumulative_length_linear"  # only in newer versions


def states_in(layers: Sequence[Any]) -> Iterator[tuple[tuple[int, str, int], Tensor]]:
    """Each state, under the number of its layer, its attribute and its key."""
    for number, layer in enumerate(layers):
        for kind in _STATES:
            held = getattr(layer, kind, {})
            yield from (((number, kind, key), state) for key, state in held.items() if state is not None)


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

    @property
    def tensors(self) -> list[Tensor]:
        return [ring for rings in self.rings.values() for ring in rings.values() if ring is not None]


class RingLayer(LinearAttentionLayer):
    """One layer during one step. The model changes a gathered copy of the states, which the backend never makes."""

    def __init__(self, layer: Rings, rows: Tensor, versions: Tensor, length: Tensor) -> None:
        for name, value in layer.settings.items():
            setattr(self, name, value)
        for kind, rings in layer.rings.items():
            setattr(self, kind, {key: None if ring is None else ring[rows, versions] for key, ring in rings.items()})
        setattr(self, _LENGTH, length.clone())
        self._rings = layer.rings

    def write(self, rows: Tensor, versions: Tensor) -> None:
        for kind, rings in self._rings.items():
            for key, ring in rings.items():
                if ring is not None:
                    ring[rows, versions] = getattr(self, kind)[key]
