"""The cache that steps work on. It stays where it is from one request to the next, and a larger one is no new kernel.

A prompt goes into the cache that `generate` has made, and is copied from there. Every layer keeps all of its rows, even
under a sliding window: the mask hides the old ones, attention skips them, and no step has to move the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache, cache_utils

_MIN_CAPACITY = 1024
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")


def own_part(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def unsupported_cache(cache: Any) -> str | None:
    if cache is None:
        return "a model that keeps no cache of keys and values"
    if getattr(own_part(cache), "offloading", False):
        return "an offloaded cache"
    known = [getattr(cache_utils, name) for name in _LAYERS]
    unknown = [type(own) for own in own_part(cache).layers if type(own) not in known]
    return f"a cache with a {unknown[0].__name__}" if unknown else None


class _Layer(cache_utils.StaticLayer):
    """Its capacity is its tensors' size, which Dynamo is told may vary."""

    def __init__(self, like: Any, capacity: int) -> None:
        self.keys, self.values = (_rows(own, capacity) for own in (like.keys, like.values))
        self.cumulative_length = torch.zeros((), dtype=torch.int64, device=self.keys.device)
        self.is_initialized, self.dtype, self.device = True, self.keys.dtype, self.keys.device
        self.batch_size = len(self.keys)

    @property
    def max_cache_len(self) -> int:
        return self.keys.shape[2]


def _rows(like: Tensor, capacity: int) -> Tensor:
    rows = like.new_zeros(*like.shape[:2], capacity, like.shape[3])
    torch._dynamo.mark_dynamic(rows, 2)
    return rows


def _tensors(layers: Sequence[Any]) -> list[Tensor]:
    return [own for layer in layers for own in (layer.keys, layer.values)]


def _form(layers: Sequence[Any]) -> list[object]:
    return [(own.shape[:2], own.shape[3], own.dtype, own.device, own.is_inference()) for own in _tensors(layers)]


class StepCache:
    def __init__(self, like: Any, length: int) -> None:
        self.capacity = max(1 << length.bit_length(), _MIN_CAPACITY)
        self.cache = Cache(layers=[_Layer(layer, self.capacity) for layer in like.layers])
        rows = like.layers[0].keys
        self.mask = torch.ones(len(rows), self.capacity, dtype=torch.bool, device=rows.device)
        torch._dynamo.mark_dynamic(self.mask, 1)

    def can_take(self, cache: Any, length: int) -> bool:
        return length < self.capacity and _form(cache.layers) == _form(self.cache.layers)

    def take(self, cache: Any, length: int, mask: Tensor | None) -> None:
        """A layer with a sliding window has only the last of the `length` rows."""
        sources = [own if own.shape[2] <= length else own[:, :, :length] for own in _tensors(cache.layers)]
        whole, counters = _tensors(self.cache.layers), [layer.cumulative_length for layer in self.cache.layers]
        torch._foreach_zero_(whole)
        torch._foreach_zero_(counters)
        torch._foreach_add_(counters, length)
        kept = (own.shape[2] for own in sources)
        torch._foreach_copy_([own.narrow(2, length - n, n) for own, n in zip(whole, kept, strict=True)], sources)
        self.mask.fill_(True)
        if mask is not None:
            self.mask[:, : mask.shape[1]] = mask

    def give(self, cache: Any, rows: slice) -> None:
        for number, layer in enumerate(self.cache.layers):
            cache.update(layer.keys[:, :, rows], layer.values[:, :, rows], number)
