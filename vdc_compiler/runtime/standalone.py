"""Small kernels that are one template each, and no part of a plan."""

from functools import cache

import torch

from ..codegen import standalone
from . import driver
from .nvrtc import compile_cuda


class Standalone:
    """It is compiled at its first launch on each GPU, which may therefore not be captured."""

    def __init__(self, template: str, name: str, threads: int, smem_bytes: int = 0, **constants: int) -> None:
        self.name, self.threads, self.smem_bytes = name, threads, smem_bytes
        self._template, self._constants = template, constants
        self._function = cache(self._load)

    @property
    def cuda(self) -> str:
        return standalone(self._template, **self._constants)

    def _load(self, index: int) -> driver.Function:
        cubin = compile_cuda(self.cuda, driver.target_of(index).arch).cubin
        return driver.Function(driver.Module(cubin, index), self.name, self.threads, self.smem_bytes)

    def launch(self, index: int, blocks: int, parameter: bytes) -> None:
        """On the current stream of that GPU, which must be the current one."""
        self._function(index).launch_blocks(blocks, torch._C._cuda_getCurrentRawStream(index), parameter)
