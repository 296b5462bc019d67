"""A function that the backend compiles, and a record of the graphs that each call of it runs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.convert_frame import compile_lock

from ..cpython import compiler_work
from ..frontend.capture import AtenGraph, Boxed, capture

log = logging.getLogger("vdc_compiler")

GRAPH_BREAKS = torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError

WHILE_NOTHING_IS_TRACED = compile_lock
"""Hold it around a model's own forward. `is_compiling()` is true in every thread during a trace, and libraries that
see it change between two of their lines fail."""

_MAX_TRACES = 256  # past its limit, which is 8 by default, Dynamo refuses to trace a function again

_DYNAMO_SETTINGS = torch._dynamo.config.patch(
    recompile_limit=_MAX_TRACES,
    skip_nnmodule_hook_guards=False,
    side_effect_replay_policy="info",  # under "silent", Dynamo keeps no record of whose code has a side effect
)


class Call(NamedTuple):
    """One run of one graph."""

    executable: Boxed
    args: list[Any]
    outputs: Sequence[Any]


@dataclass
class Watch:
    calls: list[Call] = field(default_factory=list)
    is_complete: bool = True  # False after a graph break, around which Python does work that no call shows.


_watches: ContextVar[tuple[Watch, ...]] = ContextVar("watches", default=())


@contextmanager
def watching() -> Iterator[Watch]:
    """The graphs that this thread's `Compiled` functions run in the block."""
    token = _watches.set((*_watches.get(), watch := Watch()))
    try:
        yield watch
    finally:
        _watches.reset(token)


def mark_varying(tensor: Tensor, *axes: int) -> Tensor:
    """One trace then serves any length of these axes above one."""
    torch._dynamo.maybe_mark_dynamic(tensor, [axis % tensor.dim() for axis in axes if tensor.shape[axis] > 1])
    return tensor


def first_rows(tensor: Tensor, count: int) -> Tensor:
    """Their number may vary. They are detached from their base, on whose shape Dynamo would otherwise guard."""
    return mark_varying(tensor[:count].detach(), 0)


def equate_shapes(tensors: Sequence[Tensor], axes: int) -> None:
    """Tells Dynamo, which gives each tensor symbols of its own, that their first axes are equally long."""
    for tensor in tensors[1:]:
        for axis in range(axes):
            if tensor.shape[axis] != tensors[0].shape[axis]:  # a guard; `torch._check` would leave an op in the graph
                raise ValueError("Tensors for the same rows differ in their shapes.")


class Compiled:
    """Threads may share one, and then share its traces and kernels."""

    def __init__(
        self,
        function: Any,
        compiler: Callable[[AtenGraph], Boxed],
        check_trace: Callable[[fx.GraphModule], None] = lambda _: None,
        must_be_whole: bool = False,
    ) -> None:
        """`check_trace` is given Dynamo's graph of the whole function. It may change that, or raise to refuse it."""
        # Dynamo keeps and counts its traces on the code object, so each instance gets a copy of that.
        self._function = FunctionType(function.__code__.replace(), function.__globals__)
        self._compiler, self._check_trace, self._must_be_whole = compiler, check_trace, must_be_whole
        self._compile(is_whole=True)

    def _compile(self, is_whole: bool) -> None:
        compiler, check_trace = self._compiler, self._check_trace

        def watched(graph: AtenGraph) -> Boxed:
            executable = compiler(graph)

            def call(args: list[Any]) -> Sequence[Any]:
                kept = list(args)  # the callee may empty the list
                outputs = executable(args)
                for watch in _watches.get():
                    watch.calls.append(Call(executable, kept, outputs))
                return outputs

            return call

        def backend(module: AtenGraph, inputs: Sequence[Any]) -> Any:
            if is_whole:
                check_trace(module)
            return capture(module, inputs, watched)

        self.is_whole = is_whole
        compiled = torch.compile(self._function, backend=backend, fullgraph=is_whole, dynamic=False)
        self._compiled = compiler_work(compiled)

    def __call__(self, *args: Any) -> Any:
        """Under Dynamo's lock, because a compiled function raises if it is called while another thread traces."""
        with compile_lock, _DYNAMO_SETTINGS:
            try:
                return self._compiled(*args)
            except GRAPH_BREAKS as error:
                if self._must_be_whole or not self.is_whole:
                    raise
                reason = str(error).splitlines()[0]
                log.warning(
                    "vdcores: the host starts each step, because of a graph break (%s). That is slower.", reason
                )
                self._compile(is_whole=False)
                return self._compiled(*args)
            finally:
                for watch in _watches.get():
                    watch.is_complete &= self.is_whole
