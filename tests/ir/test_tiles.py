"""How a weight's columns are shared among work items."""

from itertools import combinations

import pytest

from vdc_compiler.ir.tiles import WeightTiling


@pytest.mark.parametrize("columns", [8, 32, 33, 96, 100])
def test_the_total_of_columns_counts_each_narrow_item_of_each_row_block(columns):
    tiling = WeightTiling(columns, item_columns=32, depth_bytes=256, piece_bytes=256)
    for start, stop in combinations(range(12), 2):
        items = range(start, stop)
        assert tiling.total_columns(items) == sum(len(tiling.columns_of(item)) for item in items)
