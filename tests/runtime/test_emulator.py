"""The emulator must see a race between warps, or every emulated test would pass with one."""

from contextlib import nullcontext
from types import SimpleNamespace

import emulator
import pytest

from vdc_compiler.codegen import standalone

KERNEL = """
extern "C" __global__ void kernel(int) {{
  u32& word = *reinterpret_cast<u32*>(shared_memory);
  if (threadIdx.x == 0) word = 1;
  {barrier};
  if (threadIdx.x == 32) word = {value};
  __syncthreads();
}}
"""


@pytest.mark.parametrize(
    ("barrier", "value", "races"),
    [("", "word", True), ("", "2", True), ("", "1", False), ("__syncthreads()", "2", False)],
)
def test_warps_need_a_barrier_unless_they_write_the_same(barrier, value, races):
    cuda = standalone("engine/ptx.cuh") + KERNEL.format(barrier=barrier, value=value)
    with pytest.raises(AssertionError, match="warps race") if races else nullcontext():
        emulator.launch_standalone(SimpleNamespace(cuda=cuda, name="kernel", threads=64), 0, 1, bytes(4))
