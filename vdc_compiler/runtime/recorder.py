"""Records a call that has ops on ATen between its launches, and lays out its intermediate tensors in one arena.

They keep the addresses that the allocator gave them in the recorded call, less the gaps between them. So those that
shared memory then, because their lives did not overlap, do so again.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..frontend.capture import Boxed
from ..ir.expr.index import intersect, round_up
from ..ir.expr.scalar import Layout
from ..ir.expr.size import Values
from . import replay

aten = torch.ops.aten

OutForms = Mapping[Any, Callable[..., Any]]
"""For each op that a tape may hold, a function of the op's arguments that leaves its result in `out`."""

_OUT_FORMS: OutForms = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.full.default: lambda _, value, out, **__: out.fill_(value),
}
ALIGNMENT_BYTES = 512  # as torch's allocator gives, so that a library chooses the same kernels

_borrowed: Any = torch._C._construct_storage_from_data_pointer  # a storage that does not own its memory


class _Place(NamedTuple):
    """A tensor, without keeping its memory alive."""

    address: int
    layout: Layout
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> _Place:
        return _Place(tensor.data_ptr(), Layout(tensor.shape, tensor.stride(), tensor.dtype), tensor.device)

    @property
    def addresses(self) -> range:
        return range(self.address, self.address + self.layout.span * self.layout.dtype.itemsize)


class LaunchStep(NamedTuple):
    variant: Any
    tensors: list[Any]  # the inputs, then the outputs
    values: Values


class OpStep(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]

    def writes_operand_of(self, other: OpStep) -> bool:
        """Both have their tensors in place."""
        written = _Place.of(self.kwargs["out"]).addresses
        operands = (_Place.of(x).addresses for x in (*other.args, other.kwargs["out"]) if isinstance(x, Tensor))
        return any(intersect(operand, written) for operand in operands)


def _mapped(function: Callable[[Any], Any], kind: type, values: Any) -> Any:
    return tree_map_only(kind, function, values, is_leaf=lambda value: isinstance(value, _Place))


class Recorder(TorchDispatchMode, replay.Recording):
    def __init__(self, out_forms: OutForms) -> None:
        TorchDispatchMode.__init__(self)
        replay.Recording.__init__(self)
        self._out_forms, self.steps, self.is_complete = {**_OUT_FORMS, **out_forms}, list[LaunchStep | OpStep](), True
        self.allocated: list[range] = []  # the addresses of each intermediate tensor

        self.outputs: Any = None

    def run(self, graph: Boxed, args: list[Any]) -> Sequence[Any]:
        with replay.record(self), self:
            outputs = graph(args)
        self.outputs = _mapped(_Place.of, Tensor, outputs)
        return outputs

    @property
    def weights(self) -> list[range]:
        """The addresses of each matmul's last operand."""
        matmuls = (step for step in self.steps if isinstance(step, OpStep) and step.function in (torch.mm, torch.addmm))
        return [step.args[-1].addresses for step in matmuls]

    def add(self, variant: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], values: Values) -> None:
        self._note_allocated(*outputs)
        self.steps.append(LaunchStep(variant, list(map(_Place.of, (*inputs, *outputs))), values))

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
            self.steps.append(OpStep(function, *_mapped(_Place.of, Tensor, (args, kwargs | {"out": result}))))
        elif op not in (aten._unsafe_view.default, aten.empty_strided.default) and not _is_view(result, *args[:1]):
            self.is_complete = False
        return result


def _is_view(result: Any, base: Any = None) -> bool:
    is_tensors = isinstance(result, Tensor) and isinstance(base, Tensor)
    return is_tensors and result is not base and result.untyped_storage() is base.untyped_storage()


class Arena:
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
            self._offsets.append(self._offsets[-1] + round_up(len(run), ALIGNMENT_BYTES))
        self.size_bytes = self._offsets[-1]

    def offset_of(self, address: int) -> int | None:
        """None unless an intermediate tensor has lain there."""
        number = bisect_right(self._runs, address, key=lambda run: run.start) - 1
        if number < 0 or address not in self._runs[number]:
            return None
        return self._offsets[number] + address - self._runs[number].start

    def placed(self, memory: UntypedStorage, recorded: Any) -> Any:
        """A recorder's steps or outputs, with real tensors."""
        return _mapped(partial(self._tensor, memory), _Place, recorded)

    def _tensor(self, memory: UntypedStorage, place: _Place) -> Tensor:
        """In `memory` if it is an intermediate tensor, and otherwise where it was."""
        address, layout, device = place
        if (offset_bytes := self.offset_of(address)) is None:
            memory, offset_bytes = _borrowed(address, device, len(place.addresses)), 0
        tensor = torch.empty(0, dtype=layout.dtype, device=device)
        return tensor.set_(memory, offset_bytes // layout.dtype.itemsize, layout.shape, layout.strides)
