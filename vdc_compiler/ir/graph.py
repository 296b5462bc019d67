"""The tensor graph: nodes that define buffers, and the writes that mutate inputs.

Norms, RoPE, activations and masks are not kinds of node. They are maps, some of whose elements are reductions.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import inf

import torch

from .errors import Origin
from .expr.argument import ARGUMENT
from .expr.index import Index, Var
from .expr.scalar import Buffer, Const, Scalar, apply, buffers
from .expr.size import Extent
from .expr.tree import Expr
from .expr.view import Strided, View
from .loop import Loop
from .routines.tilewise import TileRoutine
from .weight import Weight


class _OneResult:
    result: Buffer

    @property
    def results(self) -> tuple[Buffer, ...]:
        return (self.result,)


@dataclass(frozen=True)
class Map(_OneResult):
    """`result[i] = value[i]`. A reduction is a map whose element is a `Reduce`."""

    result: Buffer
    value: View
    origin: Origin

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value.element,)


@dataclass(frozen=True)
class Matmul(_OneResult):
    """`result[m, n] = sum(x[m, k] * weight[n, k])`, left in float32."""

    result: Buffer
    x: View
    weight: Weight
    origin: Origin

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.x.element, *self.weight.exprs

    @property
    def kind(self) -> Hashable:
        """Matmuls of one kind can be one stage."""
        return self.x, self.weight.kind


@dataclass(frozen=True)
class Softmax:
    """What attention does between its two matmuls. The functions are expressions in `ARGUMENT`."""

    score: Scalar  # of a query times a key: a multiple, and perhaps a cap
    masked_score: Scalar = ARGUMENT  # of a score plus the mask: the roundings that the program states there
    empty_row: Const = Const(0.0, torch.float32)  # noqa: RUF009 (the result of a query with no live key)


@dataclass(frozen=True)
class SharedKvRows:
    """For a paged cache, in which data decides whether a request also reads the new rows of other requests."""

    needed: View  # [request] of int32: whether it reads a new row that its own `positions` do not account for
    offsets: View  # [request, token] of int64: where each new row lies, in elements from the first page
    page_starts: View  # [request, page] of int64: the same for the first key of each page
    page_keys: int
    key_stride: int


@dataclass(frozen=True)
class NewKvRows:
    """Keys and values `[request, head, token, :]` that replace the stored rows `positions[request, token]`."""

    positions: View
    key: View
    value: View
    shared: SharedKvRows | None = None


@dataclass(frozen=True)
class Pages:
    """Keys and values that lie in pages. Attention's views show only the first page.

    Distances count in units of 16 bytes or, where keys and values differ in size, in rows.
    """

    starts: View  # [request, page] of int32: each page's distance from the first
    keys: int  # in a page: a power of two


class KvSplit(IntEnum):
    """The fields of a KV split, which is a run of one request's keys."""

    REQUEST = 0
    FIRST = 1  # key
    END = 2
    DENSE = 3  # whether the mask changes no score in the run
    INDEX = 4  # among its request's splits; from `COUNT` on, there is nothing to do
    COUNT = 5
    LIVE = 6  # the request's first live key, which is after `FIRST` where blocks start at multiples of their length


@dataclass(frozen=True)
class KvSplits:
    """Which keys go to which SMs."""

    table: View  # [split, field] of int32
    max_splits: int  # of one request
    balanced: bool  # if not, each request has `max_splits` rows of the table
    live: Extent  # those of the table's rows that a launch can use, given its number of requests


@dataclass(frozen=True)
class Attention(_OneResult):
    """Dot-product attention over `[request, head, token, :]`. Groups of query heads may share a KV head."""

    result: Buffer
    query: View
    key: View
    value: View
    mask: View | None  # [request, query head, token, key]: true where live, or added to the score
    softmax: Softmax
    origin: Origin
    sinks: View | None = None  # [request, query head, token] of float32: the score of one more key, whose value is zero
    is_latent: bool = False  # if so, the keys are `key` and `value` side by side, and the values are `key`
    # Set by `legalise`:
    new_rows: NewKvRows | None = None
    pages: Pages | None = None
    splits: KvSplits | None = None

    @property
    def keys(self) -> Extent:
        return self.key.shape[2] * (self.pages.starts.shape[1] if self.pages else 1)

    @property
    def result_size(self) -> int:
        return (self.key if self.is_latent else self.value).shape[3]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        new, shared = self.new_rows, self.new_rows and self.new_rows.shared
        staged = [new.positions, new.key, new.value] if new else []
        staged += [shared.needed, shared.offsets] if shared else []
        staged += [self.sinks] if self.sinks else []
        return self.query.element, *self.streamed, *(view.element for view in staged)

    @property
    def streamed(self) -> tuple[Expr, ...]:
        """What the load engine and the template read straight from memory."""
        shared = self.new_rows and self.new_rows.shared
        tables = self.pages and self.pages.starts, self.splits and self.splits.table, shared and shared.page_starts
        return tuple(view.element for view in (self.key, self.value, self.mask, *tables) if view)


