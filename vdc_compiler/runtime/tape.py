"""Repeats a call that has matmuls on cuBLAS between its launches, with as little work on the host as that allows.

A CUDA graph of it would need stream capture, which makes other threads' synchronisation fail. So a tape lists the
call's launches and ATen ops with all their tensors in place, and the host only starts each one: no view is made, no
output allocated and no address checked.

Intermediate tensors keep the addresses that the allocator gave them in the recorded call, less the gaps between them.
So whichever shared memory then, because their lives did not overlap, do so again.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from struct import pack
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..frontend.capture import Boxed
from ..ir.expr.index import round_up
from ..ir.expr.scalar import Layout
from ..ir.expr.size import Values
from . import driver, replay

aten = torch.ops.aten

OutForms = Mapping[Any, Callable[..., Any]]
"""For each op that a tape may hold, a function of the op's arguments that leaves its result in `out`."""

_OUT_FORMS: OutForms = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.full.default: lambda _, value, out, **__: out.fill_(value),
}
_ALIGNMENT_BYTES = 512  # as torch's allocator gives, so that a library chooses the same kernels
_MAX_ARENA_BYTES = 1 << 28  # A call with more intermediate values than this keeps the GPU busy without a tape.
_KEPT_TAPES = 64

_borrowed: Any = torch._C._construct_storage_from_data_pointer  # a storage that does not own its memory


class _Place(NamedTuple):
    """A tensor, without keeping its memory alive."""

    address: int
    layout: Layout
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> _Place:
        return _Place(tensor.data_ptr(), Layout(tensor.shape, tensor.stride(), tensor.dtype), tensor.device)


class _Launch(NamedTuple):
    variant: Any
    tensors: list[Any]  # the inputs, then the outputs
    values: Values


class _Op(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]


def _mapped(function: Callable[[Any], Any], kind: type, values: Any) -> Any:
    return tree_map_only(kind, function, values, is_leaf=lambda value: isinstance(value, _Place))


