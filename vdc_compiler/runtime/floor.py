"""A kernel that only reads memory. Its time is the floor that the benchmarks compare a step with."""

import struct

import torch

from . import driver
from .standalone import Standalone

_THREADS, _BLOCKS_PER_SM = 512, 4  # as in the kernel's `__launch_bounds__`
KERNEL = Standalone("engine/floor.cuh", "read_once", _THREADS)


def read_once(memory: torch.Tensor) -> None:
    blocks = driver.target_of(index := memory.device.index).sms * _BLOCKS_PER_SM
    KERNEL.launch(index, blocks, struct.pack("2Q", memory.data_ptr(), memory.nbytes // 16))
