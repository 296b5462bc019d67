"""Groups the rows that have chosen the same matrix, so that a batch reads an expert once, not for each pick."""

from functools import cache
from math import comb

import torch

from ...ir.builder import Builder
from ...ir.expr.index import Checked, Index, ceil_div
from ...ir.expr.scalar import Scalar, apply, as_int32, below
from ...ir.expr.size import planned
from ...ir.expr.view import View
from ...ir.weight import WeightIndex

_GROUP_ROWS = 8  # An mma takes this many for the price of one, but each takes room in the arena.
_MIN_SAVED_BYTES = 32 << 20  # The table takes three hops, in which the memory could have delivered this much.
_MAX_PAIRS = 1 << 20


def is_worth_grouping(picks: int, matrices: int, matrix_bytes: int) -> bool:
    """If the rows choose independently."""
    distinct = matrices * (1 - (1 - 1 / matrices) ** picks)
    return (picks - distinct) * matrix_bytes >= _MIN_SAVED_BYTES and picks * max(picks, matrices) <= _MAX_PAIRS


def grouped(builder: Builder, chosen: View, matrices: int, stride: int) -> WeightIndex:
    """Blocks in the order of their matrices. A matrix has as many as its rows fill, and the unused ones come last."""
    (picks,), most = chosen.shape, planned(chosen.shape[0])
    rows = _GROUP_ROWS if most > 2 * matrices else _GROUP_ROWS // 2
    blocks = min(most, (most + (rows - 1) * matrices) // rows)

    def folded(op: str, terms: View) -> View:
        return builder.reduce(op, terms.to(torch.int32), [terms.rank - 1]).reshape(terms.shape[:-1])

    def is_earlier_twin(pick: Index, other: Index) -> Scalar:
        return apply("eq", chosen.at(other), chosen.at(pick)) & below(other - pick, 0)

    counts = folded(
        "add", View.of((matrices, picks), lambda matrix, pick: apply("eq", chosen.at(pick), as_int32(matrix)))
    )
    ranks = folded("add", View.of((picks, picks), is_earlier_twin))

    def blocks_before(matrix: Index, other: Index) -> Scalar:
        return apply("where", below(other - matrix, 0), (counts.at(other) + (rows - 1)) / rows, 0)

    starts = folded("add", View.of((matrices + 1, matrices), blocks_before))

    def matrix_if_owner(block: Index, matrix: Index) -> Scalar:
        owns = apply("le", starts.at(matrix), as_int32(block)) & apply("lt", as_int32(block), starts.at(matrix + 1))
        return apply("where", owns, as_int32(matrix), -1)

    def place_of(pick: Index) -> Scalar:
        return starts.at(Checked(chosen.at(pick).to(torch.int64), matrices)) * rows + ranks.at(pick)

    places = builder.define(View.of([picks], place_of))

    def pick_if_member(block: Index, row: Index, pick: Index) -> Scalar:
        return apply("where", apply("eq", places.at(pick), as_int32(block * rows + row)), as_int32(pick), most)

    owners = folded("maximum", View.of((blocks, matrices), matrix_if_owner)).buffer
    assert owners
    members = folded("minimum", View.of((blocks, rows, picks), pick_if_member))
    return WeightIndex(owners, stride, blocks, members, _expected_blocks(most, matrices, rows))


@cache
def _expected_blocks(picks: int, matrices: int, rows: int) -> int:
    def chance(count: int) -> float:
        """That so many picks fall on one matrix."""
        return comb(picks, count) * (matrices - 1) ** (picks - count) / matrices**picks

    return round(matrices * sum(chance(count) * ceil_div(count, rows) for count in range(picks + 1)))
