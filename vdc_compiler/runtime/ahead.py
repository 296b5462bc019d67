"""Compiles kernels side by side, ahead of their launches. NVRTC releases the GIL, so planning goes on meanwhile."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from . import disk_cache
from .nvrtc import compile_cuda
from .plan import Plan


class Kernels(ThreadPoolExecutor):
    """Its block ends once all are compiled, and no thread outlives it. Each plan's `binary` then finds the result."""

    def __init__(self) -> None:
        super().__init__()
        self._keys: set[str] = set()
        self._sources: set[tuple[str, int]] = set()

    def start(self, plan: Plan) -> None:
        """If NVRTC refuses the kernel, it is `binary` that raises."""
        if plan.key not in self._keys and disk_cache.read(plan.key) is None:
            if (source := (plan.cuda, plan.target.arch)) not in self._sources:
                self.submit(compile_cuda, *source)
            self._sources.add(source)
        self._keys.add(plan.key)


dry: ContextVar[Kernels | None] = ContextVar("dry", default=None)
"""Set during a `dry_run()`."""


@contextmanager
def dry_run() -> Iterator[None]:
    """This thread's launches in the block are compiled, and not run. They give zeros, and write to no input."""
    with Kernels() as kernels:
        token = dry.set(kernels)
        try:
            yield
        finally:
            dry.reset(token)
