"""Repeats a call that has a library's kernels between its launches, with as little work on the host as possible.

A tape lists the call's launches and ATen ops with all their tensors in place, so that the host only starts each one.
It becomes CUDA graphs too, where stream capture is safe.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from itertools import accumulate
from struct import pack
from typing import Any, NamedTuple, TypeGuard
from weakref import ref

import torch
from torch import Tensor

from ..frontend.capture import Boxed
from ..ir.expr.index import round_up
from . import driver, stream_capture
from .recorder import ALIGNMENT_BYTES, Arena, LaunchStep, OpStep, Recorder
from .stream_capture import BRANCHES, Start, StreamCapture

_MAX_ACTIVATION_BYTES = 1 << 28
_MAX_ARENA_BYTES = 1 << 29  # with widened weights
_KEPT_TAPES = 256  # enough for every padded length and number of prompts in a chunk

Step = LaunchStep | OpStep
Program = list[Start]
Setting = Hashable
"""Calls with equal settings differ only in what their `HostOp` leaves to the host."""


class HostOp(NamedTuple):
    """A custom op whose work may depend on what only the host knows."""

    op: Any
    start: Callable[..., Start | None]  # It takes the op's arguments and `out`.


class _Tape:
    def __init__(self, recorder: Recorder, arena: Arena, memory: Tensor, host_op: HostOp) -> None:
        self.steps, self.outputs = arena.placed(memory.untyped_storage(), (recorder.steps, recorder.outputs))
        self._device, self._host_op = memory.device, host_op
        # Each launch has scratch memory of its own, so that one kernel can reset it for all of them.
        sizes = _scratch_bytes(recorder, memory.device)
        self._scratch = memory[arena.size_bytes :][: sum(sizes)]
        self._scratch_starts = list(accumulate(sizes, initial=self._scratch.data_ptr()))
        self._by_host: dict[int, Program] = {}  # for each stream
        self.graphs: dict[Setting, Program] = {}

    def __call__(self, setting: Setting) -> Sequence[Any]:
        stream = _stream(self._device)
        program = self.graphs.get(setting)
        if not program or driver.green_sms(stream) is not None:  # a graph would take its kernels out of that context
            program = self._by_host.get(stream) or self._by_host.setdefault(stream, self._starts(stream))
        for start in program:
            if rest := start():
                rest()
        return self.outputs

    def _starts(self, stream: int) -> Program:
        """The reset of scratch memory, then each step."""
        sms = driver.green_sms(stream) if self._device.type == "cuda" else None

        def start_of(step: Step, scratch: int) -> Start:
            if isinstance(step, OpStep):
                start = partial(step.function, *step.args, **step.kwargs)
                return start if step.function is self._host_op.start else partial(_leaving_nothing, start)
            if self._device.type != "cuda":
                return partial(step.variant.simulate, step.tensors, step.values)
            pointers = pack(f"{len(step.tensors)}P", *map(Tensor.data_ptr, step.tensors))
            launch = step.variant.kernel.bind(pointers, step.values, scratch)
            launch.check_fits(sms)
            return partial(launch.function.launch, stream, launch.parameter)

        reset = partial(_leaving_nothing, partial(self._scratch.fill_, 0xFF))
        return [reset, *map(start_of, self.steps, self._scratch_starts)]

    def capture(self, setting: Setting, capture: StreamCapture) -> None:
        reset, *starts = self._starts(capture.stream)
        self.graphs[setting] = capture([[reset], *(starts[group] for group in self._independent_steps())])

    def _independent_steps(self) -> Iterator[slice]:
        """Runs of steps that may go side by side. Alone, a matmul of few rows is too short to fill the GPU."""

        def is_library(step: Step) -> TypeGuard[OpStep]:
            return isinstance(step, OpStep) and step.function is not self._host_op.start

        def may_overlap(a: Step, b: Step) -> bool:
            return is_library(a) and is_library(b) and not (a.writes_operand_of(b) or b.writes_operand_of(a))

        first = 0
        for number, step in enumerate(self.steps):
            if number - first == BRANCHES or not all(may_overlap(step, other) for other in self.steps[first:number]):
                yield slice(first, first := number)
        yield slice(first, None)


def _leaving_nothing(call: Callable[[], object]) -> None:
    call()


def _scratch_bytes(recorder: Recorder, device: torch.device) -> list[int]:
    """Of each step."""
    return [
        round_up(step.variant.kernel.scratch_bytes(step.values), ALIGNMENT_BYTES)
        if isinstance(step, LaunchStep) and device.type == "cuda"
        else 0
        for step in recorder.steps
    ]


def _most_bytes(recorder: Recorder, arena: Arena) -> int:
    """A call that needs more keeps the GPU busy without a tape. Widened weights are large even in a short one."""
    widened = Arena([weight for weight in recorder.weights if arena.offset_of(weight.start) is not None])
    return min(_MAX_ACTIVATION_BYTES + widened.size_bytes, _MAX_ARENA_BYTES)


def _stream(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    driver.ensure_context(device.index)
    return torch._C._cuda_getCurrentRawStream(device.index)


class Tapes:
    """For one thread at a time, whose current GPU is `device`. Each call overwrites the outputs of the one before."""

    def __init__(self, device: torch.device, host_op: HostOp) -> None:
        self._memory, self._host_op = torch.empty(0, dtype=torch.uint8, device=device), host_op
        self._planned: set[Boxed] = set()
        self._recorders: dict[Hashable, Recorder | None] = {}  # None for a call that gets no tape
        self._tapes: dict[Hashable, _Tape] = {}
        self._pending: dict[tuple[Hashable, Setting], Callable[[], None]] = {}
        self._latest: dict[Hashable, tuple[Hashable, list[tuple[ref, int]]]] = {}  # by sizes: a key, and its storages
        self._started: tuple[_Tape, Setting] | None = None
        self._capture = cache(partial(StreamCapture, device.index))

    def __call__(self, graph: Boxed, args: list[Any], sizes: Hashable, setting: Setting) -> Sequence[Any]:
        """The graph must write to none of its arguments, and `sizes` must decide their layouts."""
        key = graph, sizes, *[arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
        tape, started, self._started = self._tapes.get(key), self._started, None
        if graph not in self._planned:  # its first call plans and loads its kernels, with ops that no tape should hold
            self._planned.add(graph)
            return graph(args)
        if self._recorders.get(key, True) is None:
            return graph(args)

        if started != (tape, setting):
            storages = (arg.untyped_storage() for arg in args if isinstance(arg, Tensor))
            self._latest[sizes] = key, [(ref(storage), storage.data_ptr()) for storage in storages]
        if not (tape and setting in tape.graphs):
            self._pending[key, setting] = partial(copy_context().run, self._prepare, key, setting)
        if tape:
            return tape.outputs if started == (tape, setting) else tape(setting)
        if key in self._recorders:
            return graph(args)
        recorder = Recorder({self._host_op.op: self._host_op.start})
        outputs = recorder.run(graph, args)
        self._recorders[key] = recorder if recorder.is_complete else None
        return outputs

    def start_early(self, sizes: Hashable, setting: Setting) -> None:
        """Runs the tape that the next call will probably take, so that the GPU works while the host makes sure of it.

        It reads only memory that is still allocated, and writes only the arena. So a wrong guess costs only its time.
        """
        key, storages = self._latest.get(sizes, (None, []))
        if (tape := self._tapes.get(key)) and all(
            (now := was()) is not None and now.data_ptr() == at for was, at in storages
        ):
            tape(setting)
            self._started = tape, setting

    def prepare(self) -> None:
        """Makes tapes and graphs of the calls so far. Call it when nobody waits, and no output is needed any more."""
        self._started = None
        while self._pending:
            with suppress(torch.OutOfMemoryError):  # the call runs without a tape, and tries again
                self._pending.popitem()[1]()
        for key in list(self._recorders)[:-_KEPT_TAPES]:
            del self._recorders[key]
            self._tapes.pop(key, None)

    def _prepare(self, key: Hashable, setting: Setting) -> None:
        device = self._memory.device
        if key not in self._tapes and (recorder := self._recorders.get(key)):
            arena = Arena(recorder.allocated)
            if (size_bytes := arena.size_bytes + sum(_scratch_bytes(recorder, device))) > _most_bytes(recorder, arena):
                self._recorders[key] = None
                return
            if size_bytes > len(self._memory):  # earlier tapes keep their smaller arenas, which add up to less
                self._memory = self._memory.new_empty(1 << (size_bytes - 1).bit_length())
            self._tapes[key] = _Tape(recorder, arena, self._memory, self._host_op)
        if (tape := self._tapes.get(key)) and device.type == "cuda" and stream_capture.is_safe():
            tape.capture(setting, self._capture())
