"""LongRoPE, whose frequencies change once a batch is longer than the model's original context."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def longrope_limit(config: Any) -> int | None:
    """The most tokens that take the short frequencies, in any type of layer."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    settings = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    limits = (each["original_max_position_embeddings"] for each in settings if each.get("rope_type") == "longrope")
    return min(limits, default=None)


class BothRopes(Module):
    """Stands for a rotary embedding that would branch on the positions, or change its own buffer."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.limit = rotary.config.rope_parameters["original_max_position_embeddings"]
        self.short, self.long = _as_at(rotary, 0), _as_at(rotary, self.limit)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        is_long = position_ids.max() >= self.limit
        pairs = zip(self.long(x, position_ids), self.short(x, position_ids), strict=True)
        return tuple(torch.where(is_long, long, short) for long, short in pairs)


def _as_at(rotary: Any, position: int) -> Module:
    """A copy that keeps the frequencies which the module itself takes at that position."""
    clone, frequencies = copy(rotary), rotary.inv_freq
    clone._buffers = rotary._buffers | {"inv_freq": frequencies.clone()}
    clone(frequencies, torch.full((1, 1), position, device=frequencies.device))
    clone.rope_type = "default"
    return clone
