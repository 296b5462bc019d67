"""Attention over one KV split, as in FlashDecoding."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..expr.index import ceil_div
from ..expr.scalar import Buffer, Local
from ..expr.size import Extent, planned
from ..expr.view import Strided
from ..graph import Softmax
from ..target import COMPUTE_THREADS, COMPUTE_WARPS, PIECES
from ..tiles import KvTiling
from ..timing import DISPATCH_US, KEY_BLOCK_US, MERGE_US
from .base import (
    Access,
    ComputeRoutine,
    CudaWriter,
    Effects,
    Estimate,
    SimulatedSm,
    Steps,
)

MAX_QUERY_REGISTERS = 40
"""Of each thread. They hold the queries for the whole split."""

FEW_SPLITS = 8  # A thread reads the sums of this many at once.
SLICE_ROWS = 8  # Fewer would take as long.
ALL_ROWS = -1  # in place of a slice's number
_FEW_ROUNDS = 2  # Sharing a merge takes one more trip to L2, which pays where it saves more.


def merge_rounds(rows: int, head_size: int) -> int:
    """The trips to L2 in which one SM reads the sums of a few splits."""
    return ceil_div(rows * head_size, 4 * COMPUTE_THREADS)


def key_block_us(rows: int) -> float:
    """Each sixteen query rows take their own mmas."""
    return KEY_BLOCK_US * ceil_div(rows, 16)


def _key_and_depth_warps(rows: int, query_size: int, tiling: KvTiling) -> tuple[int, int]:
    """How the warps of each sixteen rows divide a block's dot products."""
    warps = COMPUTE_WARPS >> (ceil_div(rows, 16) - 1).bit_length()
    depth_warps = max(warps >> (tiling.piece_keys - 1).bit_length(), 1)  # those that would have no keys
    while depth_warps < warps and query_size > 4 * MAX_QUERY_REGISTERS * depth_warps:
        depth_warps *= 2
    return warps // depth_warps, depth_warps


@dataclass(frozen=True)
class NewRows:
    """KV rows that this launch computes. They stand in the arena, and replace the stale rows that the ring brings."""

    positions: Local  # int32: which key each one is
    keys: Local
    values: Local


@dataclass(frozen=True)
class SharedRows:
    """The new rows of all requests, for a request whose page table leads to others' new rows, or twice to its own."""

    needed: Local  # an int32; where it is zero, the rest has not been staged
    rows: NewRows  # their positions are offsets into the cache, as int64
    page_starts: Buffer  # [request, page] of int64: such an offset for the first key of each page
    pages: Extent
    page_keys: int
    key_stride: int


