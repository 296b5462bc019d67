"""The load engine. A copy reads its source when it lands, which may be long after it was issued."""

from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from types import SimpleNamespace
from typing import TypeVar

import numpy as np

from ..ir.program import Opcode
from ..ir.routines import Blocks, Panel
from .engine import StreamEngine
from .state import Slot, Steps

Tile = list[np.ndarray]
"""Its pieces."""
T = TypeVar("T", Panel, Blocks)


class LoadEngine(StreamEngine):
    name = "load"

    def execute(self, instruction: SimpleNamespace, part: int) -> Steps:
        tiles = self._weight_tiles if instruction.opcode == Opcode.LOAD_WEIGHTS else self._key_tiles
        for tile in tiles(instruction, part):
            if (oldest := self.tiles - self.program.ring.in_flight) >= 0:
                slot, lap = self.sm.tile(oldest)
                yield slot.landed.passing(lap)
            slot, lap = self.sm.tile(self.tiles)
            yield slot.freed.passing(lap + 1)
            self.sm.copies.append(partial(_land, slot, tile))
            self.tiles += 1

    def _source(self, load: SimpleNamespace, which: int, outer: int = 0, inner: int = 0) -> np.ndarray:
        strides = [self.memory.resolved(own[which]) for own in (load.outer_strides, load.inner_strides)]
        place = load.starts[which] + outer * strides[0] + inner * strides[1]
        return self.memory.operand(load.operands[which]).numpy()[16 * place :]

    def _integers(self, load: SimpleNamespace, which: int) -> np.ndarray:
        return self.memory.operand(load.operands[which]).numpy().view(np.int32)

    def _weight_tiles(self, load: SimpleNamespace, part: int) -> Iterator[Tile]:
        panel = _tiling(Panel, load)
        matrix = self._integers(load, 1)[panel.row_block_of(part)].item() if load.outer_strides[0] else 0
        weight, stride = self._source(load, 0, matrix), 16 * load.inner_strides[0]
        rows = [_exactly(weight, column * stride, panel.depth_bytes) for column in panel.columns_of(part)]
        for run in panel.runs(part):
            yield from ([row[depth] for row in rows[columns]] for columns, depth in run)

    def _key_tiles(self, load: SimpleNamespace, part: int) -> Iterator[Tile]:
        blocks = _tiling(Blocks, load)
        request, head = divmod(part // blocks.splits // blocks.row_blocks, blocks.heads)
        first, end = self._integers(load, 2)[3 * request : 3 * request + 2].tolist()
        keys, _ = blocks.keys_of(part, first, end)
        piece_bytes = blocks.piece_keys * blocks.row_bytes
        for key in keys[:: blocks.block_keys]:
            size_bytes = min(blocks.block_keys, keys.stop - key) * blocks.row_bytes
            for which in range(2):
                block = _exactly(self._source(load, which, request, head), key * blocks.row_bytes, size_bytes)
                yield [block[at : at + piece_bytes] for at in range(0, size_bytes, piece_bytes)]


def _tiling(kind: type[T], load: SimpleNamespace) -> T:
    return kind(*(getattr(load, field.name) for field in fields(kind)))


def _exactly(source: np.ndarray, start: int, size_bytes: int) -> np.ndarray:
    if start < 0 or start + size_bytes > len(source) or start % 16 or size_bytes % 16:
        raise IndexError(f"a bulk copy of {size_bytes} bytes from byte {start} of {len(source)}")
    return source[start : start + size_bytes]


def _land(slot: Slot, tile: Tile) -> None:
    for number, piece in enumerate(tile):
        slot.piece(number, len(piece))[:] = piece
    slot.landed.phase += 1
