"""The load engine. A copy reads its source when it lands, which may be long after it was issued."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np

from ..ir.graph import KvSplit
from ..ir.instructions import Opcode
from ..ir.target import PIECES
from ..ir.tiles import WeightTiling
from .engine import StreamEngine
from .state import Slot, Steps

Tile = list[list[np.ndarray]]
"""A tile's pieces, each as the runs of memory that it is copied from."""


class LoadEngine(StreamEngine):
    name = "load"

    def execute(self, instruction: SimpleNamespace, work_item: int) -> Steps:
        tiles = self._key_tiles if instruction.opcode == Opcode.LOAD_KEYS else self._weight_tiles
        for tile in tiles(instruction, work_item):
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

    def _weight_tiles(self, load: SimpleNamespace, work_item: int) -> Iterator[Tile]:
        tiling = WeightTiling(load.columns, load.item_columns, load.depth_bytes, load.piece_bytes, load.tile_columns)
        matrix = self._integers(load, 1)[tiling.row_block_of(work_item)].item() if load.matrix_stride else 0
        weight = self._operand(load, 0, load.start + matrix * load.matrix_stride)
        rows = [_exactly(weight, 16 * row * load.row_stride, load.depth_bytes) for row in tiling.columns_of(work_item)]
        for group in tiling.tile_groups(work_item):
            yield from ([[row[depth]] for row in rows[columns]] for columns, depth in group)

    def _key_tiles(self, load: SimpleNamespace, work_item: int) -> Iterator[Tile]:
        split, head = divmod(work_item // load.row_blocks, load.heads)
        request, first, end = self._integers(load, 2)[len(KvSplit) * split :][:3].tolist()
        piece_keys, resolved = load.piece_keys, self.memory.resolved
        places = zip(load.starts, map(resolved, load.request_strides), map(resolved, load.head_strides), strict=True)
        sources = [self._operand(load, n, start + request * a + head * b) for n, (start, a, b) in enumerate(places)]

        def runs(keys: range) -> list[tuple[int, int]]:
            if not load.page_keys:
                return [(keys.start * load.row_bytes, len(keys) * load.row_bytes)]
            pages = self._integers(load, 3)[request * self.memory.resolved(load.pages) :]
            if not load.gathers:  # as on the device, the tile's first key finds the page for all of them
                tile = keys.start - (keys.start - first) % (PIECES * piece_keys)
                row = tile % load.page_keys + keys.start - tile
                return [(16 * int(pages[tile // load.page_keys]) + row * load.row_bytes, len(keys) * load.row_bytes)]
            places = (int(pages[key // load.page_keys]) + key % load.page_keys * load.key_stride for key in keys)
            return [(16 * place, load.row_bytes) for place in places]

        pieces = [runs(range(at, min(at + piece_keys, end))) for at in range(first, end, piece_keys)]
        for at in range(0, len(pieces), PIECES):
            for source in sources:
                yield [[_exactly(source, *run) for run in piece] for piece in pieces[at : at + PIECES]]


def _exactly(source: np.ndarray, start: int, size_bytes: int) -> np.ndarray:
    if start < 0 or start + size_bytes > len(source) or start % 16 or size_bytes % 16:
        raise IndexError(f"a bulk copy of {size_bytes} bytes from byte {start} of {len(source)}")
    return source[start : start + size_bytes]


def _land(slot: Slot, tile: Tile) -> None:
    for number, piece in enumerate(map(np.concatenate, tile)):
        slot.piece(number, len(piece))[:] = piece
    slot.landed.phase += 1
