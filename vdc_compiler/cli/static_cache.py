"""The KV cache of the step that the commands time and check: a fixed number of rows, as in a `StaticCache`.

It takes its shapes from a cache that the model has written. Every layer keeps all of its rows, even under a sliding
window: the mask hides the old ones, attention skips them, and no step has to move the rest.
"""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers import Cache, cache_utils

from ..decoding.hf.cache import ATTENTION_LAYERS, has_rows
from ..ir.errors import CompileError

_HYBRID_LAYERS = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class _AttentionLayer(cache_utils.StaticLayer):
    def __init__(self, keys: Tensor, values: Tensor, length: Tensor) -> None:
        self.keys, self.values, self.cumulative_length, self.max_cache_len = keys, values, length, keys.shape[2]
        self.is_initialized, self.dtype, self.device, self.batch_size = True, keys.dtype, keys.device, len(keys)


class _HybridLayer(_AttentionLayer, cache_utils.LinearAttentionAndStaticFullAttentionLayer):
    """Rows of keys and values, and a recurrent state beside them."""


def static_copy(layers: Iterable[Any], length: int, capacity: int, counters: Iterator[Tensor]) -> Cache:
    """Of `layers`, which have seen `length` tokens. Each layer with rows takes one of `counters`."""

    def widened(rows: Tensor) -> Tensor:
        """A layer with a sliding window has only the last of its rows."""
        whole = rows.new_zeros(*rows.shape[:2], capacity, rows.shape[3])
        whole[:, :, length - rows.shape[2] : length] = rows
        return whole

    def copied(layer: Any) -> Any:
        if not has_rows(layer):
            return deepcopy(layer)
        if type(layer) not in (*ATTENTION_LAYERS, *_HYBRID_LAYERS):
            raise CompileError(f"No decode step can be built over a cache with a {type(layer).__name__}.")
        attention = _AttentionLayer(widened(layer.keys), widened(layer.values), next(counters))
        if type(layer) in ATTENTION_LAYERS:
            return attention
        hybrid: Any = object.__new__(_HybridLayer)
        state = {name: value for name, value in vars(layer).items() if name not in vars(attention)}
        vars(hybrid).update(deepcopy(state) | vars(attention))
        return hybrid

    return Cache(layers=list(map(copied, layers)))
