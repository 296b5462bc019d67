"""The yardstick of the benchmarks: a kernel that only reads."""

import numpy as np
import torch

from ..codegen import standalone
from . import driver
from .nvrtc import compile_cuda

_THREADS, _BLOCKS_PER_SM = 512, 4  # its launch bounds


def read_once(memory: torch.Tensor) -> None:
    index = memory.device.index
    target = driver.target_of(index)
    function = driver.load_function(compile_cuda(standalone("floor.cuh"), target.arch).cubin, "read_once", index)
    span = np.array([memory.data_ptr(), memory.nbytes // 16], np.uint64)
    with driver.current_stream(index) as stream:
        stream.launch(function, target.sms * _BLOCKS_PER_SM, _THREADS, 0, span)
