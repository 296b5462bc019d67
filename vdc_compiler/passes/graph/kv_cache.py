"""Finds where attention's keys and values really lie, behind the gathers and the updates of a KV cache."""

from dataclasses import dataclass, replace

import torch

from ...ir.builder import Builder
from ...ir.expr.index import Checked, axes
from ...ir.expr.scalar import Position, Read
from ...ir.expr.view import View
from ...ir.graph import Graph, Map, NewKvRows, Node, Pages, Scatter, Update
from ...ir.target import Target
from .new_kv_rows import CacheUpdate, rows_at_positions, rows_in_pages
from .paging import Paging
from .versions import Versions, seen_in

_MAX_PAGED_BYTES = 16 << 31  # the page table holds int32 offsets, in units of 16 bytes


@dataclass(frozen=True)
class KvCache:
    key: View
    value: View
    new_rows: NewKvRows | None = None
    pages: Pages | None = None


class CacheFinder:
    def __init__(self, graph: Graph, builder: Builder, target: Target) -> None:
        self._builder, self._target, self._versions = builder, target, Versions(graph.nodes)
        self._outputs = graph.outputs
        self._definitions: dict[object, Node] = {result: node for node in graph.nodes for result in node.results}

    def definition(self, x: View) -> Node | None:
        """The node whose result `x` is a view of."""
        return self._definitions.get(x.element.source) if isinstance(x.element, Read) else None

    def find(self, key: View, value: View, mask: View | None) -> KvCache:
        """Keys and values that the load engine can fetch. Those that it cannot are copied."""
        key, value = _without_repeated_heads(key, value)
        key_update, value_update = (self._last_update(self._behind_copies(x)) for x in (key, value))
        if key_update and value_update:
            old = key_update.before, value_update.before
            if new_rows := rows_at_positions(key_update, value_update):
                return self._uncopied(*old, new_rows)
            if (pagings := _pagings(*old)) and (
                new_rows := rows_in_pages(self._builder, pagings, mask, key_update, value_update, self._target)
            ):
                return self._in_memory(*old, new_rows)
        return self._uncopied(key, value)

    def _uncopied(self, key: View, value: View, new_rows: NewKvRows | None = None) -> KvCache:
        rows = self._behind_copies(key), self._behind_copies(value)
        return self._in_memory(*(rows if _pagings(*rows) else (key, value)), new_rows)

    def _behind_copies(self, x: View) -> View:
        while isinstance(copy := self.definition(x), Map) and isinstance(copy.value.element, Read):
            x = seen_in(x, copy.value)
        return x

    def _last_update(self, rows: View) -> CacheUpdate | None:
        node = self.definition(rows)
        if isinstance(node, Scatter):
            if node.result in self._outputs and not node.base.compact.strided:
                return None  # A cache that grows is copied anyway, and its old rows would take a second copy.
            return CacheUpdate(node.base, node.coordinates, node.source, seen_in(rows, node.base))
        if isinstance(node, Update) and isinstance(rows.element, Read):
            write = node.write
            before = self._versions.read(replace(node.result, version=node.result.version - 1), rows.element.offset)
            base = replace(write.target, buffer=before.source)  # type: ignore[arg-type]
            return CacheUpdate(base.view, write.coordinates, write.source, View(rows.shape, before))
        return None

    def _in_memory(self, key: View, value: View, new_rows: NewKvRows | None = None) -> KvCache:
        """Bulk copies fetch rows that are contiguous. Any others are gathered through a page table."""
        if _is_contiguous(key) or not (pagings := _pagings(key, value)):
            key, value = (x if _is_contiguous(x) else self._builder.define(x) for x in (key, value))
            return KvCache(key, value, new_rows)
        keys, values = pagings
        start = keys.start * key.dtype.itemsize // 16 if key.shape == value.shape else keys.start // key.shape[3]
        if keys.first.buffer.layout:  # only a launch knows whether the pool is small enough
            start = Checked(Position(start), _MAX_PAGED_BYTES // 16)
        starts = View(keys.starts.shape, Position(start).to(torch.int32))
        pages = Pages(self._builder.define(starts), 1 << (keys.first.shape[2] - 1).bit_length())
        return KvCache(keys.first.view, values.first.view, new_rows, pages)


def _is_contiguous(x: View) -> bool:
    strided = x.compact.strided
    return bool(strided and strided.streams and (x.shape[2] == 1 or strided.strides[2] == x.shape[3]))


def _without_repeated_heads(key: View, value: View) -> tuple[View, View]:
    """Undoes the repetition of heads with which models spell grouped-query attention."""
    heads = key.shape[1]

    def thinned(x: View, group: int) -> View:
        return x.along(1, heads // group, lambda head: head * group)

    def repeats(x: View, group: int) -> bool:
        by_group = x.reshape((x.shape[0], heads // group, group, *x.shape[2:]))
        return axes(by_group.shape)[2] not in by_group.element.free

    group = max(n for n in range(1, heads + 1) if heads % n == 0 and repeats(key, n) and repeats(value, n))
    return thinned(key, group), thinned(value, group)


def _pagings(key: View, value: View) -> tuple[Paging, Paging] | None:
    """Only if one page table serves both."""
    keys, values = Paging.of(key), Paging.of(value)
    if not (keys and values and keys.is_like(values)):
        return None
    pools = keys.first.buffer, values.first.buffer
    return (keys, values) if all(pool.layout or pool.size_bytes < _MAX_PAGED_BYTES for pool in pools) else None
