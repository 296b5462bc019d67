"""Finds the memory behind the graph's functional updates, so that caches are read and written where they lie.

It also puts in memory whatever a template streams.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..ir.builder import Builder
from ..ir.graph import Attention, FreshRows, Graph, Product, Scatter, Write, is_live
from ..ir.index import axes, fixed
from ..ir.scalar import HALF_TYPES, Buffer, Position, Scalar, apply, below
from ..ir.size import Extent, capacity, varies
from ..ir.target import MAX_QUERY_ROWS, Target
from ..ir.view import View

_NARROW_ROWS = 16
_WIDE_SMEM_BYTES = 160 * 1024  # for the stages of the input, and a ring beside them

Scatters = Mapping[Buffer | None, Scatter]


def legalise(graph: Graph, target: Target) -> Graph:
    scatters: Scatters = {node.result: node for node in graph.nodes if isinstance(node, Scatter)}
    builder = Builder("u")
    for node in graph.nodes:
        builder.origin = node.origin
        if isinstance(node, Attention):
            node = _streamable(builder, node, scatters)
        elif isinstance(node, Product) and _is_wide(node, target):
            in_memory = node.x.strided and node.x.strided.streams
            node = replace(node, x=node.x if in_memory else builder.define(node.x), wide=True)
        builder.nodes.append(node)
    writes = tuple(_touched_rows(write, scatters) for write in graph.writes)
    return replace(graph, nodes=tuple(builder.nodes), writes=writes)


def _is_wide(node: Product, target: Target) -> bool:
    plain = node.weight.dtype in HALF_TYPES and not node.picks
    return plain and node.x.shape[0] > _NARROW_ROWS and target.arch == 90 and target.smem_bytes >= _WIDE_SMEM_BYTES


def _touched_rows(write: Write, scatters: Scatters) -> Write:
    """An update that is copied back onto its own base writes only what it changed."""
    scatter = scatters.get(write.source.buffer)
    place = View(write.source.shape, write.target.view.at(*write.coordinates))
    if scatter is None or scatter.base != place or place.strided is None:
        return write
    return _touched_rows(Write(place.strided, scatter.coordinates, scatter.source, scatter.origin), scatters)


def _streamable(builder: Builder, node: Attention, scatters: Scatters) -> Attention:
    """Attention with keys and values that bulk copies can fetch, a mask in memory, and the span of its live keys."""
    key, value = _shared_heads(node.key, node.value)
    updates = scatters.get(key.buffer), scatters.get(value.buffer)
    fresh = None
    if updates[0] and updates[1] and updates[0].base.strided and (fresh := _fresh_rows(key, updates[0], updates[1])):
        key, value = updates[0].base, updates[1].base
    mask = node.mask and _distinct(node.mask)
    if mask and not (mask.compact.strided and mask.dtype in (torch.bool, torch.float32, key.dtype)):
        mask = builder.define(mask if mask.dtype == torch.bool else mask.to(torch.float32))
    return replace(
        node,
        key=_in_rows(builder, key),
        value=_in_rows(builder, value),
        mask=mask and mask.broadcast((*node.query.shape[:3], key.shape[2])),
        fresh=fresh,
        span=_span(builder, mask, key.shape[0], key.shape[2]),
    )


def _shared_heads(key: View, value: View) -> tuple[View, View]:
    """Undo the repetition of heads that stands for grouped-query attention."""
    heads = key.shape[1]

    def thinned(x: View, group: int) -> View:
        return x.along(1, heads // group, lambda head: head * group)

    def repeats(x: View, group: int) -> bool:
        by_group = x.reshape((x.shape[0], heads // group, group, *x.shape[2:]))
        return axes(by_group.shape)[2] not in by_group.element.free

    group = max(n for n in range(1, heads + 1) if heads % n == 0 and repeats(key, n) and repeats(value, n))
    return thinned(key, group), thinned(value, group)


def _fresh_rows(cache: View, key: Scatter, value: Scatter) -> FreshRows | None:
    """The new rows, if both updates replace the same few positions of every head.

    Attention then takes those rows from the SM that computes them, and the rest from the cache as it was. So old rows
    can be loaded ahead, and the write to the cache leaves the critical path.
    """
    shape = key.source.shape
    if len(shape) != 4 or capacity(shape[2]) > MAX_QUERY_ROWS or varies(shape[2]):
        return None
    if (*shape[:2], cache.shape[2], shape[3]) != cache.shape:
        return None
    if (key.base.shape, value.base.shape, value.source.shape) != (cache.shape, cache.shape, shape):
        return None
    batch, head, token, column = axes(shape)
    position = key.coordinates[2]
    for update in (key, value):
        if [index + 0 for index in update.coordinates] != [batch + 0, head + 0, position + 0, column + 0]:
            return None
    if not position.free <= {token}:
        return None
    positions = View(shape, Position(position).to(torch.int32))
    return FreshRows(
        View.of(shape[2:3], lambda t: positions.at(fixed(0), fixed(0), t, fixed(0))), key.source, value.source
    )


def _in_rows(builder: Builder, x: View) -> View:
    strided = x.compact.strided
    dense = strided and strided.streams and (x.shape[2] == 1 or strided.strides[2] == x.shape[3])
    return x if dense else builder.define(x)


def _distinct(x: View) -> View:
    """The view without its broadcast repetitions."""
    return View.of([axis.extent if axis in x.element.free else 1 for axis in axes(x.shape)], x.at)


def _span(builder: Builder, mask: View | None, batch: int, keys: Extent) -> View:
    """Where each request's live keys begin and end, and whether the mask says nothing more than that."""

    def element(first: Scalar, end: Scalar, dense: Scalar) -> Scalar:
        field = axes((batch, 3))[1]
        return apply("where", below(field, 1), first, apply("where", below(field, 2), end, dense))

    def number(value: Extent) -> View:
        return View((), Position(fixed(value)).to(torch.int32))

    if mask is None:
        return builder.map(element, number(0).broadcast((batch, 3)), number(keys), number(1))

    mask = mask.broadcast((*mask.shape[:3], keys))
    live, key = is_live(mask.element), Position(axes(mask.shape)[3] + 0).to(torch.int32)
    rows = mask.shape[1] * mask.shape[2]
    plain = live if mask.dtype == torch.bool else apply("eq", mask.element.to(torch.float32), 0)

    def folded(op: str, value: Scalar) -> View:
        return builder.reduce(op, View(mask.shape, value), (1, 2, 3)).reshape((mask.shape[0], 1)).broadcast((batch, 3))

    return builder.map(
        lambda first, end, count: element(first, end, apply("eq", count, (end - first) * rows).to(torch.int32)),
        folded("minimum", apply("where", live, key, keys)),
        folded("maximum", apply("where", live, key + 1, 0)),
        folded("add", plain.to(torch.int32)),
    )
