"""The CUDA driver: what a GPU can do, and a loaded kernel to launch on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import CDLL, addressof, c_char_p, c_void_p, cast, string_at
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple
from weakref import finalize

import torch
from cuda.bindings import driver

from ..ir.errors import CompileError, LaunchError
from ..ir.target import COHERENT, CXL, MIN_ARCH, PCIE_4, PCIE_5, TENSOR_MAP_BYTES, Target, has_high_bandwidth

_ONES = 0xFFFFFFFF
_SEMAPHORE_BYTES = 64
_SUSTAINED = 0.925  # The fraction of its memory's peak bandwidth that a plain read reaches on an H100.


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
    speed = _SUSTAINED * transfers_per_us * _attribute(index, "GLOBAL_MEMORY_BUS_WIDTH") / 8
    sms = _attribute(index, "MULTIPROCESSOR_COUNT")
    return Target(
        name,
        arch,
        sms,
        smem_bytes=_attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=_attribute(index, "L2_CACHE_SIZE"),
        clock_mhz=_attribute(index, "CLOCK_RATE") // 1000,
        memory_bytes_per_us=speed,
        high_bandwidth=has_high_bandwidth(speed, sms),
        pools=(
            COHERENT if _attribute(index, "HOST_NATIVE_ATOMIC_SUPPORTED") else PCIE_5 if arch >= 90 else PCIE_4,
            CXL,
        ),
    )


@cache
def _primary_context(index: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_device(index)))


def ensure_context(index: int) -> None:
    """A thread that has made no CUDA call has no context, even though torch gives it a current GPU.

    A context that is already current stays so: it may be a green context, with which the caller limits our SMs.
    """
    primary = _primary_context(index)
    if not int(_checked(driver.cuCtxGetCurrent())):
        _checked(driver.cuCtxSetCurrent(primary))


def green_sms(stream: int) -> int | None:
    """The number of SMs that work on this stream is confined to, if it belongs to a green context."""
    status, context = driver.cuStreamGetGreenCtx(_stream(stream))
    if status or not int(context):
        return None
    resource = _checked(driver.cuGreenCtxGetDevResource(context, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    return resource.sm.smCount


@contextmanager
def _on(index: int) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def synchronise(index: int) -> None:
    with _on(index):
        _checked(driver.cuCtxSynchronize())


def new_stream(index: int) -> int:
    """It is never destroyed, and does not wait for the default stream."""
    with _on(index):
        return int(_checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))


def pin(size_bytes: int, index: int) -> tuple[int, Callable[[], None]]:
    """New host memory that a GPU reaches at the same address, and a function that frees it."""
    with _on(index):
        status, address = driver.cuMemHostAlloc(size_bytes, driver.CU_MEMHOSTALLOC_PORTABLE)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"The host cannot pin {size_bytes:,} more bytes. Offload less.")
    return int(_checked((status, address))), partial(_release, driver.cuMemFreeHost, address, index)


def tensor_map(address: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int) -> bytes:
    """Of 16-bit elements, with the innermost dimension first. The other strides and the swizzle's span are in bytes."""
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(shape),
            address,
            list(map(driver.cuuint64_t, shape)),
            list(map(driver.cuuint64_t, strides)),
            list(map(driver.cuuint32_t, box)),
            [driver.cuuint32_t(1)] * len(shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + (f"{swizzle}B" if swizzle else "NONE")),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # a neighbour needs the rest of a line
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


class Module:
    """Machine code on one GPU."""

    def __init__(self, cubin: bytes, index: int) -> None:
        with _on(index):
            self.index, self.handle = index, _checked(driver.cuModuleLoadData(cubin))
        self.unload = partial(_release, driver.cuModuleUnload, self.handle, index)  # it does not keep `self` alive


def _release(release: Callable[[Any], Any], handle: Any, index: int) -> None:
    synchronise(index)
    with _on(index):
        _checked(release(handle))


class Function:
    """A kernel on one GPU, which must be the current one at a launch. It takes one parameter, by value."""

    def __init__(self, module: Module, name: str, threads: int, smem_bytes: int = 0) -> None:
        with _on(module.index):
            self.handle = _checked(driver.cuModuleGetFunction(module.handle, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self.handle, limit, target_of(module.index).smem_bytes))
        self.module, self.threads, self.smem_bytes = module, threads, smem_bytes

    def launch_blocks(self, blocks: int, stream: int, parameter: bytes) -> None:
        """Any number of them, which must not wait for each other."""
        parameters, shape = c_char_p(parameter), (blocks, 1, 1, self.threads, 1, 1, self.smem_bytes)
        _checked(driver.cuLaunchKernel(self.handle, *shape, _stream(stream), addressof(parameters), 0))


