"""Finds the symbols that count a graph's rows, and chooses the range of each that one plan serves.

Matmuls and attention are tiled for a range's greatest value. Ranges end at powers of two, so six plans serve 2 to 64
rows, and none is tiled for more than twice the rows that it gets.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import fx

from ..ir.target import MAX_LAUNCH_ROWS
from .capture import ATTENTION
from .lowering import MICRO_OPS
from .sizes import Ranges, Symbols, symbols_in

aten = torch.ops.aten

_MATMULS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._grouped_mm
_REMEMBERED_CALLS = 256  # sympy is too slow to ask on every call


class Rows:
    def __init__(self, module: fx.GraphModule, symbols: Symbols) -> None:
        ops = [node for node in module.graph.nodes if symbols.places and _is_tiled_by_rows(node)]
        shapes = [node.meta["val"].shape[:-1] for node in ops]
        counted = symbols_in(n for shape in shapes for n in shape)
        self._positions = {name: position for position, name in enumerate(symbols.places) if name in counted}
        # Attention has `[..., head, token]` rows, and a batched matmul `[block, token]`.
        prompts = [shape for shape in shapes if len(shape) > 1 and symbols_in(shape[-1:])]
        counts = {(prod(shape[:-2]) * shape[-1]).node.expr for shape in prompts}
        self._prompt_rows = [count for count in counts if count.free_symbols <= self._positions.keys()]
        self._ranges = lru_cache(maxsize=_REMEMBERED_CALLS)(self._choose)

    @property
    def count_tokens(self) -> bool:
        """Whether the tokens of a request vary, and not just the number of requests."""
        return bool(self._prompt_rows)

    def ranges(self, given: Sequence[Any], any_number: bool) -> Ranges:
        """Many rows are a library's work, and the rest of the graph needs no bound then, unless `any_number`."""
        return self._ranges(tuple([given[position] for position in self._positions.values()]), any_number)

    def _choose(self, given: tuple[int, ...], any_number: bool) -> Ranges:
        values = dict(zip(self._positions, given, strict=True))
        if not any_number and any(rows.subs(values) > MAX_LAUNCH_ROWS for rows in self._prompt_rows):
            return {}
        few = (name for name, value in values.items() if value > 1 and (any_number or value <= MAX_LAUNCH_ROWS))
        return {self._positions[name]: _range_of(values[name]) for name in few}


def _range_of(rows: int) -> range:
    greatest = 1 << (rows - 1).bit_length()
    return range(greatest // 2 + 1, greatest + 1)


def _is_tiled_by_rows(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and (
        op is ATTENTION or op.overloadpacket in _MATMULS or op.name() in MICRO_OPS
    )
