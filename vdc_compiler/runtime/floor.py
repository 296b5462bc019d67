"""The yardstick of the benchmarks: a kernel that only reads."""

import struct

import torch

from ..codegen import standalone
from . import driver
from .nvrtc import compile_cuda

_THREADS, _BLOCKS_PER_SM = 512, 4  # its launch bounds


def read_once(memory: torch.Tensor) -> None:
    index = memory.device.index
    target = driver.target_of(index)
    cubin = compile_cuda(standalone("floor.cuh"), target.arch).cubin
    function = driver.Function(cubin, "read_once", index, target.sms * _BLOCKS_PER_SM, _THREADS)
    stream = torch.cuda.current_stream(index).cuda_stream
    function.launch(stream, struct.pack("2Q", memory.data_ptr(), memory.nbytes // 16))
