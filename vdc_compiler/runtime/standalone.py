"""Small kernels that are one template each, and no part of a plan."""

from functools import cache

import torch

from ..codegen import standalone
from . import driver
from .nvrtc import compile_cuda


class Standalone:
    """It is compiled at its first launch on each GPU, which may therefore not be captured."""

    def __init__(self, template: str, name: str, threads: int, **constants: int) -> None:
        self._template, self._name, self._threads, self._constants = template, name, threads, constants
        self._function = cache(self._load)

    @property
    def cuda(self) -> str:
        return standalone(self._template, **self._constants)

    def _load(self, index: int) -> driver.Function:
        cubin = compile_cuda(self.cuda, driver.target_of(index).arch).cubin
        return driver.Function(driver.Module(cubin, index), self._name, self._threads)

    def launch(self, index: int, blocks: int, parameter: bytes) -> None:
        """On the current stream of that GPU, which must be the current one."""
        self._function(index).launch_blocks(blocks, torch._C._cuda_getCurrentRawStream(index), parameter)
