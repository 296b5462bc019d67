"""The KV cache: pages of a pool, in which each row of the batch has a length and a page table of its own.

Layers with the same sliding window share a table, so page `p` is at index `p` of each one's tensors. All bookkeeping is
on the host. It reaches the device in stream order, so a page may be freed while steps that read it are still queued.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from heapq import heappop, heappush
from itertools import count, groupby
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ir.expr.index import ceil_div
from ..ir.target import MAX_STEP_TOKENS
from .states import RecurrentStates

PAGE_TOKENS = 128
"""Enough for a whole tile of keys, which is then a few bulk copies."""

NO_PAGE = 0  # A table names this page wherever its row has none. No live key is in it.
MIN_TABLE_PAGES = 8
_FREELY_RESERVED_BYTES = 1 << 30  # Above this, room for tokens that may never come is limited to half the free memory.


class KvFormat(NamedTuple):
    """What one layer stores."""

    heads: tuple[int, int]  # of the keys and of the values
    sizes: tuple[int, int]
    dtype: torch.dtype
    window: int | None  # a token attends to this many, itself included

    @staticmethod
    def of(keys: Tensor, values: Tensor, window: int | None = None) -> KvFormat:
        """Each is `[..., head, token, :]`."""
        return KvFormat((keys.shape[-3], values.shape[-3]), (keys.shape[-1], values.shape[-1]), keys.dtype, window)

    @property
    def page_bytes(self) -> int:
        return int(np.dot(self.heads, self.sizes)) * PAGE_TOKENS * self.dtype.itemsize


class Pool:
    """The pages of the layers that have one window."""

    def __init__(self, formats: Mapping[int, KvFormat], pages: int, device: torch.device) -> None:
        self.window = next(iter(formats.values())).window
        self.layers = {
            number: [
                torch.empty(pages + 1, heads, PAGE_TOKENS, size, dtype=form.dtype, device=device)
                for heads, size in zip(form.heads, form.sizes, strict=True)
            ]
            for number, form in formats.items()
        }
        """Each layer's keys and values, as `[page, head, token, :]`."""

        self.pages, self.free = pages, list(range(1, pages + 1))  # a heap, so that a row's pages tend to be adjacent
        self.table = np.full((0, MIN_TABLE_PAGES), NO_PAGE, np.int32)
        self._dirty = [NO_PAGE]
        self._uploaded, self._is_stale = torch.empty(0, dtype=torch.int32, device=device), True

    def first_page(self, position: int) -> int:
        """The first that the token at this position attends to."""
        return max(position - self.window + 1, 0) // PAGE_TOKENS if self.window else 0

    def needed(self, length: int, new_tokens: int) -> tuple[int, int]:
        """The start and the stop of a row's pages, without those behind the windows of its last `new_tokens`."""
        return self.first_page(length - new_tokens - MAX_STEP_TOKENS), ceil_div(length, PAGE_TOKENS)

    def hold(self, row: int, length: int, new_tokens: int) -> None:
        """Gives a row the pages that it needs, and frees those before them."""
        pages, (first, stop) = self.table[row], self.needed(length, new_tokens)
        if first and pages[:first].any():
            self.release(pages[:first])
        if stop and pages[stop - 1] == NO_PAGE:
            for page in first + np.flatnonzero(pages[first:stop] == NO_PAGE):
                pages[page] = self._take()

    def release(self, pages: np.ndarray) -> None:
        """`pages` is a part of the table."""
        for page in pages[pages != NO_PAGE].tolist():
            heappush(self.free, page)
        pages[:], self._is_stale = NO_PAGE, True

    def _take(self) -> int:
        if not self.free:
            self._enlarge()
        self._dirty.append(page := heappop(self.free))
        self._is_stale = True
        return page

    def _enlarge(self) -> None:
        """The last resort, for rows that outgrow all that could be reserved. It moves one tensor at a time."""
        more = ceil_div(self.pages, 4)
        for tensors in self.layers.values():
            tensors[:] = (torch.cat([x, x.new_empty(more, *x.shape[1:])]) for x in tensors)
        self.free += range(self.pages + 1, self.pages + 1 + more)
        self.pages += more

    def clear_new_pages(self) -> None:
        """Call it before they are used. Attention that is written out multiplies dead rows by zero, and keeps NaN."""
        if self._dirty:
            runs, self._dirty = _runs(set(self._dirty)), []
            torch._foreach_zero_([x[run] for tensors in self.layers.values() for x in tensors for run in runs])

    def on_device(self) -> Tensor:
        """The table, at the same address for as long as it has the same shape."""
        self.clear_new_pages()
        if self._uploaded.shape != self.table.shape:
            self._uploaded, self._is_stale = self._uploaded.new_empty(self.table.shape), True
        if self._is_stale:
            self._uploaded.copy_(torch.from_numpy(self.table.copy()), non_blocking=True)
            self._is_stale = False
        return self._uploaded


