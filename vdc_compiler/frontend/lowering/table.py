"""The lowering table: one small function for each ATen overload, from views to a view."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ...ir.builder import Builder
from ...ir.expr.index import row_major
from ...ir.expr.scalar import DTYPES, QUANTIZED_TYPES, Buffer, Layout, Number, buffers, const, math_type, type_name
from ...ir.expr.size import Extent, is_bounded, planned, typical, varies
from ...ir.expr.view import Strided, View
from ...ir.graph import ScalarFallback, Tilewise
from ...ir.routines.tilewise import TileRoutine
from ...ir.target import MAX_LAUNCH_ROWS
from ..sizes import is_empty

aten = torch.ops.aten

Operand = View | Number
Lowering = Callable[..., View | tuple[View, ...]]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}
MICRO_OPS: dict[str, Lowering] = {}
"""Users' own ops. They go by name, because an op that is defined again, as in a notebook, is another object."""

SMALL_WORK = 1 << 22
"""Up to this many terms, scalar loops cost less than ending the launch for a library's kernel."""
_MAX_PAIRS = 1 << 32
_MOVES = (
    *(aten._unsafe_view.default, aten.clone.default),
    *(aten.embedding.default, aten.index.Tensor, aten.index_select.default),
)


class CannotLower(Exception):
    """Its message completes the sentence "This op runs on ATen because ..."."""


class NeedsSize(CannotLower):
    """A plan in which the op's sizes are constants could lower it."""

    def __init__(self) -> None:
        super().__init__("it needs the value of a size that varies")


def check_rows(*extents: Extent) -> None:
    """Matmuls and attention are tiled for a bounded number of rows."""
    if not is_bounded(*extents):
        raise CannotLower(f"its number of rows varies, and is above {MAX_LAUNCH_ROWS}")


@dataclass
class Context(Builder):
    results: Any = None  # of the op being lowered: a layout, or a tuple of them
    library_reason: str | None = None  # why a library would run the op being lowered faster
    scalar_fallbacks: list[ScalarFallback] = field(default_factory=list)
    # What patterns look back for:
    factors: dict[object, tuple[View, View]] = field(default_factory=dict)  # by a batched matmul's result
    joined: dict[object, tuple[View, View]] = field(default_factory=dict)  # by the result of `cat` on the last axis
    maxima: dict[object, View] = field(default_factory=dict)  # by the greatest values along the last axis
    lossless: dict[object, tuple[View, ...]] = field(default_factory=dict)  # by the result of `widen_lossless`
    quantized: dict[View, Any] = field(default_factory=dict)  # what each weight has been found to be
    logits: dict[object, View] = field(default_factory=dict)  # by the result of a softmax over the last axis

    @property
    def out(self) -> Layout:
        return self.result(0)

    def result(self, which: int) -> Layout:
        return self.results[which] if isinstance(self.results, tuple) else self.results

    def lower(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
        moves = op in _MOVES or getattr(op, "is_view", False)
        check_supported(results, QUANTIZED_TYPES * moves)  # float8 is only ever moved, and cast
        check_supported((args, kwargs), QUANTIZED_TYPES * (moves or op is aten._to_copy.default))
        if is_empty(results):
            return tree_map(lambda layout: View.empty(layout.shape, layout.dtype), results)
        outer, self.results = self.results, results  # one op's lowering may lower others
        value = (LOWERINGS.get(op) or MICRO_OPS[op.name()])(self, *args, **kwargs)
        self.results = outer
        return value

    def as_result(self, value: View, which: int = 0) -> View:
        """A value in the type and the shape of one of the op's results."""
        layout = self.result(which)
        return (value if value.dtype == layout.dtype else self.define(value.to(layout.dtype))).reshape(layout.shape)

    def prefer_library(self, reason: str) -> None:
        """The op is still lowered. It goes to ATen only if fallbacks are allowed and no pattern absorbs it."""
        self.library_reason = self.library_reason or reason

    def note_scalar_loops(self, result: View, obstacle: str, terms: Extent) -> None:
        """For the report of slow paths."""
        reason = f"it runs as scalar loops, because {obstacle}"
        self.scalar_fallbacks += (
            ScalarFallback(source, reason, typical(terms), self.origin) for source in buffers(result.element)
        )

    def add_tilewise(self, routine: TileRoutine, inputs: Sequence[View], leading: Sequence[int]) -> tuple[View, ...]:
        """The op's results, whose `leading` axes count tiles. The inputs have one axis in their place."""
        layouts = self.results if isinstance(self.results, tuple) else (self.results,)
        outputs = []
        for number, layout in enumerate(layouts):
            shape = (prod(leading), *layout.shape[len(leading) :])
            buffer = Buffer.of(f"{self.prefix}{len(self.nodes)}_{number}", Layout.dense(shape, layout.dtype))
            outputs.append(Strided(buffer, shape, row_major(shape)))
        self.nodes.append(Tilewise(tuple(outputs), tuple(inputs), routine, self.origin))
        return tuple(output.view.reshape(layout.shape) for output, layout in zip(outputs, layouts, strict=True))

    def allow_pairs(self, pairs: Extent) -> None:
        """For a lowering that compares every element with many others, and so suits only small tensors."""
        pairs = planned(pairs)
        reason = f"here it would compare {pairs:,} pairs of elements"
        if pairs > _MAX_PAIRS:
            raise CannotLower(reason)
        if pairs > SMALL_WORK:
            self.prefer_library(reason)


def has_lowering(op: Any) -> bool:
    return op in LOWERINGS or (isinstance(op, torch._ops.OpOverload) and op.name() in MICRO_OPS)


def check_supported(values: Any, more_types: Sequence[torch.dtype] = ()) -> None:
    for value in tree_leaves(values):
        if isinstance(value, complex):
            raise CannotLower("it takes a complex number")
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
            raise CannotLower("it takes an integer of more than 64 bits")
        if isinstance(value, Layout | View) and value.dtype not in (*DTYPES, *more_types):
            raise CannotLower(f"it works on {type_name(value.dtype)}")


def lowers(*ops: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def widened(view: View) -> View:
    return view.to(math_type(view.dtype))


def filled(value: Number, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> View:
    return View(shape, const(value, dtype))


def in_type(operand: Operand, dtype: torch.dtype) -> View:
    return operand.to(dtype) if isinstance(operand, View) else filled(operand, dtype)


def promoted(operand: Operand, dtype: torch.dtype) -> View:
    """Numbers skip the rounding to a half type, as they do in eager's arithmetic."""
    return widened(operand.to(dtype)) if isinstance(operand, View) else filled(operand, math_type(dtype))


def promoted_together(a: Operand, b: Operand) -> tuple[View, View]:
    """In the type that they are compared in."""
    stand_ins: Any = [
        torch.empty([1] * x.rank, dtype=x.dtype, device="meta") if isinstance(x, View) else 0 if varies(x) else x
        for x in (a, b)
    ]
    dtype = torch.result_type(*stand_ins)
    return widened(in_type(a, dtype)), widened(in_type(b, dtype))


def with_an_axis(x: View) -> View:
    """Ops that take a `dim` treat a tensor with no axes as one of a single element."""
    return x if x.rank else x.reshape([1])


def rows_of(x: View, dim: int) -> View:
    """With axis `dim` last, and the others in order."""
    x = with_an_axis(x)
    return x.permute([*(axis for axis in range(x.rank) if axis != dim % x.rank), dim])


def from_rows(rows: View, dim: int) -> View:
    order = list(range(rows.rank - 1))
    order.insert(dim % rows.rank, -1)
    return rows.permute(order)
