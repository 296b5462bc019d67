"""The interface of a routine. The passes, the verifier, the code generator and the simulator know no more of one.

A routine is a frozen dataclass. One that leaves out part of its interface is an error when its module is imported.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from ..expr.index import Index
from ..expr.scalar import Buffer, Local, Scalar
from ..expr.size import Extent
from ..expr.view import View
from ..loop import Loop
from ..target import Target
from ..tiles import Tiling

Steps = Iterator[Any]
"""A simulation is a generator, which passes on what the simulator's methods yield. Other engines run at each yield."""


@dataclass(frozen=True)
class Access:
    """A read or a write of global memory."""

    buffer: Buffer
    offset: Index | None = None  # in the variables `WORK_ITEM` and `STEP` and any others; None for anywhere
    writes: bool = False
    pollable: bool = False  # whether it keeps to the protocol of polled buffers, should the buffer become one
    exclusive: bool = False  # `offset` covers all work items, of which only one writes any given element


@dataclass(frozen=True)
class Effects:
    """All that a routine touches. Every dependency comes from here, and the verifier refuses what is left out."""

    accesses: tuple[Access, ...] = ()
    arena_reads: tuple[Local, ...] = ()
    arena_writes: tuple[Local, ...] = ()
    tiling: Tiling | None = None  # of the tiles that it pushes into the ring or pops from it
    # Global memory through which the routine's own work items communicate, and which nothing else may touch:
    workspace: tuple[Buffer, ...] = ()
    counters: tuple[Buffer, ...] = ()  # the same, but set to -1 before each launch

    def meets_in_arena(self, other: Effects) -> bool:
        """Whether either writes a part of the arena that the other uses."""
        return any(
            written.overlaps(used)
            for writer, user in ((self, other), (other, self))
            for written in writer.arena_writes
            for used in (*user.arena_reads, *user.arena_writes)
        )


@dataclass(frozen=True)
class Estimate:
    """What a routine's cost may depend on."""

    target: Target
    work_items: range
    full: bool = True  # whether every key of a KV cache is live, or else only a short context


class Routine(ABC):
    _required: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, abstract: bool = False) -> None:
        methods = (name for name in dir(cls) if getattr(getattr(cls, name, None), "__isabstractmethod__", False))
        missing = [*methods, *(name for name in cls._required if not hasattr(cls, name))]
        if missing and not abstract:
            raise TypeError(f"The routine {cls.__name__} does not define {', '.join(missing)}.")

    @abstractmethod
    def declare_effects(self) -> Effects: ...

    @abstractmethod
    def duration_us(self, estimate: Estimate) -> float:
        """On one SM, with its inputs at hand."""

    @abstractmethod
    def describe(self) -> str:
        """One line, for dumps and traces."""

    def check_workspace(self, work_items: Sequence[int]) -> str | None:
        """What is wrong, if these are all the work items that share the routine's workspace and counters."""
        return "has a workspace, and does not check its use"

    @cached_property
    def effects(self) -> Effects:
        return self.declare_effects()

    @cached_property
    def operands(self) -> tuple[Buffer, ...]:
        """The buffers whose addresses it needs."""
        accessed = (access.buffer for access in self.effects.accesses)
        return tuple(dict.fromkeys([*accessed, *self.effects.workspace, *self.effects.counters]))

    @property
    def is_store(self) -> bool:
        """Whether its job is to move results from shared to global memory."""
        return False


class LoadRoutine(Routine, abstract=True):
    """Pushes tiles into the ring. It has no code of its own: the tiler interprets its descriptor."""

    @abstractmethod
    def loaded_bytes(self, work_items: range, full: bool = True) -> int: ...

    @abstractmethod
    def descriptor(self, word: Callable[[Extent], int]) -> Mapping[str, Any]:
        """Its instruction's opcode and fields. `word` encodes an offset or a stride, which may vary."""

    def needs_two_loaders(self, rings_bytes: int) -> bool:
        """Whether its copies are too short for one warp to issue in time, given the size of all SMs' rings."""
        return False


class ComputeRoutine(Routine, abstract=True):
    header: ClassVar[str]
    """Its template, under `templates/`."""
    _required = ("header",)

    @abstractmethod
    def emit_cuda(self, cuda: CudaWriter) -> None: ...

    @abstractmethod
    def simulate(self, sm: SimulatedSm) -> Steps:
        """What the CUDA means."""

    @property
    def preloaded_tiles(self) -> int:
        """Those that it pops as soon as its instruction starts, ahead of the instruction's earlier routines."""
        return 0

    @property
    def is_harmless(self) -> bool:
        """Whether it may run on garbage, after another thread has failed: it keeps to its locals and its tiles."""
        return not self.operands

    @property
    def needs_most_registers(self) -> bool:
        """If so, the kernel keeps less in registers from one routine to the next, so that nothing spills."""
        return False


class CudaWriter(Protocol):
    """Collects one routine's device function, in which `engine` is the compute engine."""

    name: str
    """Unique among the kernel's routines."""

    def line(self, code: str) -> None: ...

    def loops(self, loops: Sequence[Loop]) -> None: ...

    def parameters(self, **members: int | torch.dtype | str | Scalar | View) -> str:
        """Defines a struct of compile-time parameters for a template, and gives its name.

        An integer becomes a constant, a dtype or a string a type, and an expression a static function of `ARGUMENT`.
        A view of the arena becomes a static function of its coordinates.
        """

    def pointer(self, memory: Buffer | Local) -> str: ...

    def c_type(self, dtype: torch.dtype) -> str: ...

    def literal(self, value: bool | int | float) -> str: ...

    def size(self, extent: Extent) -> str: ...

    def include(self, header: str) -> None: ...

    def preloaded(self, c_type: str) -> str:
        """Names an object that is constructed from `engine` when the instruction starts."""

    def define_last(self, head: str, body: Sequence[str]) -> None:
        """Declares a function now, and defines it at the end of the file."""


class SimulatedSm(Protocol):
    """What a routine's simulation can do."""

    work_item: int
    wave: range  # the work items that run at the same time
    step: int

    def elements(self, memory: Buffer | Local) -> Tensor:
        """The memory itself, as a flat tensor."""

    def size(self, extent: Extent) -> int: ...

    def pop(self, tiles: Sequence[np.ndarray]) -> Steps:
        """Waits for the ring's next tiles, copies each into an array `[piece, byte]`, and frees them together."""

    def run_loop(self, loop: Loop) -> Steps: ...

    def apply(self, function: Scalar, values: Tensor) -> Tensor:
        """An expression in `ARGUMENT`, at each of the values."""

    def tabulate(self, view: View) -> Tensor:
        """The values of a view that reads only the arena."""

    def publishable(self, values: Tensor) -> Tensor:
        """As a pollable write stores them."""

    def await_data(self, ready: Callable[[], bool]) -> Steps:
        """Waits for what other work items of its wave store."""

    def pause(self) -> Steps:
        """Lets other engines run."""

    def end_preload(self) -> Steps:
        """What a routine with `preloaded_tiles` does before this happens when its instruction starts."""
