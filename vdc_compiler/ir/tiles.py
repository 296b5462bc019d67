"""How weights and KV caches are divided into the tiles that pass through the ring.

A load and the routine that consumes it hold the same tiling, so they agree on every tile without communicating.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .expr.index import ceil_div
from .target import HELD_TILES, LINE_BYTES, PIECES, SLOT_BYTES

STRIP_STEP = 16  # rows or columns: the side of the square that one mma takes


class Box(NamedTuple):
    """What one copy through a tensor map takes: runs of bytes, from two nested loops. The inner loop comes first."""

    run_bytes: int
    pitch_bytes: int  # of the runs in the slot, where zeros fill what a run leaves
    counts: tuple[int, int]
    strides_bytes: tuple[int, int]


def is_swizzled(pitch_bytes: int) -> bool:
    """Whether a box of such runs has the 16-byte units of each permuted, by the address of its line in the slot."""
    return pitch_bytes in (LINE_BYTES // 4, LINE_BYTES // 2, LINE_BYTES)


@dataclass(frozen=True)
class _ByColumns:
    """Work items count through the blocks of the input's rows, and within each through the result's columns."""

    columns: int
    item_columns: int

    def columns_of(self, work_item: int) -> range:
        first = work_item % ceil_div(self.columns, self.item_columns) * self.item_columns
        return range(first, min(first + self.item_columns, self.columns))

    def total_columns(self, work_items: range) -> int:
        across = ceil_div(self.columns, self.item_columns)
        narrow_items = sum(item % across == across - 1 for item in work_items)
        return len(work_items) * self.item_columns - narrow_items * (across * self.item_columns - self.columns)

    def row_block_of(self, work_item: int) -> int:
        return work_item // ceil_div(self.columns, self.item_columns)


@dataclass(frozen=True)
class WeightTiling(_ByColumns):
    """The tiles of a weight `[columns, depth]`. Each of the weight's rows gives one column of the matmul's result.

    A work item takes `item_columns` columns, and a tile holds `piece_bytes` of the depth for `tile_columns` of them.

    A `swizzled` tile is one copy of whole lines, through a tensor map. Any other has a copy for each of its pieces.
    """

    depth_bytes: int
    piece_bytes: int
    tile_columns: int = PIECES
    swizzled: bool = False

    @property
    def piece_lines(self) -> int:
        return min(self.piece_bytes, self.depth_bytes) // LINE_BYTES

    @property
    def tile_bytes(self) -> int:
        return self.tile_columns * self.piece_bytes

    @property
    def depth_pieces(self) -> int:
        return ceil_div(self.depth_bytes, self.piece_bytes)

    def tile_groups(self, work_item: int) -> Iterator[list[tuple[slice, slice]]]:
        """A work item's tiles in the order of arrival, each as its columns within the item and its bytes of the depth.

        The tiles of a group cover the same piece of the depth: a pair for mma, and all of the item's for wgmma.
        """
        starts = range(0, len(self.columns_of(work_item)), self.tile_columns)
        tiles = [slice(start, start + self.tile_columns) for start in starts]
        together = HELD_TILES if self.tile_columns == PIECES else len(tiles)
        for first in range(0, len(tiles), together):
            for byte in range(0, self.depth_bytes, self.piece_bytes):
                yield [(columns, slice(byte, byte + self.piece_bytes)) for columns in tiles[first : first + together]]

    def tile_count(self, work_item: int) -> int:
        return sum(map(len, self.tile_groups(work_item)))


@dataclass(frozen=True)
class StripTiling(_ByColumns):
    """The tiles of a half weight `[depth, columns]`. A work item takes a strip of columns, and a tile some of its rows.

    A `boxed` tile is one copy, through a tensor map. Any other is copied 16 bytes at a time.
    """

    depth: int  # a multiple of `STRIP_STEP`, as `item_columns` is
    boxed: bool = False

    @property
    def pitch_bytes(self) -> int:
        """Padding avoids bank conflicts, but slows a box. So one is padded only if all its rows would share banks."""
        row_bytes = 2 * self.item_columns
        return row_bytes if self.boxed and (is_swizzled(row_bytes) or row_bytes % LINE_BYTES) else row_bytes + 16

    @property
    def tile_rows(self) -> int:
        return min(SLOT_BYTES // self.pitch_bytes // STRIP_STEP * STRIP_STEP, self.depth)

    @property
    def tile_bytes(self) -> int:
        return 2 * self.tile_rows * self.item_columns

    def tiles(self) -> list[range]:
        """The rows of each."""
        return [range(self.depth)[first:][: self.tile_rows] for first in range(0, self.depth, self.tile_rows)]

    def tile_count(self, work_item: int) -> int:
        return len(self.tiles())


@dataclass(frozen=True)
class KvTiling:
    """The tiles of a KV cache. A block of keys is one tile, and its values the next.

    Work items count through the KV splits, then the KV heads, then the blocks of query rows.
    """

    heads: int
    row_blocks: int
    block_rows: int  # of the queries, at most
    row_bytes: tuple[int, int]  # of a key and of a value
    piece_keys: int
    min_split_blocks: int
    whole_blocks: int  # a request with no more is one split, since a merge would cost more than it saves
    row_slices: int  # of a block of rows, which take an SM each while their request leaves enough of its splits idle
    in_one_page: bool  # whether each block is one run in a page, and so starts at a multiple of its length
    # Only the device knows the real KV splits. Estimates assume equally long requests:
    requests: int
    splits: int  # of each request
    keys: int

    @property
    def block_keys(self) -> int:
        return PIECES * self.piece_keys

    @property
    def tile_bytes(self) -> int:
        return self.block_keys * max(self.row_bytes)

    @property
    def items_per_split(self) -> int:
        return self.heads * self.row_blocks

    def live_keys(self, full: bool) -> int:
        """What estimates assume, since planning does not see the mask: all keys, or those of the shortest KV split."""
        return self.keys if full else min(self.keys, self.min_split_blocks * self.block_keys)

    def keys_of(self, work_item: int, live: int) -> range:
        """Roughly the keys that a work item gets, if every request has `live` of them."""
        request, split = divmod(work_item // self.items_per_split, self.splits)
        length = max(self.min_split_blocks, ceil_div(live, self.splits * self.block_keys)) * self.block_keys
        length = length if live > self.whole_blocks * self.block_keys else live
        return range(live if request < self.requests else 0)[split * length :][:length]

    def tile_count(self, work_item: int) -> int:
        """If every key is live."""
        return 2 * ceil_div(len(self.keys_of(work_item, self.keys)), self.block_keys)


Tiling = WeightTiling | StripTiling | KvTiling
