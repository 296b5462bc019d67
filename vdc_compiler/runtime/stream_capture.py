"""Turns calls that start a library's kernels into CUDA graphs, by stream capture."""

from __future__ import annotations

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakSet, finalize

import torch

from . import driver

Start = Callable[[], "Start | None"]
"""Queues work on the current stream. It may return more, which no graph can hold, for the host to start each time."""

BRANCHES = 3
"""Of a graph, at most. Each costs a workspace of cuBLAS."""

_idle_streams = defaultdict[int, list[torch.cuda.Stream]](list)


def is_safe() -> bool:
    return _allocator_keeps_pools() and _is_the_only_thread()


def _allocator_keeps_pools() -> bool:
    """A graph needs what was allocated during its capture for as long as it lives."""
    caches = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1"
    return caches and torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync")


def _is_the_only_thread() -> bool:
    """During a capture, another thread that synchronises the device gets an error.

    The thread that watches progress bars outlives them, and never touches the GPU.
    """
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return all(type(thread).__module__.startswith("tqdm.") for thread in others)


class StreamCapture:
    """Its graphs share memory, so they must run one at a time, and not after it has been collected."""

    def __init__(self, index: int) -> None:
        # A graph keeps the cuBLAS workspace of the stream that captured it. torch hands out the same few streams again
        # and again, so the graphs of two models could share a workspace, and then run at once.
        idle = _idle_streams[index]
        self._streams = [
            idle.pop() if idle else torch.cuda.ExternalStream(driver.new_stream(index), index) for _ in range(BRANCHES)
        ]
        finalize(self, idle.extend, self._streams)
        self._graphs = WeakSet[torch.cuda.CUDAGraph]()

    @property
    def stream(self) -> int:
        """The one that is current when the first call of a group starts."""
        return self._streams[0].cuda_stream

    def __call__(self, groups: Iterable[Sequence[Start]]) -> list[Start]:
        """Graphs, and the host's work between them. The calls of a group run side by side."""
        program, left = list[Start](), deque(groups)
        while left:
            graph, rest = torch.cuda.CUDAGraph(), list[Start]()
            with self._capturing(graph):
                while left and not rest:
                    rest = self._start(left.popleft())
            self._graphs.add(graph)
            program += [graph.replay, *rest]
        return program

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        # torch refuses a pool whose graphs are all gone, as they are after a first capture has run out of memory.
        sibling = next(iter(self._graphs), None)
        with torch.cuda.stream(self._streams[0]):
            with torch.inference_mode(False):  # it makes the random generator's tensors, which later captures write to
                graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()

    def _start(self, group: Sequence[Start]) -> list[Start]:
        (main, *branches), rest = self._streams[: len(group)], []
        for branch in branches:
            branch.wait_stream(main)
        try:
            for stream, start in zip((main, *branches), group, strict=True):
                with torch.cuda.stream(stream):
                    rest.append(start())
        finally:
            for branch in branches:
                main.wait_stream(branch)
        return [start for start in rest if start]
