"""The CUDA driver: what a GPU can do, and a loaded kernel to launch on it."""

from collections.abc import Callable
from ctypes import addressof, c_char_p
from functools import cache, lru_cache, partial
from typing import Any
from weakref import finalize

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


def make_current(index: int) -> None:
    """A thread that has made no CUDA call has no context, even though torch gives it a current GPU."""
    _checked(driver.cuCtxSetCurrent(_primary_context(index)))


class Function:
    """A kernel on one GPU, which must be the current one at a launch. It takes one parameter, by value."""

    def __init__(self, cubin: bytes, name: str, index: int, blocks: int, threads: int, smem_bytes: int = 0) -> None:
        self._launch = partial(
            driver.cuLaunchCooperativeKernel, _load(cubin, name, index), blocks, 1, 1, threads, 1, 1, smem_bytes
        )

    def launch(self, stream: int, parameter: bytes, ones: int = 0, ones_bytes: int = 0) -> None:
        """After filling some memory with ones. Every block is resident, or the launch is refused."""
        handle, parameters = _stream(stream), c_char_p(parameter)  # an array of one pointer
        if ones_bytes:
            _checked(driver.cuMemsetD32Async(ones, 0xFFFFFFFF, ones_bytes // 4, handle))
        _checked(self._launch(handle, addressof(parameters)))


class Replay:
    """Some launches, recorded in a CUDA graph. Starting them again costs the host far less."""

    def __init__(self, launch: Callable[[int], None]) -> None:
        """`launch` takes a stream."""
        stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            _checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                launch(int(stream))
            finally:
                graph = _checked(driver.cuStreamEndCapture(stream))
        finally:
            driver.cuStreamDestroy(stream)
        try:
            self._graph = _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False  # one that is running finishes first

    def launch(self, stream: int) -> None:
        _checked(driver.cuGraphLaunch(self._graph, _stream(stream)))


_stream = lru_cache(maxsize=64)(driver.CUstream)


@cache
def _load(cubin: bytes, name: str, index: int) -> Any:
    _checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, target_of(index).smem_bytes))
    finally:
        driver.cuCtxPopCurrent()
    return function
