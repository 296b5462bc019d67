"""Clocks: for the device, for the wall, and for the backend's work on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any

import torch

from ...frontend.capture import AtenGraph, Boxed, capture
from ...runtime.executable import Executable
from ...runtime.faults import raise_pending_fault
from ...runtime.options import Options
from ..errors import UsageError

STEPS = 16  # in one timed round
_ROUNDS = 15
_SLOW_MS, _SLOW_ROUNDS = 10, 3  # A step this slow varies little, and all rounds of it would take minutes.


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise UsageError("this command needs a GPU. `vdc dump` plans without one.")


def finish() -> None:
    """Waits for the GPU and raises its faults, so that a launch that stopped early is not timed as a quick one."""
    try:
        torch.cuda.synchronize()
    finally:  # After a trap, CUDA's own error names no op and no line.
        raise_pending_fault()


def timed_ms(call: Callable[[], Any]) -> tuple[Any, float]:
    finish()
    start = perf_counter()
    result = call()
    finish()
    return result, 1000 * (perf_counter() - start)


def device_ms(step: Callable[[], object], rewind: Callable[[], None]) -> float:
    """The median time of a step that is replayed as a CUDA graph. `rewind` runs before each round."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def one_round() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        rewind()
        graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(STEPS):
            graph.replay()
        end.record()
        finish()
        return start.elapsed_time(end) / STEPS

    first = one_round()
    return median([first, *(one_round() for _ in range(1, _ROUNDS if first < _SLOW_MS else _SLOW_ROUNDS))])


def wall_ms(step: Callable[[], object], rewind: Callable[[], None]) -> float:
    def one_round() -> float:
        rewind()
        torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        return (perf_counter() - start) * 1000 / STEPS

    return median(one_round() for _ in range(_ROUNDS))


@dataclass
class TimedBackend:
    """The backend, with a clock around all that it does after tracing."""

    options: Options
    seconds: list[float] = field(default_factory=list)  # one entry for each call

    def __call__(self, module: AtenGraph, inputs: Sequence[Any]) -> Any:
        return capture(module, inputs, self._timed)

    def _timed(self, graph: AtenGraph) -> Boxed:
        executable = Executable(graph, self.options)

        def call(args: list[Any]) -> Sequence[Any]:
            start = perf_counter()
            results = executable(args)
            self.seconds.append(perf_counter() - start)
            return results

        return call
