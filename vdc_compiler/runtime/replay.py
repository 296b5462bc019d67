"""Records the launches that some compiled calls make, and replays them as one CUDA graph, with no stream capture.

    with record() as recording:
        logits = step(token)  # these calls run as usual
        choose(logits)
    if recording.obstacle() is None:
        replay = Replay(recording)
        replay()  # runs both launches again, and overwrites `logits`

A replay runs our launches and nothing else: no Python, no guards and no eager ops. So the recorded block must hold only
calls of functions that were compiled with `fullgraph=True`, and views. Draw random numbers outside it, in place.

A replay reads its inputs at the addresses that they had, and does not keep them alive. When one may have moved, or a
guard may have changed, record the calls again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from struct import pack
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from ..frontend.partition import Partition
from ..frontend.stitch import Stitched
from ..ir.expr.scalar import Layout
from ..ir.expr.size import Values
from . import driver
from .kernel import Kernel


class _Variant(Protocol):
    device: torch.device

    @property
    def kernel(self) -> Kernel: ...

    def simulate(self, tensors: Sequence[Tensor], values: Values) -> None: ...


class _Operand(NamedTuple):
    """Where a tensor lies. Unlike the tensor, it does not keep the memory alive."""

    storage: ref[UntypedStorage]
    address: int
    offset: int
    layout: Layout

    @staticmethod
    def of(tensor: Tensor) -> _Operand:
        layout = Layout(tensor.shape, tensor.stride(), tensor.dtype)
        return _Operand(ref(tensor.untyped_storage()), tensor.data_ptr(), int(tensor.storage_offset()), layout)

    def tensor(self) -> Tensor:
        storage, layout = self.storage(), self.layout
        empty = torch.empty(0, dtype=layout.dtype, device="cpu")
        return empty.set_(storage or UntypedStorage(), self.offset, layout.shape, layout.strides)


class _Launch(NamedTuple):
    variant: _Variant
    operands: list[_Operand]  # the inputs, then the outputs
    values: Values


class Recording:
    """The launches of a `record()` block. It keeps their outputs alive, since a replay writes to them."""

    def __init__(self) -> None:
        self.launches: list[_Launch] = []
        self._outputs: list[Tensor] = []
        self._obstacle: str | None = None

    def add(self, variant: _Variant, inputs: Sequence[Tensor], outputs: Sequence[Tensor], values: Values) -> None:
        self.launches.append(_Launch(variant, list(map(_Operand.of, (*inputs, *outputs))), values))
        self._outputs += outputs

    def obstacle(self) -> str | None:
        """Why the block cannot be replayed, in words for the user, or None if it can. Ask after the block has ended."""
        if self._obstacle:
            return self._obstacle
        if not self.launches:
            return "it makes no launch"
        if len({launch.variant.device for launch in self.launches}) > 1:
            return "it runs on several devices"
        operands = (operand for launch in self.launches for operand in launch.operands)
        if any(operand.storage() is None and operand.layout.span for operand in operands):
            return "a launch reads a temporary tensor that an eager op made"
        return None


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def record(recording: Recording | None = None) -> Iterator[Recording]:
    """Notes the launches that this thread makes in the block. Other threads are neither recorded nor disturbed."""
    token = current.set(recording := recording or Recording())
    try:
        yield recording
    finally:
        current.reset(token)


def unreplayable(call: Stitched, partition: Partition) -> Stitched:
    """Wraps a call that has ops on ATen, so that a recording learns of them."""
    origins = [*(fallback.origin for fallback in partition.fallbacks), *partition.collectives]
    obstacle = f"{origins[0] if origins else 'an op'} runs outside our launches"

    def noted(args: list[Any], values: Values, stop: int) -> Sequence[Any]:
        if recording := current.get():
            recording._obstacle = recording._obstacle or obstacle
        return call(args, values, stop)

    return noted


class Replay:
    """Call it to queue a recording's launches on the current stream. On the CPU it simulates them.

    It has one set of outputs and scratch memory, so calls must not overlap: synchronise before changing the stream or
    the thread. It does not look for faults: call `raise_pending_fault()` after reading a result.
    """

    def __init__(self, recording: Recording) -> None:
        if obstacle := recording.obstacle():
            raise ValueError(f"The recording cannot be replayed: {obstacle}.")
        self.recording, self._device = recording, recording.launches[0].variant.device
        self._graph = self._build_graph() if self._device.type == "cuda" else None

    def _build_graph(self) -> driver.Graph:
        launches = self.recording.launches
        size_bytes = max(launch.variant.kernel.scratch_bytes(launch.values) for launch in launches)
        self._scratch = torch.empty(size_bytes, dtype=torch.uint8, device=self._device)  # the launches take turns
        bound = []
        for variant, operands, values in launches:
            pointers = pack(f"{len(operands)}P", *(operand.address for operand in operands))
            bound.append(variant.kernel.bind(pointers, values, self._scratch.data_ptr()))
        return driver.Graph(bound)

    def __call__(self) -> None:
        index = self._device.index
        if self._graph is None:
            for variant, operands, values in self.recording.launches:
                variant.simulate([operand.tensor() for operand in operands], values)
        elif torch._C._cuda_getDevice() == index:
            driver.ensure_context(index)
            self._graph.launch(torch._C._cuda_getCurrentRawStream(index))
        else:
            with torch.cuda.device(index):
                self()
