"""The accuracy gate: against a reference in higher precision, we may err about as much as eager does, and no more."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .models import prefill, static_cache

_RMSE_FACTOR, _WORST_FACTOR = 1.5, 3.0
_FLOOR = 2 * torch.finfo(torch.float32).eps  # for where eager is exact
_CHAOS = 0.1  # where eager's own relative error is above this, even zeros would pass
_FLOAT64_PARAMETERS = 2e9  # above this, the reference is float32


@dataclass(frozen=True)
class Verdict:
    """Errors relative to the reference's root mean square."""

    rmse: float
    eager_rmse: float
    worst: float
    eager_worst: float

    @property
    def is_void(self) -> bool:
        return not self.eager_rmse <= _CHAOS

    @property
    def passed(self) -> bool:
        return (
            not self.is_void
            and self.rmse <= max(_RMSE_FACTOR * self.eager_rmse, _FLOOR)
            and self.worst <= max(_WORST_FACTOR * self.eager_worst, 4 * _FLOOR)
        )


def judge(ours: Tensor, eager: Tensor, reference: Tensor) -> Verdict:
    def rms(values: Tensor) -> float:
        return float(values.square().mean().sqrt())

    scale = rms(reference.double()) or 1.0
    own, eagers = ((result.double() - reference).abs() / scale for result in (ours, eager))
    return Verdict(rms(own), rms(eagers), float(own.max()), float(eagers.max()))


def precise_type(model: Any) -> torch.dtype:
    return torch.float64 if model.num_parameters() < _FLOAT64_PARAMETERS else torch.float32


@dataclass(frozen=True)
class Decoding:
    """Forced steps after a prompt. The first request has no padding; each next one has `padding` tokens more."""

    batch: int = 1
    tokens: int = 1
    prompt: int = 128
    steps: int = 32
    capacity: int = 1024
    padding: int = 0

    @torch.no_grad()
    def run(self, model: Any, step: Callable[..., Any]) -> dict[str, Tensor]:
        length = self.prompt + self.steps * self.tokens
        ids = torch.randint(model.config.vocab_size, (self.batch, length), generator=torch.Generator().manual_seed(0))
        mask = torch.arange(self.capacity) >= self.padding * torch.arange(self.batch)[:, None]
        ids, mask, cache = ids.to(model.device), mask.to(model.device), static_cache(model, self.batch, self.capacity)
        inputs = {"past_key_values": cache} | ({"attention_mask": mask} if self.padding else {})
        prefill(model, ids[:, : self.prompt], **inputs)
        news = ids[:, self.prompt :].split(self.tokens, dim=1)
        logits = [step(new.clone(memory_format=torch.contiguous_format), **inputs).logits for new in news]
        rows = [rows[:, :, self.prompt : length] for layer in cache.layers for rows in (layer.keys, layer.values)]
        return {"logits": torch.stack(logits), "cache": torch.cat(rows, dim=2)}

    def judge(self, model: Any, step: Callable[..., Any]) -> dict[str, Verdict]:
        """`step` stands in for the model. Its logits and the rows that it adds to the cache are both judged.

        The model becomes the reference, in place, because a large one leaves no room for a copy.
        """
        ours, eager = self.run(model, step), self.run(model, model)
        precise = model.to(precise_type(model))
        reference = self.run(precise, precise)
        return {name: judge(ours[name], eager[name], reference[name]) for name in ours}
