"""The CUDA driver: what a GPU can do, and a loaded kernel to launch on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from ..ir.errors import CompileError, LaunchError
from ..ir.target import Target
from .nvrtc import MIN_ARCH

_SUSTAINED = 0.925  # of the memory's peak speed, which is what a plain read reaches on an H100


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise LaunchError(f"The CUDA driver failed with {result[0].name}.")
    return result[-1]


@cache
def _device(index: int) -> Any:
    _checked(driver.cuInit(0))
    return _checked(driver.cuDeviceGet(index))


def _attribute(index: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return _checked(driver.cuDeviceGetAttribute(attribute, _device(index)))


@cache
def target_of(index: int) -> Target:
    """Limits come from the device, never from its name."""
    name = torch.cuda.get_device_name(index)
    arch = 10 * _attribute(index, "COMPUTE_CAPABILITY_MAJOR") + _attribute(index, "COMPUTE_CAPABILITY_MINOR")
    if arch < MIN_ARCH:
        raise CompileError(f"{name} is sm_{arch}, and vdcores needs sm_{MIN_ARCH} or later. Use another backend on it.")
    transfers_per_us = 2 * _attribute(index, "MEMORY_CLOCK_RATE") / 1000
    return Target(
        name,
        arch,
        sms=_attribute(index, "MULTIPROCESSOR_COUNT"),
        smem_bytes=_attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=_attribute(index, "L2_CACHE_SIZE"),
        clock_mhz=_attribute(index, "CLOCK_RATE") // 1000,
        memory_bytes_per_us=_SUSTAINED * transfers_per_us * _attribute(index, "GLOBAL_MEMORY_BUS_WIDTH") / 8,
    )


@cache
def _primary_context(index: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_device(index)))


@dataclass(frozen=True)
class Stream:
    handle: int

    def fill_with_ones(self, address: int, size_bytes: int) -> None:
        _checked(driver.cuMemsetD32Async(address, 0xFFFFFFFF, size_bytes // 4, self.handle))

    def launch(self, function: Any, blocks: int, threads: int, smem_bytes: int, parameter: np.ndarray) -> None:
        """Cooperatively: every block is resident, or the launch is refused."""
        parameters = np.array([parameter.ctypes.data], np.uint64)
        grid = (blocks, 1, 1, threads, 1, 1)
        _checked(driver.cuLaunchCooperativeKernel(function, *grid, smem_bytes, self.handle, parameters.ctypes.data))


@contextmanager
def current_stream(index: int) -> Iterator[Stream]:
    """Torch's stream on a device, and its context: the calling thread may have another device's, or none."""
    _checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield Stream(torch._C._cuda_getCurrentRawStream(index))
    finally:
        driver.cuCtxPopCurrent()


@cache
def load_function(cubin: bytes, name: str, index: int) -> Any:
    with current_stream(index):
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, target_of(index).smem_bytes))
    return function