class CooperativeFunction(Function):
    """Its blocks may wait for each other: all are resident, or the driver refuses the launch."""

    def __init__(self, module: Module, name: str, blocks: int, threads: int, smem_bytes: int) -> None:
        super().__init__(module, name, threads, smem_bytes)
        self.blocks = blocks
        self._launch = partial(driver.cuLaunchCooperativeKernel, self.handle, blocks, 1, 1, threads, 1, 1, smem_bytes)

    def launch(self, stream: int, parameter: bytes) -> None:
        parameters = c_char_p(parameter)  # an array of one pointer
        _checked(self._launch(_stream(stream), addressof(parameters)))


class Launch(NamedTuple):
    """A memset of some memory to all ones, then a kernel that needs an SM for each block."""

    function: CooperativeFunction
    parameter: bytes
    reset_address: int
    reset_bytes: int

    def start(self, stream: int) -> None:
        _checked(driver.cuMemsetD32Async(self.reset_address, _ONES, self.reset_bytes // 4, _stream(stream)))
        self.function.launch(stream, self.parameter)

    def check_fits(self, sms: int | None) -> None:
        if sms is not None and self.function.blocks > sms:
            raise LaunchError(
                f"This launch needs {self.function.blocks} SMs at once, and the current green context has {sms}. "
                f'Nothing was started. Compile with options={{"sms": {sms}}}.'
            )

    def add_to(self, graph: Any, after: list[Any]) -> Any:
        """Adds a memset node and a kernel node to a graph, and returns the second."""
        function, parameters = self.function, c_char_p(self.parameter)  # the driver copies the parameter
        memset = driver.CUDA_MEMSET_NODE_PARAMS()
        memset.dst, memset.value, memset.elementSize = self.reset_address, _ONES, 4
        memset.width, memset.height = self.reset_bytes // 4, 1
        context = _primary_context(function.module.index)
        reset = _checked(driver.cuGraphAddMemsetNode(graph, after, len(after), memset, context))

        kernel = driver.CUDA_KERNEL_NODE_PARAMS()
        kernel.func, kernel.kernelParams = function.handle, addressof(parameters)
        kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ = function.blocks, 1, 1
        kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ = function.threads, 1, 1
        kernel.sharedMemBytes = function.smem_bytes
        node = _checked(driver.cuGraphAddKernelNode(graph, [reset], 1, kernel))
        enabled = driver.CUkernelNodeAttrValue()
        enabled.cooperative = 1
        cooperative = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        _checked(driver.cuGraphKernelNodeSetAttribute(node, cooperative, enabled))
        return node


class Graph:
    """A CUDA graph of launches on one GPU, one after the other.

    It is built node by node. Stream capture would be simpler, but while it lasts, another thread that synchronises the
    device gets an error.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches
        with _on(launches[0].function.module.index):
            graph, last = _checked(driver.cuGraphCreate(0)), list[Any]()
            try:
                for launch in launches:
                    last = [launch.add_to(graph, last)]
                self._executable = _checked(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)
        finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False  # a running graph finishes first

    def launch(self, stream: int) -> None:
        if (sms := green_sms(stream)) is None:
            _checked(driver.cuGraphLaunch(self._executable, _stream(stream)))
            return
        # A graph's nodes run in the context that they were made in, which would take them out of the green one.
        for launch in self._launches:
            launch.check_fits(sms)
        for launch in self._launches:
            launch.start(stream)


_stream = lru_cache(maxsize=64)(driver.CUstream)
_libc = cache(partial(CDLL, None))


class GraphWatch:
    """Tells when the graph that the caller is capturing has been destroyed, with all its clones and executables.

    The driver calls back from an internal thread, which must not wait for the GIL. So the callback is `sem_post`.
    """

    def __init__(self, stream: int) -> None:
        libc = _libc()
        libc.malloc.restype = c_void_p
        self._semaphore = c_void_p(libc.malloc(_SEMAPHORE_BYTES))  # it must outlive the interpreter
        libc.sem_init(self._semaphore, 0, 0)
        graph, post = driver.cuStreamGetCaptureInfo(_stream(stream))[3], cast(libc.sem_post, c_void_p).value
        unsynchronised = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
        user_object = _checked(
            driver.cuUserObjectCreate(self._semaphore.value, driver.CUhostFn(post), 1, unsynchronised)
        )
        move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
        _checked(driver.cuGraphRetainUserObject(graph, user_object, 1, move))

    def has_ended(self) -> bool:
        """After it has returned True, it must not be called again: the semaphore has been freed."""
        if ended := _libc().sem_trywait(self._semaphore) == 0:
            _libc().free(self._semaphore)
        return ended
