"""Compiles a function, and replays it from a CUDA graph once Dynamo has vouched that nothing has changed."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch

from ..frontend.capture import AtenGraph, Boxed, capture
from ..runtime.executable import Executable
from ..runtime.options import Options

log = logging.getLogger("vdc_compiler")

_RECOMPILES = 256  # past its limit, Dynamo would go on in eager mode

_calls: ContextVar[list[object] | None] = ContextVar("calls", default=None)


class Compiled:
    """With a history of its own: Dynamo keeps its results, and counts them, with the code object."""

    def __init__(self, function: Any, options: Options, watched: bool = False) -> None:
        self._function = FunctionType(function.__code__.replace(), function.__globals__)
        self._options, self._watched = options, watched
        self._compiled = self._compile(whole=True)

    def _compile(self, whole: bool) -> Callable[..., Any]:
        options, self._whole = self._options, whole
        watched = self._watched and whole

        def executable(graph: AtenGraph) -> Boxed:
            own = Executable(graph, options)

            def call(args: list[Any]) -> Sequence[Any]:
                if watched and (calls := _calls.get()) is not None:
                    calls.append((own, [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]))
                return own(args)

            return call

        def backend(module: AtenGraph, inputs: Sequence[Any]) -> Any:
            return capture(module, inputs, executable)

        return torch.compile(self._function, backend=backend, fullgraph=whole, dynamic=False)

    def __call__(self, *args: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILES, skip_nnmodule_hook_guards=False):
            try:
                return self._compiled(*args)
            except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError) as error:
                if not self._whole:
                    raise
                reason = str(error).splitlines()[0]
                log.warning(
                    "vdcores: the host starts each step, because of a graph break (%s). That is slower.", reason
                )
                self._compiled = self._compile(whole=False)
                return self._compiled(*args)


class Replay:
    """For a function that makes one watched call, whose graph and addresses then stand for all that it does."""

    def __init__(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None
        self._trusted, self._possible = False, True
        self._last, self._captured = list[object](), list[object]()
        self._result: Any = None

    def doubt(self) -> None:
        """Something may have changed, such as a weight's address: the next call goes through Dynamo's guards."""
        self._trusted = False

    def __call__(self, function: Callable[[], Any], device: torch.device) -> Any:
        """A replay gives the same tensors every time."""
        if self._trusted and self._graph:
            self._graph.replay()
            return self._result
        token = _calls.set(calls := list[object]())
        try:
            result = function()
        finally:
            _calls.reset(token)
        if calls and calls == self._last != self._captured and device.type == "cuda" and self._possible:
            with torch.cuda.device(device):
                self._capture(function, calls)
        self._trusted, self._last = calls == self._captured, calls
        return result

    def _capture(self, function: Callable[[], Any], calls: list[object]) -> None:
        pool = torch.cuda.graph_pool_handle()
        try:
            self._graph, self._result = _captured(function, pool)
            self._captured = calls
        except RuntimeError as error:
            reason, self._possible = str(error).splitlines()[0], False
            log.warning(
                "vdcores: the host starts each step, which no CUDA graph can hold (%s). That is slower.", reason
            )
            # torch leaves its allocator and its random numbers thinking that the capture goes on.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            _captured(lambda: torch.zeros(1, device="cuda"), torch.cuda.graph_pool_handle())


def _captured(function: Callable[[], Any], pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Not by `torch.cuda.graph`, which would first empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, function()
        finally:
            graph.capture_end()