def _runs(pages: Iterable[int]) -> list[slice]:
    groups = (list(group) for _, group in groupby(enumerate(sorted(pages)), lambda pair: pair[1] - pair[0]))
    return [slice(group[0][1], group[-1][1] + 1) for group in groups]


class Span(NamedTuple):
    """Some tokens of one row."""

    row: int
    tokens: range


class Stored(NamedTuple):
    """Where one layer holds some tokens."""

    keys: Tensor  # [page, head, token, :]
    values: Tensor
    places: Tensor | range  # [2, token]: each one's page and its place in that; or their places in the first page


class PagedCache:
    """Rows are numbered as in the batch. When one leaves, those after it move up."""

    def __init__(
        self, formats: Sequence[KvFormat | None], pools: Sequence[Pool], rows: int, device: torch.device
    ) -> None:
        """That many empty rows. A layer has no format if it stores no keys."""
        self.formats, self.pools, self.device, self.lengths = formats, pools, device, list[int]()
        self.pool_of = {number: pool for pool in pools for number in pool.layers}
        self.tensors_of = {number: pool.layers[number] for number, pool in self.pool_of.items()}
        self.states = RecurrentStates()
        self.join(rows)

    def part(self, layers: range) -> PagedCache:
        """As a model sees it that has only these layers, numbered from 0. It has the same rows and pages."""
        part, paged = copy(self), [number for number in self.pool_of if number in layers]
        part.formats, part.states = self.formats[layers.start : layers.stop], RecurrentStates()
        part.pool_of = {number - layers.start: self.pool_of[number] for number in paged}
        part.tensors_of = {number - layers.start: self.tensors_of[number] for number in paged}
        part.pools = list(dict.fromkeys(part.pool_of.values()))
        return part

    @property
    def capacity(self) -> int:
        """The tokens that a row's table has room for. It doubles when a row needs more, which moves no page."""
        return self.pools[0].table.shape[1] * PAGE_TOKENS

    def join(self, rows: int = 1) -> None:
        """Adds empty rows, after the others."""
        self.lengths += [0] * rows
        self.states.join(rows)
        for pool in self.pools:
            pool.table = np.pad(pool.table, ((0, rows), (0, 0)), constant_values=NO_PAGE)

    def leave(self, row: int) -> None:
        del self.lengths[row]
        self.states.leave(row)
        for pool in self.pools:
            pool.release(pool.table[row])
            pool.table = np.delete(pool.table, row, axis=0)

    def widen(self, length: int) -> None:
        while self.pools and length > self.capacity:
            for pool in self.pools:
                pool.table = np.pad(pool.table, ((0, 0), (0, pool.table.shape[1])), constant_values=NO_PAGE)

    def extend(self, row: int, length: int, new_tokens: int = 0) -> None:
        """Makes a row that long. If a step is to write its last `new_tokens`, all that they attend to stays."""
        self.widen(length)
        self.lengths[row] = length
        for pool in self.pools:
            pool.hold(row, length, new_tokens)

    def advance(self, tokens: int) -> None:
        """Makes room for a step of that many tokens in every row."""
        for row, length in enumerate(self.lengths):
            self.extend(row, length + tokens, tokens)
        self.states.advance(self.lengths)

    def take_back(self, row: int, tokens: int) -> None:
        """Forgets a row's last tokens. Its next ones overwrite them."""
        length = self.lengths[row] - tokens
        oldest = ((pool, max(length - pool.window + 1, 0)) for pool in self.pools if pool.window)
        is_freed = any(key < length and pool.table[row, key // PAGE_TOKENS] == NO_PAGE for pool, key in oldest)
        if length < 0 or is_freed or not self.states.holds(row, length):
            raise ValueError(f"Row {row} cannot take back {tokens} of its {self.lengths[row]} tokens.")
        self.lengths[row] = length


def pages_of_a_row(tokens: int, window: int | None) -> int:
    pages = ceil_div(tokens, PAGE_TOKENS)
    return min(pages, ceil_div(window + 2 * MAX_STEP_TOKENS, PAGE_TOKENS) + 1) if window else pages


def by_window(formats: Sequence[KvFormat | None]) -> dict[int | None, dict[int, KvFormat]]:
    """The layers of each pool."""
    layers: dict[int | None, dict[int, KvFormat]] = {}
    for number, form in enumerate(formats):
        if form:
            layers.setdefault(form.window, {})[number] = form
    return layers


def unequal(sizes: Iterable[int]) -> list[int]:
    """Of pools, each raised until no earlier one has it. A plan would take equal ones to be always equal."""
    chosen = list[int]()
    for size in sizes:
        chosen.append(next(pages for pages in count(size) if pages not in chosen))
    return chosen


def free_bytes(device: torch.device) -> int:
    """Of a GPU, with what torch's allocator holds unused."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def reserve(
    formats: Sequence[KvFormat | None], rows: int, needed: int, wanted: int, device: torch.device
) -> PagedCache:
    """Empty rows, with pages for `needed` tokens each and, if memory allows, for `wanted`."""

    def size_bytes(tokens: int) -> int:
        return rows * sum(form.page_bytes * pages_of_a_row(tokens, form.window) for form in formats if form)

    tokens, room, pools = max(needed, wanted), _FREELY_RESERVED_BYTES, list[Pool]()
    if size_bytes(tokens) > room and device.type == "cuda":
        room = free_bytes(device) // 2
    while tokens > needed and size_bytes(tokens) > room:
        tokens = needed + (tokens - needed) // 2
    groups = by_window(formats)
    sizes = unequal(rows * pages_of_a_row(tokens, window) for window in groups)
    try:
        for layers, pages in zip(groups.values(), sizes, strict=True):
            pools.append(Pool(layers, pages, device))
    except torch.OutOfMemoryError:
        pools.clear()
        raise torch.OutOfMemoryError(
            f"The KV cache for {rows} row(s) of {tokens:,} tokens takes {size_bytes(tokens) / 1e9:.1f} GB, "
            "which is more than is free. Shorten the prompt, or send fewer at once."
        ) from None
    return PagedCache(formats, pools, rows, device)


class Places:
    """Where some spans of tokens lie, one after another, for eager code to write or read in every layer."""

    def __init__(self, cache: PagedCache, spans: Sequence[Span]) -> None:
        self._cache = cache
        cache.widen(max(span.tokens.stop for span in spans))  # Tokens that have no page yet are read from `NO_PAGE`.
        rows = np.repeat([span.row for span in spans], [len(span.tokens) for span in spans])
        tokens = np.concatenate([np.arange(span.tokens.start, span.tokens.stop) for span in spans])
        self._count = len(tokens)
        # A gather is quicker in long runs. These never cross the end of a span or of a page.
        self._run_tokens = gcd(PAGE_TOKENS, *(end for _, each in spans for end in (each.start, each.stop)))
        self._at: dict[Pool, Tensor] = {}
        for pool in cache.pools:
            pool.clear_new_pages()
            at = np.stack([pool.table[rows, tokens // PAGE_TOKENS], tokens % PAGE_TOKENS])
            self._at[pool] = torch.from_numpy(at).to(cache.device, non_blocking=True)
        self._indices: dict[tuple[Pool, int, int, bool], Tensor] = {}

    def _index(self, pool: Pool, heads: int, run_tokens: int = 1, by_token: bool = False) -> Tensor:
        """The number of each run of vectors in a layer's tensor, in the order `[head, token]` or `[token, head]`."""
        if (key := (pool, heads, run_tokens, by_token)) not in self._indices:
            page, token = self._at[pool][:, ::run_tokens]
            head = torch.arange(heads, device=self._cache.device)[:, None]
            index = ((page * heads + head) * PAGE_TOKENS + token) // run_tokens
            self._indices[key] = (index.T if by_token else index).flatten()
        return self._indices[key]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Each is `[head, token, :]`. Tokens that are behind the layer's window are dropped."""
        pool = self._cache.pool_of[layer]
        for stored, new in zip(self._cache.tensors_of[layer], (keys, values), strict=True):
            by_token = new.stride(0) < new.stride(1)
            vectors = (new.transpose(0, 1) if by_token else new).to(stored.dtype).contiguous()
            _vectors(stored).index_copy_(0, self._index(pool, len(new), by_token=by_token), _vectors(vectors))

    def stored(self, layer: int) -> Stored | None:
        if not (pool := self._cache.pool_of.get(layer)):
            return None
        keys, values = self._cache.tensors_of[layer]
        return Stored(keys, values, self._at[pool])

    def read(self, layer: int) -> list[Tensor]:
        """The keys and the values, as `[head, token, :]`. Those behind the layer's window are arbitrary numbers."""
        pool, run = self._cache.pool_of[layer], self._run_tokens
        return [
            stored.view(-1, run * size).index_select(0, self._index(pool, heads, run)).view(heads, self._count, size)
            for stored in self._cache.tensors_of[layer]
            for _, heads, _, size in [stored.shape]
        ]


def _vectors(x: Tensor) -> Tensor:
    """In the widest elements that fit, since a thread of ATen's scatter moves one element."""
    vectors = x.view(-1, x.shape[-1])
    return vectors if vectors.shape[1] * x.itemsize % 8 else vectors.view(torch.int64)
