"""Divides attention's live keys among SMs. Only the mask says which are live, so this is computed on the device.

A KV split is a run of one request's keys. It takes one work item for each KV head and each block of query rows. The
splits of a request follow each other in the table. Where they are few and its rows are many, they stand there once for
each slice of the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...ir.builder import Builder
from ...ir.expr.index import Checked, Index, axes, fixed, round_up
from ...ir.expr.scalar import Scalar, apply, as_int32, below, const
from ...ir.expr.size import Extent, capacity, greater, planned, varies
from ...ir.expr.view import View
from ...ir.graph import Attention, KvSplit, KvSplits, is_live
from ...ir.routines.attend import ALL_ROWS, FEW_SPLITS
from ...ir.tiles import KvTiling
from .kv_tiling import SHORTEST_SPLIT

_MIN_BLOCKS_TO_BALANCE = 8  # Below this many blocks for each split, a balanced table costs more than it saves.
_LENGTH_CHOICES = 16  # Balancing tries this many lengths for a split.
_LEAST = -(2.0**127)  # about half of the least float32
_SLACK = 5, 4  # A split may exceed an SM's fair share by this ratio, which spares equally long requests a merge.


@dataclass(frozen=True)
class _Spans:
    """For each request that the tiling has room for, the run of keys from its first live one to its last."""

    first: View
    end: View
    dense: View  # whether the mask changes no score in the run
    requests: Extent  # those from this one on are dead: they have no keys, and no split


def split_keys(
    builder: Builder, node: Attention, tiling: KvTiling, mask: View | None, sms: int, balance: bool
) -> KvSplits:
    """Where requests may differ much in length, long ones get the SMs that short ones do not need."""
    keys, requests = node.keys, tiling.requests
    spans = _spans(builder, mask, node.query.shape[0], keys)
    count = round_up(spans.requests * tiling.items_per_split + sms // 2, sms) // tiling.items_per_split
    long = capacity(keys) > _MIN_BLOCKS_TO_BALANCE * tiling.splits * tiling.block_keys
    if balance and long and mask and mask.shape[0] > 1 and capacity(count) > requests:
        table = _balanced(builder, spans, tiling, count, sms)
        return KvSplits(table, capacity(count - spans.requests) + 1, balanced=True, live=count)

    def entry(request: Index, split: Index, field: Index) -> Scalar:
        blocks = _live_blocks(spans, tiling, request)
        few = apply("minimum", _ceil_div(blocks, FEW_SPLITS), tiling.min_split_blocks)  # which merge in one trip
        length = apply("maximum", _ceil_div(blocks, tiling.splits), apply("maximum", few, SHORTEST_SPLIT))
        if tiling.row_slices > 1:  # A slice's sums merge so quickly that each block may be a split.
            most_splits = min(tiling.splits // tiling.row_slices, 2 * FEW_SPLITS)
            length = apply("where", apply("le", blocks, most_splits), 1, length)
        index, count = as_int32(split), _split_count(spans, tiling, request, length)
        if tiling.row_slices > 1:
            index -= count * apply("maximum", row_slice(tiling, index, count), 0)
        return _entry(spans, tiling, request, index, count, field)

    table = builder.define(View.of((requests, tiling.splits, len(KvSplit)), entry))
    table = table.reshape((requests * tiling.splits, len(KvSplit)))
    return KvSplits(table, tiling.splits, balanced=False, live=spans.requests * tiling.splits)


def row_slice(tiling: KvTiling, entry: Scalar, count: Scalar) -> Scalar:
    """Of that entry among those of a request with `count` splits. The idle ones at the end go with the last slice."""
    number = apply("minimum", entry / apply("maximum", count, 1), tiling.row_slices - 1)
    return apply("where", apply("le", count * tiling.row_slices, tiling.splits), number, ALL_ROWS)


def _spans(builder: Builder, mask: View | None, requests: Extent, keys: Extent) -> _Spans:
    def of_live_requests(*values: Scalar) -> _Spans:
        views = [View((requests,), value) for value in values]
        first, end, dense = (
            x.padded(0, 0, planned(requests), const(0, x.dtype)) if varies(requests) else x for x in views
        )
        return _Spans(first, end, dense, requests)

    if mask is None:
        return of_live_requests(*(as_int32(fixed(value)) for value in (0, keys, 1)))
    mask = mask.broadcast((*mask.shape[:3], keys))
    live, key = _may_count(builder, mask), as_int32(axes(mask.shape)[3] + 0)
    unchanged = live if mask.dtype == torch.bool else apply("eq", mask.element.to(torch.float32), 0)

    def folded(op: str, value: Scalar) -> View:
        return builder.reduce(op, View(mask.shape, value), (1, 2, 3)).reshape(mask.shape[:1]).broadcast([requests])

    first, end = folded("minimum", apply("where", live, key, keys)), folded("maximum", apply("where", live, key + 1, 0))
    entries = (end.element - first.element) * (mask.shape[1] * mask.shape[2])
    dense = apply("eq", folded("add", unchanged.to(torch.int32)).element, entries)
    return of_live_requests(first.element, end.element, dense.to(torch.int32))


def _may_count(builder: Builder, mask: View) -> Scalar:
    """A key that is masked with the least float32 or bfloat16 has no weight, unless its request has a row of those."""
    if mask.dtype not in (torch.float32, torch.bfloat16):
        return is_live(mask.element)
    entries = mask.to(torch.float32)
    tops = builder.reduce("maximum", entries, [3])
    least_top = builder.reduce("minimum", tops, [1, 2]).broadcast(mask.shape).element
    is_outweighed = apply("le", entries.element, _LEAST) & apply("lt", _LEAST / 2, least_top)
    return is_live(mask.element) & ~is_outweighed


def _balanced(builder: Builder, spans: _Spans, tiling: KvTiling, count: Extent, sms: int) -> View:
    """A table of `count` splits, of the shortest length for which that many are enough. The longest always is."""
    requests = tiling.requests

    def summed(shape: tuple[int, ...], term: Callable[..., Scalar]) -> View:
        terms = View.of(shape, term).to(torch.int32)
        return builder.reduce("add", terms, [len(shape) - 1]).reshape(shape[:-1])

    total = summed((requests,), lambda request: _live_blocks(spans, tiling, request)).element
    fair = _ceil_div(total.to(torch.int64) * (tiling.items_per_split * _SLACK[0]), sms * _SLACK[1]).to(torch.int32)
    shortest = apply("maximum", fair, tiling.min_split_blocks)
    longest = apply("maximum", _ceil_div(total, as_int32(fixed(greater(count - spans.requests, 1)))), shortest)

    def splits_before(choice: Index, request: Index, other: Index) -> Scalar:
        length = shortest + (longest - shortest) * as_int32(choice) / (_LENGTH_CHOICES - 1)
        return apply("where", below(other - request, 0), _split_count(spans, tiling, other, length), 0)

    starts = summed((_LENGTH_CHOICES, requests + 1, requests), splits_before)
    too_short = summed((_LENGTH_CHOICES,), lambda choice: apply("lt", count, starts.at(choice, fixed(requests))))
    choice = Checked(too_short.element.to(torch.int64), _LENGTH_CHOICES)
    chosen = View.of([requests + 1], lambda request: starts.at(choice, request))
    begun = summed((capacity(count), requests), lambda split, request: apply("le", chosen.at(request), as_int32(split)))

    def entry(split: Index, field: Index) -> Scalar:
        owner = begun.at(split) - 1  # the splits that are left over go to the last live request, and stay idle
        request = Checked((apply("minimum", owner, spans.requests - 1)).to(torch.int64), requests)
        start = chosen.at(request)
        return _entry(spans, tiling, request, as_int32(split) - start, chosen.at(request + 1) - start, field)

    return builder.define(View.of((capacity(count), len(KvSplit)), entry))


def _entry(spans: _Spans, tiling: KvTiling, request: Index, index: Scalar, count: Scalar, field: Index) -> Scalar:
    """One field of split number `index` of a request's `count`."""
    length = _ceil_div(_live_blocks(spans, tiling, request), apply("maximum", count, 1)) * tiling.block_keys
    first = _first_loaded(spans, tiling, request) + apply("minimum", index, count) * length
    fields = {
        KvSplit.REQUEST: as_int32(request),
        KvSplit.FIRST: first,
        KvSplit.END: apply("minimum", first + length, spans.end.at(request)),
        KvSplit.DENSE: spans.dense.at(request),
        KvSplit.INDEX: index,
        KvSplit.COUNT: count,
        KvSplit.LIVE: spans.first.at(request),
    }
    value = const(0, torch.int32)
    for number in reversed(KvSplit):
        value = apply("where", below(field, number + 1), fields[number], value)
    return value


def _first_loaded(spans: _Spans, tiling: KvTiling, request: Index) -> Scalar:
    first = spans.first.at(request)
    return first & -tiling.block_keys if tiling.in_one_page else first


def _live_blocks(spans: _Spans, tiling: KvTiling, request: Index) -> Scalar:
    keys = spans.end.at(request) - _first_loaded(spans, tiling, request)
    return _ceil_div(apply("maximum", keys, 0), tiling.block_keys)


def _split_count(spans: _Spans, tiling: KvTiling, request: Index, length: Scalar) -> Scalar:
    """A live request with no live key still has one split, which writes its result."""
    fewest = below(request, spans.requests).to(torch.int32)
    blocks = _live_blocks(spans, tiling, request)
    length = apply("where", apply("le", blocks, tiling.whole_blocks), tiling.whole_blocks, length)
    return apply("maximum", _ceil_div(blocks, length), fewest)


def _ceil_div(count: Scalar, unit: Scalar | int) -> Scalar:
    return (count + (unit - 1)) / unit
