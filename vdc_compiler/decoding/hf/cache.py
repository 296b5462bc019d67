"""Moves rows between transformers' caches and our pages, and shows the pages to a model as a `Cache`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache, cache_utils

from ..pages import PAGE_TOKENS, KvFormat, PagedCache, Places, Span, Stored
from .recurrent import counts_tokens, load_states, store_states

ATTENTION_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def self_attention_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def beside_cross_attention(cache: Cache, original: Any) -> Any:
    """`cache` in the place of the original's self-attention."""
    if isinstance(original, EncoderDecoderCache):
        return EncoderDecoderCache(cache, original.cross_attention_cache)
    return cache


def length_of(cache: Any) -> int:
    """The tokens that it has seen. In older versions a cache of recurrent layers alone does not know, and need not."""
    layers = self_attention_cache(cache).layers
    return int(cache.get_seq_length()) if any(map(counts_tokens, layers)) else 0


def has_rows(layer: Any) -> bool:
    """False for a recurrent layer, and for one that the model leaves empty because it reads another's keys."""
    return getattr(layer, "keys", None) is not None


def row_tensors(layers: Iterable[Any]) -> list[Tensor]:
    return [rows for layer in layers if has_rows(layer) for rows in (layer.keys, layer.values)]


def without_rows(layers: Sequence[Any], number: int) -> Any:
    """A layer that has no pages. A cache that was made without a configuration has no such layer until it is used."""
    return layers[number] if number < len(layers) else cache_utils.DynamicLayer()


def window_of(layer: Any) -> int | None:
    if isinstance(layer, cache_utils.StaticSlidingWindowLayer):
        return layer.max_cache_len
    return getattr(layer, "sliding_window", None)


def format_of(layer: Any) -> KvFormat | None:
    return KvFormat.of(layer.keys, layer.values, window_of(layer)) if has_rows(layer) else None


def load(pages: PagedCache, layers: Sequence[Any], length: int) -> None:
    """Fills the empty rows of `pages` from layers that have seen `length` tokens."""
    rows, places = range(len(pages.lengths)), dict[int, Places]()
    for row in rows:
        pages.extend(row, length)
    load_states(pages.states, layers, length)
    for number, layer in enumerate(layers):
        if has_rows(layer):
            # A static layer has more than `length` rows, and one with a sliding window has only the last of them.
            if (kept := min(layer.keys.shape[2], length)) not in places:
                places[kept] = Places(pages, [Span(row, range(length - kept, length)) for row in rows])
            places[kept].write(number, *(x[:, :, :kept].transpose(0, 1).flatten(1, 2) for x in row_tensors([layer])))


class OneSpan:
    """Some of the tokens of a cache with one row, which has seen `length`."""

    def __init__(self, layers: Sequence[Any], length: int, spans: Sequence[Span]) -> None:
        self._layers, self._length, ((_, self._tokens),) = layers, length, spans

    def _places(self, keys: Tensor) -> range:
        dropped = max(self._length - keys.shape[2], 0)  # by a sliding window
        return range(self._tokens.start - dropped, self._tokens.stop - dropped)

    def stored(self, layer: int) -> Stored | None:
        held = without_rows(self._layers, layer)
        return Stored(held.keys, held.values, self._places(held.keys)) if has_rows(held) else None

    def read(self, layer: int) -> list[Tensor]:
        places = self._places(self._layers[layer].keys)
        held = [rows[0, :, places.start : places.stop] for rows in row_tensors([self._layers[layer]])]
        copies = [rows.new_empty(len(rows), len(places), rows.shape[2]) for rows in held]
        for copy, rows in zip(copies, held, strict=True):
            copy[:, : rows.shape[1]] = rows
        return copies


class Reader:
    """The same tokens of every row of the pages, as `[row, head, token, :]`."""

    def __init__(self, pages: PagedCache, tokens: range) -> None:
        self._shape = len(pages.lengths), len(tokens)
        self._places = Places(pages, [Span(row, tokens) for row in range(len(pages.lengths))])

    def __call__(self, layer: int) -> list[Tensor]:
        return [x.unflatten(1, self._shape).transpose(0, 1) for x in self._places.read(layer)]


def append_to(cache: Any, pages: PagedCache, tokens: range) -> None:
    read = Reader(pages, tokens)
    for layer in sorted(pages.pool_of):
        cache.update(*read(layer), layer)
    store_states(pages.states, cache.layers, tokens.stop)


class ReadOnlyLayer(cache_utils.DynamicLayer):
    """For one eager step over the pages. A layer's rows are put together when it runs, and are not kept."""

    def __init__(self, read: Callable[[int], Sequence[Tensor]], number: int, length: int) -> None:
        super().__init__()
        self._read, self._number, self._length, self.is_initialized = read, number, length, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        old_keys, old_values = self._read(self._number)
        self._length += keys.shape[2]
        return torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)

    def get_seq_length(self) -> int:
        return self._length


class PagedLayer(cache_utils.StaticLayer):
    """One layer's pages, during one step. The backend copies neither the pool nor the rows that it gathers."""

    def __init__(self, keys: Tensor, values: Tensor, table: Tensor, place: Sequence[Tensor], length: Tensor) -> None:
        """`place` has the position of each new token, its page, and its row in that page."""
        self.keys, self.values, self.table, self.place, self.cumulative_length = keys, values, table, place, length
        self.is_initialized, self.max_cache_len = True, table.shape[1] * PAGE_TOKENS

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.cumulative_length = self.cumulative_length + keys.shape[2]
        return self._with_new_rows(self.keys, keys), self._with_new_rows(self.values, values)

    def _with_new_rows(self, pool: Tensor, new: Tensor) -> Tensor:
        """Gathering before the write says that no request reads another's new rows, which spares a search for them."""
        (position, page, row), new = self.place, new.to(pool.dtype)
        old = pool[self.table].transpose(1, 2).flatten(2, 3)
        pool[page, :, row] = new.transpose(1, 2)
        return old.scatter(2, position[:, None, :, None].expand_as(new), new)