def is_live(mask: Scalar) -> Scalar:
    return mask if mask.dtype == torch.bool else apply("ne", mask.to(torch.float32), -inf)


@dataclass(frozen=True)
class Scatter(_OneResult):
    """`result = base`, then `result[coordinates[i]] = source[i]`."""

    result: Buffer
    base: View
    coordinates: tuple[Index, ...]  # in the axes of `source`
    source: View
    origin: Origin

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.base.element, *self.coordinates, self.source.element


@dataclass(frozen=True)
class Tilewise:
    """`outputs[tile] = routine(inputs[tile])`, where the first axis of each counts tiles. An input of one serves all.

    An output lies in a buffer of its own or, for state that is updated in place, in a version of an input.
    """

    outputs: tuple[Strided, ...]
    inputs: tuple[View, ...]
    routine: TileRoutine
    origin: Origin

    @property
    def results(self) -> tuple[Buffer, ...]:
        return tuple(output.buffer for output in self.outputs)

    @property
    def tiles(self) -> Extent:
        return self.outputs[0].shape[0]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(view.element for view in self.inputs)


@dataclass(frozen=True)
class Write:
    """`target[coordinates[i]] = source[i]`, on an input. It happens after every read in the graph."""

    target: Strided
    coordinates: tuple[Index, ...]
    source: View
    origin: Origin

    @property
    def offset(self) -> Index:
        return self.target.offset_of(self.coordinates)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return *self.coordinates, self.source.element


@dataclass(frozen=True)
class Update(_OneResult):
    """A write in the middle of the graph. Its result is the input's next version, which later nodes read."""

    result: Buffer
    write: Write
    after: tuple[Buffer, ...] = ()  # the results of the nodes that must be over first

    @property
    def origin(self) -> Origin:
        return self.write.origin

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.write.exprs


@dataclass(frozen=True)
class Recurrence:
    """Updates a state in place, once for each token, and reads it out, in one pass over it.

    All its expressions are in the state's axes and in `token`, and read the state as the token before has left it. Sums
    of the state run over `axis` itself, so a column of the state needs no other.
    """

    readouts: tuple[Loop, ...]  # each is a sum of a column
    update: Loop  # its target is the state's next version
    token: Var
    state: Buffer
    axis: Var
    sums: tuple[Origin, ...]  # the ops that it has absorbed
    origin: Origin

    @property
    def loops(self) -> tuple[Loop, ...]:
        return *self.readouts, self.update

    @property
    def results(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(loop.target for loop in self.loops if isinstance(loop.target, Buffer)))

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(expr for loop in self.loops for expr in (loop.value, loop.offset))


Node = Map | Matmul | Attention | Scatter | Tilewise | Update | Recurrence


@dataclass(frozen=True)
class ScalarFallback:
    """An op that was lowered to scalar loops, because no tensor-core routine takes it."""

    result: Buffer
    reason: str
    terms: int
    origin: Origin


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Buffer, ...]
    nodes: tuple[Node, ...]  # in topological order
    writes: tuple[Write, ...]
    outputs: tuple[Buffer, ...]  # distinct results of nodes
    symbols: int = 0  # how many its sizes are written in
    pools: tuple[tuple[int, str], ...] = ()  # for each input that lies in a pool: its position, and the pool's name
    scalar_fallbacks: tuple[ScalarFallback, ...] = ()

    @property
    def needed(self) -> set[Buffer]:
        """The buffers that something other than a node reads."""
        return {*self.outputs, *(source for write in self.writes for source in buffers(*write.exprs))}


def live_nodes(nodes: Sequence[Node], needed: Iterable[Buffer]) -> list[Node]:
    """Those that the needed buffers depend on, and those that update an input."""
    live, kept = set(needed), []
    for node in reversed(nodes):
        if any(result in live or result.version for result in node.results):
            live.update(buffers(*node.exprs))
            kept.append(node)
    return kept[::-1]
