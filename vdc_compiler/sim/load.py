"""The load engine. A copy reads its source when it lands, which may be long after it was issued."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..ir.graph import KvSplit
from ..ir.instructions import Opcode
from ..ir.target import PIECES
from ..ir.tiles import StripTiling, WeightTiling
from .engine import StreamEngine
from .state import Slot, Steps

Tile = np.ndarray | list[list[np.ndarray]]
"""A tile's pieces: the rows of a view of memory, or each as the runs of memory that it is copied from."""


class LoadEngine(StreamEngine):
    name = "load"

    def execute(self, instruction: SimpleNamespace, work_item: int) -> Steps:
        tiles = {
            Opcode.LOAD_WEIGHTS: self._weight_tiles,
            Opcode.LOAD_STRIP: self._strip_tiles,
            Opcode.LOAD_KEYS: self._key_tiles,
        }
        for tile in tiles[instruction.opcode](instruction, work_item):
            if (oldest := self.tiles - self.program.ring.in_flight) >= 0:
                slot, lap = self.sm.tile(oldest)
                yield slot.landed.passing(lap)
            slot, lap = self.sm.tile(self.tiles)
            yield slot.freed.passing(lap + 1)
            self.sm.copies.append(partial(_land, slot, tile))
            self.tiles += 1

    def _operand(self, load: SimpleNamespace, which: int, units: int = 0) -> np.ndarray:
        return self.memory.operand(load.operands[which]).numpy()[16 * units :]

    def _integers(self, load: SimpleNamespace, which: int) -> np.ndarray:
        return self._operand(load, which).view(np.int32)

    def _matrix(self, load: SimpleNamespace, row_block: int) -> np.ndarray | None:
        matrix = self._integers(load, 1)[row_block].item() if load.matrix_stride else 0
        return None if matrix < 0 else self._operand(load, 0, load.start + matrix * load.matrix_stride)

    def _strip_tiles(self, load: SimpleNamespace, work_item: int) -> Iterator[Tile]:
        """Here a piece is an eighth of the tile's rows, without their padding."""
        tiling = StripTiling(load.columns, load.item_columns, load.depth, bool(load.box))
        weight, columns = self._matrix(load, tiling.row_block_of(work_item)), tiling.columns_of(work_item)
        if weight is None:
            return
        for rows in tiling.tiles():
            runs = [_exactly(weight, 16 * row * load.row_stride + 2 * columns.start, 2 * len(columns)) for row in rows]
            yield [runs[first:][: len(runs) // PIECES] for first in range(0, len(runs), len(runs) // PIECES)]

    def _weight_tiles(self, load: SimpleNamespace, work_item: int) -> Iterator[Tile]:
        tiling = WeightTiling(load.columns, load.item_columns, load.depth_bytes, load.piece_bytes, load.tile_columns)
        if (weight := self._matrix(load, tiling.row_block_of(work_item))) is None:
            return
        columns, pitch = tiling.columns_of(work_item), 16 * load.row_stride
        span = _exactly(weight, columns.start * pitch, (len(columns) - 1) * pitch + load.depth_bytes)
        rows = as_strided(span, (len(columns), load.depth_bytes), (pitch, 1))
        for group in tiling.tile_groups(work_item):
            yield from (rows[tile] for tile in group)

    def _key_tiles(self, load: SimpleNamespace, work_item: int) -> Iterator[Tile]:
        split, head = divmod(work_item // load.row_blocks, load.heads)
        request, first, end = self._integers(load, 2)[len(KvSplit) * split :][:3].tolist()
        piece_keys, resolved = load.piece_keys, self.memory.resolved
        places = zip(load.starts, map(resolved, load.request_strides), map(resolved, load.head_strides), strict=True)
        sources = [self._operand(load, n, start + request * a + head * b) for n, (start, a, b) in enumerate(places)]

        def runs(keys: range, row_bytes: int) -> list[tuple[int, int]]:
            if not load.page_keys:
                return [(keys.start * row_bytes, len(keys) * row_bytes)]
            pages = self._integers(load, 3)[request * self.memory.resolved(load.pages) :]
            if not load.gathers:  # as on the device, the tile's first key finds the page for all of them
                tile = keys.start - (keys.start - first) % (PIECES * piece_keys)
                row, unit = tile % load.page_keys + keys.start - tile, row_bytes if len(set(load.row_bytes)) > 1 else 16
                return [(unit * int(pages[tile // load.page_keys]) + row * row_bytes, len(keys) * row_bytes)]
            places = (int(pages[key // load.page_keys]) + key % load.page_keys * load.key_stride for key in keys)
            return [(16 * place, row_bytes) for place in places]

        pieces = [range(at, min(at + piece_keys, end)) for at in range(first, end, piece_keys)]
        for at in range(0, len(pieces), PIECES):
            for source, row_bytes in zip(sources, load.row_bytes, strict=True):
                yield [[_exactly(source, *run) for run in runs(keys, row_bytes)] for keys in pieces[at : at + PIECES]]


def _exactly(source: np.ndarray, start: int, size_bytes: int) -> np.ndarray:
    if start < 0 or start + size_bytes > len(source) or start % 16 or size_bytes % 16:
        raise IndexError(f"a bulk copy of {size_bytes} bytes from byte {start} of {len(source)}")
    return source[start : start + size_bytes]


def _land(slot: Slot, tile: Tile) -> None:
    if isinstance(tile, np.ndarray):
        slot.place(tile)[:] = tile
    else:
        for line, piece in enumerate(map(np.concatenate, tile)):
            slot.lines[line, : len(piece)] = piece
    slot.landed.phase += 1
