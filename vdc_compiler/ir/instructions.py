"""The instruction formats. This one table lays them out for the encoder, the simulator and the CUDA structs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate
from types import SimpleNamespace

from .errors import CompileError
from .schedule import Engine

INSTRUCTION_WORDS = 32
"""A warp fetches an instruction with one word in each lane."""
MAX_WAITS = 3
MAX_OPERANDS = 18

SCRATCH_BIT = 1 << 31
"""An operand is the number of an argument or, with this bit, an offset into scratch memory in units of 16 bytes."""
SIZE_BIT = 1 << 30
"""With this bit, such an offset or a stride varies between launches, and the rest is the number of an argument."""
NO_SIGNAL = (1 << 32) - 1

Fields = Mapping[str, int]
"""Unsigned 32-bit fields and their lengths. A field longer than one is an array."""


class Opcode(IntEnum):
    HALT = 0
    WAIT = 1  # carries the waits that did not fit into the next instruction
    LOAD_WEIGHTS = 2
    LOAD_KEYS = 3
    LOAD_STRIP = 4
    RUN = 5  # and up: runs bundle number `opcode - RUN`


@dataclass(frozen=True)
class Format:
    """An instruction is a header, then its opcode's descriptor if it has one. Operands fill its end."""

    header: Fields
    operands: int
    descriptors: Mapping[int, Fields] = field(default_factory=dict)

    @property
    def descriptor_words(self) -> int:
        return INSTRUCTION_WORDS - sum(self.header.values()) - self.operands

    def places(self, opcode: int) -> list[tuple[str, int, int]]:
        """Each field's name, first word and length."""
        descriptor = self.descriptors.get(opcode, {})
        assert sum(descriptor.values()) <= self.descriptor_words
        lengths = {**self.header, **descriptor}
        fields = zip(lengths, accumulate(lengths.values(), initial=0), lengths.values(), strict=False)
        return [*fields, ("operands", INSTRUCTION_WORDS - self.operands, self.operands)]

    def encode(self, opcode: int, **values: int | Sequence[int]) -> list[int]:
        """Fields that are not given are zero."""
        words, values = [0] * INSTRUCTION_WORDS, values | {"opcode": opcode}
        for name, start, length in self.places(opcode):
            value = values.pop(name, 0)
            given = [value] if isinstance(value, int) else list(value)
            if len(given) > length or not all(0 <= word < 1 << 32 for word in given):
                raise CompileError(f"{value} overflows the instruction field {name!r}. Compile a smaller graph.")
            words[start : start + len(given)] = given
        assert not values, f"the opcode {opcode} has no fields {list(values)}"
        return words

    def decode(self, words: Sequence[int]) -> SimpleNamespace:
        places = self.places(words[0])
        return SimpleNamespace(**{name: words[at] if n == 1 else words[at : at + n] for name, at, n in places})


def _words(*names: str, **arrays: int) -> dict[str, int]:
    return dict.fromkeys(names, 1) | arrays


# If `live_items` is not zero, the work items from that one on only wait and raise their signal.
_HEADER = _words(
    "opcode", "op", "first_sm", "sm_count", "first_work_item", "live_items", signals=MAX_WAITS, counts=MAX_WAITS
)

# Starts and strides count in units of 16 bytes.
_LOAD_DESCRIPTORS: dict[int, Fields] = {
    # Operands: the weight and, if `matrix_stride` is not zero, the matrix of each block of rows.
    # `box` counts the program's boxes from one. It is zero if the tiles are not boxes.
    Opcode.LOAD_WEIGHTS: _words(
        "columns", "item_columns", "depth_bytes", "piece_bytes", "tile_columns", "box",
        "start", "matrix_stride", "row_stride",
    ),
    # The same, for a weight that lies as `[depth, columns]`. A matrix's last strip has `last_box`.
    Opcode.LOAD_STRIP: _words(
        "columns", "item_columns", "depth", "tile_rows", "pitch_bytes", "box", "last_box",
        "start", "matrix_stride", "row_stride",
    ),
    # Operands: the keys, the values, the KV splits and, if `page_keys` is not zero, the page table.
    # Paged rows are gathered one by one, `key_stride` apart, unless each tile is one run in a page.
    Opcode.LOAD_KEYS: _words(
        "heads", "row_blocks", "piece_keys", "pages", "page_keys", "gathers", "key_stride",
        row_bytes=2, starts=2, request_strides=2, head_strides=2,
    ),
}  # fmt: skip

FORMATS: dict[Engine, Format] = {
    "load": Format(_HEADER, operands=4, descriptors=_LOAD_DESCRIPTORS),
    "compute": Format(_HEADER | _words("step", "signal"), operands=MAX_OPERANDS),
}