class _Recorder(TorchDispatchMode, replay.Recording):
    def __init__(self, out_forms: OutForms) -> None:
        TorchDispatchMode.__init__(self)
        replay.Recording.__init__(self)
        self._out_forms, self.steps, self.is_complete = out_forms, list[_Launch | _Op](), True
        self.allocated: list[range] = []  # the addresses of each intermediate tensor

    def add(self, variant: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], values: Values) -> None:
        self._note_allocated(*outputs)
        self.steps.append(_Launch(variant, list(map(_Place.of, (*inputs, *outputs))), values))

    def _note_allocated(self, *tensors: Tensor) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self.allocated += (range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in (aten.linear.default, aten.matmul.default):  # inference mode shows them whole
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if function := self._out_forms.get(op):
            self._note_allocated(result)
            self.steps.append(_Op(function, *_mapped(_Place.of, Tensor, (args, kwargs | {"out": result}))))
        elif op not in (aten._unsafe_view.default, aten.empty_strided.default) and not _is_view(result, *args[:1]):
            self.is_complete = False
        return result


def _is_view(result: Any, base: Any = None) -> bool:
    is_tensors = isinstance(result, Tensor) and isinstance(base, Tensor)
    return is_tensors and result is not base and result.untyped_storage() is base.untyped_storage()


class _Arena:
    """Maps the addresses of a recorded call's intermediate tensors to offsets with no gaps between them."""

    def __init__(self, allocated: Sequence[range]) -> None:
        self._runs: list[range] = []
        for run in sorted(allocated, key=lambda run: run.start):
            if self._runs and run.start < self._runs[-1].stop:
                self._runs[-1] = range(self._runs[-1].start, max(run.stop, self._runs[-1].stop))
            else:
                self._runs.append(run)
        self._offsets = [0]
        for run in self._runs:
            self._offsets.append(self._offsets[-1] + round_up(len(run), _ALIGNMENT_BYTES))
        self.size_bytes = self._offsets[-1]

    def tensor(self, memory: UntypedStorage, place: _Place) -> Tensor:
        """In `memory` if it is an intermediate tensor, and otherwise where it was."""
        (address, layout, device), offset = place, 0
        number = bisect_right(self._runs, address, key=lambda run: run.start) - 1
        if number >= 0 and address in self._runs[number]:
            offset = (self._offsets[number] + address - self._runs[number].start) // layout.dtype.itemsize
        else:
            memory = _borrowed(address, device, layout.span * layout.dtype.itemsize)
        return torch.empty(0, dtype=layout.dtype, device=device).set_(memory, offset, layout.shape, layout.strides)


class _Tape:
    def __init__(self, recorder: _Recorder, outputs: Any, arena: _Arena, memory: UntypedStorage) -> None:
        """`memory` may be emptied and filled again between two calls. The tape's tensors follow it."""
        launches = [step for step in recorder.steps if isinstance(step, _Launch)]
        self._on_gpu, self._memory, self._scratch_offset = memory.device.type == "cuda", memory, arena.size_bytes
        scratch = (launch.variant.kernel.scratch_bytes(launch.values) for launch in launches if self._on_gpu)
        self.size_bytes = arena.size_bytes + max(scratch, default=0)  # the launches take turns with it

        _fill(memory, self.size_bytes)
        placed = partial(_mapped, partial(arena.tensor, memory), _Place)
        self._steps, self._outputs = placed(recorder.steps), placed(outputs)
        self._bound: tuple[Hashable, list[Callable[[], Any]]] = None, []

    def __call__(self) -> Sequence[Any]:
        _fill(self._memory, self.size_bytes)
        if self._on_gpu:
            driver.ensure_context(self._memory.device.index)
        stream = torch._C._cuda_getCurrentRawStream(self._memory.device.index) if self._on_gpu else 0
        if self._bound[0] != (where := (self._memory.data_ptr(), stream)):
            self._bound = where, [self._bind(step, stream) for step in self._steps]
        for start in self._bound[1]:
            start()
        return self._outputs

    def _bind(self, step: _Launch | _Op, stream: int) -> Callable[[], Any]:
        if isinstance(step, _Op):
            return partial(step.function, *step.args, **step.kwargs)
        if not self._on_gpu:
            return partial(step.variant.simulate, step.tensors, step.values)
        pointers = pack(f"{len(step.tensors)}P", *map(Tensor.data_ptr, step.tensors))
        launch = step.variant.kernel.bind(pointers, step.values, self._memory.data_ptr() + self._scratch_offset)
        launch.check_fits(driver.green_sms(stream))
        return partial(launch.start, stream)


def _fill(memory: UntypedStorage, size_bytes: int) -> None:
    if memory.nbytes() < size_bytes:
        memory.resize_(0)  # or its bytes would be copied
        memory.resize_(size_bytes)


class Tapes:
    """For one thread at a time, whose current GPU is `device`. Each call overwrites the outputs of the one before."""

    def __init__(self, device: torch.device, out_forms: OutForms) -> None:
        self._memory, self._out_forms = UntypedStorage(device=device), {**_OUT_FORMS, **out_forms}
        self._tapes: dict[Hashable, _Tape | None] = {}
        self._planned: set[Boxed] = set()

    def __call__(self, graph: Boxed, args: list[Any]) -> Sequence[Any]:
        """The graph must write to none of its arguments, whose layouts must follow from those that are numbers."""
        key = graph, *[arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
        if key in self._tapes:
            tape = self._tapes[key]
            return tape() if tape else graph(args)

        if graph not in self._planned:  # its first call plans and loads its kernels, with ops that no tape should hold
            self._planned.add(graph)
            return graph(args)

        recorder = _Recorder(self._out_forms)
        with replay.record(recorder), recorder:
            outputs = graph(args)
        if len(self._tapes) >= _KEPT_TAPES:
            del self._tapes[next(iter(self._tapes))]
        arena, places = _Arena(recorder.allocated), _mapped(_Place.of, Tensor, outputs)
        is_worthwhile = recorder.is_complete and arena.size_bytes <= _MAX_ARENA_BYTES
        self._tapes[key] = _Tape(recorder, places, arena, self._memory) if is_worthwhile else None
        return outputs

    def release(self) -> None:
        """Gives the memory back, once the last outputs are no longer needed."""
        self._memory.resize_(0)
