"""Gives a recurrent layer's mixer a step's tokens one at a time, so that the state after each can be kept.

Its own path for several tokens is a prompt's: it is slow for a few, and shows only the last state. The projections at
both ends still take all the tokens at once, so their weights are read once.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import Cache


def mixer_of(module: Module) -> int | None:
    """The number of the cache's layer that this module uses, unless it leaves that to a module inside it."""

    def takes_a_cache(part: Module) -> bool:
        names = inspect.signature(part.forward).parameters if "layer_idx" in vars(part) else ()
        return any("cache" in name or "past" in name for name in names)

    return vars(module)["layer_idx"] if list(filter(takes_a_cache, module.modules())) == [module] else None


class _Turn:
    """What a mixer's children see of the token that it is at. It is empty between two steps."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.tokens: Any = None
        self.token: Any = None
        self.number = 0
        self.projected: Any = None  # of all the tokens, by the child's name
        self.last_call: Any = None  # a child, its input and its result


class _Projection(Module):
    def __init__(self, name: str, child: Module, turn: _Turn) -> None:
        super().__init__()
        self.name, self.child, self.turn = name, child, turn

    @property
    def weight(self) -> Any:
        return self.child.weight

    def forward(self, x: Tensor) -> Tensor:
        turn = self.turn
        if x is not turn.token:
            turn.last_call = self.child, x, self.child(x)
            return turn.last_call[2]
        if self.name not in turn.projected:
            turn.projected[self.name] = self.child(turn.tokens)
        return turn.projected[self.name][:, turn.number, None].clone(memory_format=torch.contiguous_format)


class TokenByToken(Module):
    def __init__(self, mixer: Any) -> None:
        """The mixer must be a copy, since its linear layers are replaced."""
        super().__init__()
        self.mixer, self.turn = mixer, _Turn()
        for name, child in mixer._modules.items():
            if hasattr(child, "in_features"):
                mixer._modules[name] = _Projection(name, child, self.turn)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        cache = next(value for value in (*args, *kwargs.values()) if isinstance(value, Cache))
        kwargs = {name: None if name == "attention_mask" else value for name, value in kwargs.items()}  # no padding
        turn, results, last_calls = self.turn, [], []
        turn.tokens, turn.projected = hidden_states, {}
        for number in range(hidden_states.shape[1]):
            if number:
                cache.layers[self.mixer.layer_idx].keep_version()
            turn.token, turn.number = hidden_states[:, number, None], number
            results.append(self.mixer(turn.token, *args, **kwargs))
            if turn.last_call is not None and turn.last_call[2] is results[-1]:
                last_calls.append(turn.last_call)
        turn.clear()
        if len(last_calls) < len(results):
            return torch.cat(results, dim=1)
        return last_calls[0][0](torch.cat([x for _, x, _ in last_calls], dim=1))  # the results so far are dead code