@dataclass(frozen=True)
class Attend(ComputeRoutine):
    """Attention of one block of query rows over the keys and values that it pops from the ring.

    Where a request has several KV splits, each leaves its sums in `partials` and takes a ticket. The one that takes the
    last ticket merges them all, in a fixed order. If that is much work and they run in one wave, each waits for that
    ticket instead, and merges a share of the columns.

    A slice of the block's rows runs the template as if there were no others.
    """

    tiling: KvTiling
    group: int  # query heads for each KV head
    tokens: Extent
    softmax: Softmax
    query: Local  # [rows, pitch]
    split: Local  # this work item's row of the table of KV splits
    row_slice: Local | None  # an int32: the number of the only slice of the rows that it takes, or `ALL_ROWS`
    max_splits: int
    work_item_count: int
    new_rows: NewRows | None
    shared_rows: SharedRows | None
    sinks: Local | None  # [rows]
    is_latent: bool
    work: Local
    result: Buffer
    partials: Buffer
    tickets: Buffer
    mask: Strided | None

    header = "attention/attend.cuh"

    @property
    def rows(self) -> int:
        return min(self.group * planned(self.tokens), self.tiling.block_rows)

    @property
    def head_size(self) -> int:
        """Of the result."""
        return self.tiling.row_bytes[not self.is_latent] // self.query.dtype.itemsize

    @property
    def needs_most_registers(self) -> bool:
        return self.rows > 16 or self.head_size > COMPUTE_THREADS

    def _has_many_sums(self, rows: int) -> bool:
        return merge_rounds(rows, self.head_size) > _FEW_ROUNDS

    @staticmethod
    def work_bytes(rows: int, query_size: int, tiling: KvTiling) -> int:
        """The size of the template's `Work`, which checks it."""
        _, depth_warps = _key_and_depth_warps(rows, query_size, tiling)
        row_bytes = (4 * depth_warps + 2) * (tiling.block_keys + 8) + 12
        return rows * row_bytes + 12 * tiling.block_keys + max(tiling.row_bytes) + 32

    @staticmethod
    def partial_size(rows: int, head_size: int) -> int:
        """Of one work item: each row's sums, its greatest score and its total weight, in whole vectors."""
        return rows * (head_size + 4)

    def declare_effects(self) -> Effects:
        accesses = [Access(self.result, writes=True, pollable=True, exclusive=True)]
        accesses += [Access(self.mask.buffer)] if self.mask else []
        sources = [self.query, self.split, *(vars(self.new_rows).values() if self.new_rows else ())]
        sources += filter(None, (self.sinks, self.row_slice))
        if shared := self.shared_rows:
            accesses.append(Access(shared.page_starts))
            sources += [shared.needed, *vars(shared.rows).values()]
        return Effects(tuple(accesses), tuple(sources), (self.work,), self.tiling, (self.partials,), (self.tickets,))

    def check_workspace(self, work_items: Sequence[int]) -> str | None:
        if sorted(work_items) != list(range(self.work_item_count)):
            return "does not run each of its work items exactly once, so its last ticket would go astray"
        merged = self.work_item_count if self.max_splits > 1 else 0
        if self.tickets.size < merged or self.partials.size < merged * self.partial_size(self.rows, self.head_size):
            return f"has too little room for the partial results and tickets of {merged} work items"
        if (self.partials.dtype, self.tickets.dtype) != (torch.float32, torch.int32):
            return "has partial results or tickets of the wrong type"
        return None

    def duration_us(self, estimate: Estimate) -> float:
        live = self.tiling.live_keys(estimate.full)
        keys = len(self.tiling.keys_of(estimate.work_items[0], live))
        blocks = ceil_div(keys, self.tiling.block_keys)
        return DISPATCH_US + key_block_us(self.rows) * blocks + MERGE_US * (0 < keys < live)

    def describe(self) -> str:
        return f"attend {self.result} = {self.rows} rows of {self.query} over tiles, in up to {self.max_splits} splits"

    def emit_cuda(self, cuda: CudaWriter) -> None:
        if self.row_slice:
            number = f"*{cuda.pointer(self.row_slice)}"
            cuda.line(f"if ({number} != {ALL_ROWS}) {self._call(cuda, SLICE_ROWS, number)}")
        cuda.line("else " * bool(self.row_slice) + self._call(cuda, self.rows, "0"))

    def _call(self, cuda: CudaWriter, rows: int, row_slice: str) -> str:
        mask, new, shared = self.mask, self.new_rows, self.shared_rows
        query_size = sum(self.tiling.row_bytes[: 1 + self.is_latent]) // self.query.dtype.itemsize
        key_warps, depth_warps = _key_and_depth_warps(rows, query_size, self.tiling)
        parameters = cuda.parameters(
            type=self.query.dtype,
            mask=mask.buffer.dtype if mask else torch.bool,
            score=self.softmax.score,
            masked_score=self.softmax.masked_score,
            empty_row=self.softmax.empty_row,
            **{name: getattr(self.tiling, name) for name in ("heads", "row_blocks", "piece_keys")},
            key_bytes=self.tiling.row_bytes[0],
            value_bytes=self.tiling.row_bytes[1],
            is_latent=self.is_latent,
            has_sinks=self.sinks is not None,
            in_one_page=self.tiling.in_one_page,
            max_splits=self.max_splits,
            few_splits=FEW_SPLITS,
            has_many_sums=self._has_many_sums(rows),
            key_warps=key_warps,
            depth_warps=depth_warps,
            group=self.group,
            rows=rows,
            block_rows=self.rows,
            query_pitch=self.query.size // self.rows,
            new_rows=new.positions.size if new else 0,
            shared_rows=shared.rows.positions.size if shared else 0,
            page_keys=shared.page_keys if shared else 1,
            masked=mask is not None,
            work_bytes=self.work.size,
        )

        def own(by_row: Local) -> str:
            return cuda.pointer(by_row) + f" + {row_slice} * {by_row.size // self.rows * rows}" * (rows < self.rows)

        def pointers(staged: NewRows | None) -> str:
            return f"{{{', '.join(map(cuda.pointer, vars(staged).values() if staged else ()))}}}"

        shared_rows = masking = "{}"
        if shared:
            pages = f"{cuda.pointer(shared.page_starts)}, {cuda.size(shared.pages)}, {shared.key_stride}"
            shared_rows = f"{{*{cuda.pointer(shared.needed)} != 0, {pointers(shared.rows)}, {pages}}}"
        if mask:
            masking = f"{{{cuda.pointer(mask.buffer)} + {mask.offset}, {{{', '.join(map(cuda.size, mask.strides))}}}}}"
        item = [
            f"*arena<KvSplit>({self.split.start_bytes})",
            *map(cuda.pointer, (self.result, self.partials, self.tickets)),
            own(self.sinks) if self.sinks else "nullptr",
            f"u32({cuda.size(self.tokens)})",
            row_slice,
        ]
        work = f"*arena<Attend<{parameters}>::Work>({self.work.start_bytes})"
        arguments = f"{{engine, {', '.join(item)}}}", own(self.query), pointers(new), shared_rows, work, masking
        return f"Attend<{parameters}>{{{', '.join(arguments)}}}.run();"

    def simulate(self, sm: SimulatedSm) -> Steps:
        request, first, end, dense, split, splits, live = sm.elements(self.split).tolist()
        if split >= splits:
            return
        tiling, keys, size, tokens = self.tiling, range(first, end), self.head_size, sm.size(self.tokens)
        head, row_block = divmod(sm.work_item % tiling.items_per_split, tiling.row_blocks)
        rows = torch.arange(self.group * tokens)[row_block * self.rows :][: self.rows]
        most_rows = self.rows
        if self.row_slice and (number := int(sm.elements(self.row_slice))) != ALL_ROWS:
            rows, most_rows = rows[number * SLICE_ROWS :][:SLICE_ROWS], SLICE_ROWS
        in_block = rows % self.rows
        partial = torch.zeros(len(rows), size + 2)  # the sums, the greatest score, the total weight
        partial[:, size] = -inf
        if keys:
            key, value = yield from self._pop_rows(sm, request, keys)
            dead = max(live - first, 0)
            keys, key, value = keys[dead:], key[dead:], value[dead:]
            if self.is_latent:
                key, value = torch.cat([key, value], dim=1), key
            query = sm.elements(self.query).view(self.rows, -1)[in_block, : key.shape[1]]
            scores = sm.apply(self.softmax.score, query.float() @ key.T)
            if not dense:
                bias = self._bias(sm, request, head, rows, keys)
                scores = torch.where(bias == -inf, -inf, sm.apply(self.softmax.masked_score, scores + bias))
                value = torch.where((bias == -inf).all(dim=0)[:, None], 0, value)
            top = scores.amax(dim=1, keepdim=True)
            weights = _weights(scores, top)
            partial = torch.cat([weights.to(query.dtype).float() @ value, top, weights.sum(dim=1, keepdim=True)], dim=1)

        partials, share = partial[None], slice(None)
        if splits > 1:
            leader = sm.work_item - split * tiling.items_per_split
            partials = sm.elements(self.partials).view(-1, self.rows, size + 4)[leader :: tiling.items_per_split]
            partials = partials[:splits, : len(rows), : size + 2]
            partials[split] = partial
            yield from sm.pause()
            tickets = sm.elements(self.tickets)
            tickets[leader] += 1
            in_one_wave = {leader, leader + (splits - 1) * tiling.items_per_split} <= set(sm.wave)
            if in_one_wave and (splits > FEW_SPLITS or self._has_many_sums(most_rows)):
                yield from sm.await_data(lambda: bool(tickets[leader] == splits - 1))
                share = slice(split, None, splits)
            elif tickets[leader] != splits - 1:
                return
        tops = partials[:, :, size, None]
        merged = (partials * _weights(tops, tops.amax(dim=0))).sum(dim=0)
        if self.sinks:
            top = tops.amax(dim=0).nan_to_num(nan=nan, posinf=inf, neginf=0)
            merged[:, -1:] += _weights(sm.elements(self.sinks)[in_block, None], top)
        result = torch.where(merged[:, -1:] == 0, self.softmax.empty_row.value, merged[:, :size] / merged[:, -1:])
        by_head = sm.elements(self.result).view(-1, tiling.heads, self.group * tokens, size)
        by_head[request, head, rows, share] = sm.publishable(result.to(self.result.dtype))[:, share]

    def _pop_rows(self, sm: SimulatedSm, request: int, keys: range) -> Generator[Any, None, tuple[Tensor, Tensor]]:
        """The split's keys and values, with this launch's new rows in place."""
        tiling, blocks = self.tiling, len(keys[:: self.tiling.block_keys])
        popped = [np.empty((blocks, PIECES, tiling.piece_keys * size), np.uint8) for size in tiling.row_bytes]
        for pair in zip(*popped, strict=True):
            yield from sm.pop(pair)
        rows = [
            torch.from_numpy(tiles).view(self.query.dtype).view(blocks * tiling.block_keys, -1)[: len(keys)]
            for tiles in popped
        ]

        def replace_rows(new: NewRows, positions: Tensor) -> None:
            for old, staged in zip(rows, (new.keys, new.values), strict=True):
                for position, row in zip(
                    sm.elements(new.positions), sm.elements(staged).split(old.shape[1]), strict=True
                ):
                    old[positions == position] = row

        numbers = torch.tensor(keys)
        if (shared := self.shared_rows) and sm.elements(shared.needed)[0]:
            starts = sm.elements(shared.page_starts)[request * sm.size(shared.pages) + numbers // shared.page_keys]
            replace_rows(shared.rows, starts + numbers % shared.page_keys * shared.key_stride)
        if self.new_rows:
            replace_rows(self.new_rows, numbers)
        return rows[0].float(), rows[1].float()

    def _bias(self, sm: SimulatedSm, request: int, head: int, rows: Tensor, keys: range) -> Tensor:
        """What the mask adds to each score: minus infinity for a dead key."""
        assert self.mask, "without a mask, every KV split is dense"
        memory = sm.elements(self.mask.buffer)
        shape, strides = (list(map(sm.size, extents)) for extents in (self.mask.shape, self.mask.strides))
        mask = memory.as_strided(shape, strides, memory.storage_offset() + self.mask.offset)
        entries = mask[request, head * self.group + rows // shape[2], rows % shape[2], keys.start : keys.stop]
        return torch.where(entries, 0.0, -inf) if entries.dtype == torch.bool else entries.float()


def _weights(scores: Tensor, top: Tensor) -> Tensor:
    return torch.where(scores == -inf, 0, (scores - top).exp())
