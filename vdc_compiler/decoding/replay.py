"""Repeats a call of compiled functions without Dynamo's guards, which take the host about as long as a step.

Launches that are all ours are replayed as one CUDA graph. If ATen ops lie between them, the host starts each in turn:
a graph of those would need stream capture, which makes other threads' synchronisation and random numbers fail.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..runtime import ahead
from ..runtime.replay import Replay, record
from .compiled import Call, watching


class ReplayedCall:
    """For a function whose only effects are those of the `Compiled` functions that it calls."""

    def __init__(self) -> None:
        self._checked: tuple[list[Call], Tensor] | None = None  # what the last call through the guards did and gave
        self._signature: list[object] = []
        self._is_recorded = False
        self._graph: tuple[Replay, Tensor] | None = None  # and the result that it overwrites
        self.obstacle: str | None = None
        """Why the last recording could not become a graph."""

    def invalidate(self) -> None:
        """The next call goes through the guards, because something may have changed, such as a weight's address."""
        self._checked = None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        """The next call may overwrite the result."""
        if ahead.dry.get():
            return function()
        if self._checked is None:
            return self._check(function)
        if self._graph:
            self._graph[0]()
            return self._graph[1]
        if self._is_recorded:
            return _run_again(*self._checked)
        with record() as recording:
            result = _run_again(*self._checked)
        self.obstacle, self._is_recorded = recording.obstacle(), True
        self._graph = None if self.obstacle else (Replay(recording), result)
        return result

    def _check(self, function: Callable[[], Tensor]) -> Tensor:
        with watching() as watch:
            result = function()
        if watch.is_complete and watch.calls:
            signature = _signature(watch.calls)
            if signature != self._signature or (self._graph and self._graph[0].recording.obstacle()):
                self._signature, self._graph, self._is_recorded = signature, None, False
            self._checked = watch.calls, result
        return result


def _signature(calls: Sequence[Call]) -> list[object]:
    """Equal for calls that one CUDA graph can stand for. Outputs have new addresses each time, and are left out."""
    outputs = {output.data_ptr() for call in calls for output in call.outputs if isinstance(output, Tensor)}

    def identity(arg: Any) -> object:
        if not isinstance(arg, Tensor):
            return arg
        return None if (address := arg.data_ptr()) in outputs else address

    return [(call.executable, *map(identity, call.args)) for call in calls]


def _run_again(calls: Sequence[Call], result: Tensor) -> Tensor:
    successors: dict[UntypedStorage, Tensor] = {}  # for each earlier output, the one that this run has made

    def renewed(value: Any) -> Any:
        successor = successors.get(value.untyped_storage()) if isinstance(value, Tensor) else None
        return value if successor is None else successor.as_strided(value.shape, value.stride(), value.storage_offset())

    with torch._C._DisableAutocast():  # the graphs hold their casts already
        for call in calls:
            outputs = call.executable(list(map(renewed, call.args) if successors else call.args))
            pairs = zip(call.outputs, outputs, strict=True)
            successors |= {old.untyped_storage(): new for old, new in pairs if isinstance(old, Tensor)}
    return renewed(result)
