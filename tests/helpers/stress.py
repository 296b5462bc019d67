"""Kernels that run under the worst conditions: each engine dawdles at random, and all that is unwritten is garbage."""

import os
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from vdc_compiler.codegen import cuda
from vdc_compiler.runtime import driver, kernel

DAWDLE = """
__device__ __noinline__ void dawdle() {
  const u32 noise = (u32(clock64()) ^ blockIdx.x << 20 ^ threadIdx.x / 32 << 12) * 2654435761u;
  if (noise >> 29 == 0) __nanosleep(noise >> 15 & (noise >> 26 ? 1023 : 16383));
}
"""
WIPE_SLOT = """for (int at = 0; at < SLOT_BYTES; at += 16)
      *const_cast<uint4*>(ptx::shared_pointer<uint4>(engine.slot(next.slot) + at)) = {~0u, ~0u, ~0u, ~0u};
    if (WARP_LOADS) __syncwarp();
    """
WIPE_ALL = """for (u32 at = CONTROL_BYTES + threadIdx.x; at < launch.ring_start_bytes; at += THREADS)
    shared_memory[at] = 0xff;
  """
BEFORE = {
    "engine/ptx.cuh": {
        "namespace ptx {": DAWDLE,
        "DEVICE void arrive() {": None,
        "DEVICE int load_acquire(const int* counter) {": None,
        "DEVICE void increment_release(int* counter) {": None,
        "DEVICE int increment_acquire_release(int* counter) {": None,
        "DEVICE void sync_threads() {": None,
        "DEVICE bool sync_threads_or(bool flag) {": None,
    },
    "engine/load.cuh": {"if (!tile.is_gathered() && !tile.is_strip())": WIPE_SLOT},
    "engine/kernel.cuh": {"ptx::fence_shared_for_bulk();": WIPE_ALL},
    "engine/compute.cuh": {"mark(SIGNALLED);": "dawdle();", "return tile;": "dawdle();"},
}
"""What goes before a piece of a template. With nothing, the function that it opens starts by dawdling."""


def _stressed(template):
    def source(name):
        text = template(name)
        for place, addition in BEFORE.get(name, {}).items():
            assert text.count(place) == 1, place
            text = text.replace(place, addition + place if addition else place + " dawdle();")
        return text

    return source


@contextmanager
def stressed():
    bind = kernel.Kernel.bind

    def bind_to_garbage(self, pointers, values, scratch, *rest):
        stream = torch.cuda.current_stream().cuda_stream
        driver._checked(driver.driver.cuMemsetD8Async(scratch, 0xFE, self.scratch_bytes(values), stream))
        return bind(self, pointers, values, scratch, *rest)

    with (
        TemporaryDirectory() as folder,  # nothing else may find these kernels
        patch.dict(os.environ, VDC_CACHE_DIR=folder),
        patch.object(cuda, "_template", _stressed(cuda._template)),
        patch.object(kernel.Kernel, "bind", bind_to_garbage),
    ):
        yield
