"""The table of tensor maps, whose address is that of every map in it."""

import pytest

from vdc_compiler.ir.target import TENSOR_MAP_BYTES
from vdc_compiler.ir.tiles import Box
from vdc_compiler.runtime.tensor_maps import table_of


@pytest.mark.parametrize("maps", [1, 1500])
def test_the_table_owns_what_a_copy_may_fetch_out_of_bounds(maps):
    addresses = set()

    def encode(address, *_):
        addresses.add(address)
        return bytes(TENSOR_MAP_BYTES)

    table = table_of([Box(128, 128, (8, 16), (4096, 128))] * maps, "cpu", encode)
    memory = table.untyped_storage()
    assert len(table) == maps and addresses == {memory.data_ptr()} and memory.nbytes() >= 128 * 1024


def test_a_kernel_without_boxes_takes_no_memory_for_them():
    assert not table_of([], "cpu", None).untyped_storage().nbytes()
