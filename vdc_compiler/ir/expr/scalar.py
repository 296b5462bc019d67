"""Scalar expressions: the arithmetic of one element, with every rounding spelled out as a cast."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import inf
from typing import Any

import torch

from .index import Checked, Index, Shape, Var, fixed, intersect, padded, row_major, volume
from .size import Extent, Size, capacity, is_bounded, varies
from .tree import Expr, walk

Number = bool | int | float | Size

HALF_TYPES = (torch.bfloat16, torch.float16)
"""Types for storage only: arithmetic on them is done in float32."""

QUANTIZED_TYPES = (torch.int8, torch.float8_e4m3fn)
"""The types of quantized weights. Each of their values is exact in both half types."""

DTYPES = (
    *HALF_TYPES,
    torch.float32,
    torch.float64,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
)

ROUNDINGS = ("floor", "ceil", "trunc", "round")
UNARY_FUNCTIONS = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "erfinv",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
)  # fmt: skip
FLOAT_FUNCTIONS = (*ROUNDINGS, *UNARY_FUNCTIONS, "atan2", "copysign", "fmod", "hypot")
COMPARISONS = ("eq", "ne", "lt", "le")
OPS = (
    *FLOAT_FUNCTIONS, *COMPARISONS, "add", "sub", "mul", "div", "pow", "neg", "abs", "maximum", "minimum",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift", "bitwise_right_shift", "where",
    "ordinal",
)  # fmt: skip
"""Each means what the torch function of its name means, except that `div` of integers truncates, as in C.

`ordinal` gives a float as an integer of its width that sorts as the float does: -0 with 0, and every NaN last.
"""
_ORDINAL_TYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


@dataclass(frozen=True)
class Layout:
    """A tensor's shape, strides and type, without its memory."""

    shape: tuple[Any, ...]  # each an int or a Size
    strides: tuple[Any, ...]
    dtype: torch.dtype

    @staticmethod
    def dense(shape: Shape, dtype: torch.dtype) -> Layout:
        return Layout(tuple(shape), row_major(shape), dtype)

    @property
    def span(self) -> Any:
        """The number of elements from the lowest address to the highest, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))

    @property
    def varies(self) -> bool:
        return varies(*self.shape, *self.strides)


@dataclass(frozen=True)
class Buffer:
    """A flat array in global memory. Fusion may remove an intermediate one, which is then never stored."""

    name: str
    dtype: torch.dtype
    size: Extent  # in elements; padded, and so a constant, until the pass `compact`
    aligned: bool = True  # to 16 bytes, as vector loads and bulk copies need
    polled: bool = False  # set on a program's operands; see `Schedule.polled`
    layout: Layout | None = None  # the real layout, for as long as offsets into the buffer are padded
    version: int = 0  # of an input that is updated in place: until fusion ends, each update gives a new buffer

    @staticmethod
    def of(name: str, layout: Layout, aligned: bool = True) -> Buffer:
        if layout.varies:
            return Buffer(name, layout.dtype, volume(padded(layout.shape)), aligned, layout=layout)
        return Buffer(name, layout.dtype, layout.span, aligned)

    @property
    def size_bytes(self) -> Any:
        return self.size * self.dtype.itemsize

    @property
    def reserved_bytes(self) -> Any:
        """In scratch memory. Room for a bounded size's greatest value keeps every address a constant."""
        return capacity(self.size_bytes) if is_bounded(self.size) else self.size_bytes

    @property
    def is_padded(self) -> bool:
        """Whether offsets into it differ from the real ones. They do not if it is dense and only its length varies."""
        if not (layout := self.layout):
            return False
        strides = zip(layout.shape, layout.strides, row_major(padded(layout.shape)), strict=True)
        return any(extent != 1 and real != assumed for extent, real, assumed in strides)

    def __str__(self) -> str:
        return f"{self.name}.v{self.version}" if self.version else self.name


@dataclass(frozen=True)
class Local:
    """A flat array in one SM's arena, the shared memory outside the ring."""

    start_bytes: int
    dtype: torch.dtype
    size: int
    aligned = True
    polled = False

    @property
    def stop_bytes(self) -> int:
        return self.start_bytes + self.size * self.dtype.itemsize

    def overlaps(self, other: Local) -> bool:
        return intersect(range(self.start_bytes, self.stop_bytes), range(other.start_bytes, other.stop_bytes))

    def __str__(self) -> str:
        return f"arena@{self.start_bytes}"


class Scalar(Expr):
    """The value of one element. Operators build expressions, and never promote types."""

    dtype: torch.dtype

    def to(self, dtype: torch.dtype) -> Scalar:
        return self if dtype == self.dtype else Cast(self, dtype)

    def __add__(self, other: Scalar | Number) -> Scalar:
        return apply("add", self, other)

    def __sub__(self, other: Scalar | Number) -> Scalar:
        return apply("sub", self, other)

    def __mul__(self, other: Scalar | Number) -> Scalar:
        return apply("mul", self, other)

    def __truediv__(self, other: Scalar | Number) -> Scalar:
        return apply("div", self, other)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __and__(self, other: Scalar | Number) -> Scalar:
        return apply("bitwise_and", self, other)

    def __or__(self, other: Scalar | Number) -> Scalar:
        return apply("bitwise_or", self, other)

    def __invert__(self) -> Scalar:
        return apply("bitwise_not", self)


@dataclass(frozen=True, eq=False)
class Const(Scalar):
    """Built by `const`, which rounds the value to the type."""

    value: bool | int | float
    dtype: torch.dtype

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Hashable:
        return repr(fields)  # == would merge 0.0 with -0.0, and never match NaN

    def to(self, dtype: torch.dtype) -> Scalar:
        return const(self.value, dtype)

    def show(self, *children: str) -> str:
        return f"{self.value:g}"


@dataclass(frozen=True, eq=False)
class Position(Scalar):
    """An index, used as an int64 value."""

    index: Index
    dtype = torch.int64

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.index,)

    def rebuilt(self, *children: Any) -> Expr:
        return Position(*children)

    def show(self, *children: str) -> str:
        return f"({children[0]})"


@dataclass(frozen=True, eq=False)
class Read(Scalar):
    """The element at `offset` of an array in global or shared memory."""

    source: Buffer | Local
    offset: Index

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.source.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.offset,)

    @cached_property
    def sources(self) -> tuple[Buffer | Local, ...]:
        return tuple(dict.fromkeys([*self.offset.sources, self.source]))

    def rebuilt(self, *children: Any) -> Expr:
        return Read(self.source, *children)

    def show(self, *children: str) -> str:
        return f"{self.source}[{children[0]}]"


@dataclass(frozen=True, eq=False)
class Cast(Scalar):
    value: Scalar
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuilt(self, *children: Any) -> Expr:
        return children[0].to(self.dtype)

    def show(self, *children: str) -> str:
        return f"{type_name(self.dtype)}({children[0]})"


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """Built by `apply`. The arguments have one type, apart from the condition of a `where`."""

    op: str
    args: tuple[Scalar, ...]
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def rebuilt(self, *children: Any) -> Expr:
        return apply(self.op, *children)

    def show(self, *children: str) -> str:
        return f"{self.op}({', '.join(children)})"


@dataclass(frozen=True, eq=False)
class Reduce(Scalar):
    """`body` reduced over `var` by `add`, `mul`, `maximum` or `minimum`."""

    op: str
    var: Var
    body: Scalar

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.body.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    def rebuilt(self, *children: Any) -> Expr:
        return Reduce(self.op, self.var, *children)

    @cached_property
    def free(self) -> frozenset[Var]:
        return self.body.free - {self.var}

    def show(self, *children: str) -> str:
        return f"{self.op}[{self.var} < {self.var.extent}]({children[0]})"


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def const(value: Number, dtype: torch.dtype) -> Any:
    if isinstance(value, Size):
        return Position(fixed(value)).to(dtype)
    return _rounded(value, dtype, repr(value))


@lru_cache(maxsize=1 << 10)
def _rounded(value: bool | int | float, dtype: torch.dtype, _: str) -> Const:
    """The value's `repr` tells 0.0 from -0.0, which the cache would take for one key."""
    exact = torch.float64 if isinstance(value, float) else torch.int64
    return Const(torch.tensor(value, dtype=exact, device="cpu").to(dtype).item(), dtype)


def apply(op: str, *args: Scalar | Number) -> Scalar:
    """One of `OPS`, applied to its arguments. A Python number takes the type of the other arguments."""
    if op == "where" and isinstance(args[0], Const):
        return _typed(args[1:])[0 if args[0].value else 1]
    typed = (*_typed(args[:1]), *_typed(args[1:])) if op == "where" else _typed(args)
    dtype = typed[-1].dtype
    return Apply(op, typed, torch.bool if op in COMPARISONS else _ORDINAL_TYPES[dtype] if op == "ordinal" else dtype)


def _typed(args: tuple[Scalar | Number, ...]) -> tuple[Scalar, ...]:
    (dtype,) = {arg.dtype for arg in args if isinstance(arg, Scalar)}
    return tuple(arg if isinstance(arg, Scalar) else const(arg, dtype) for arg in args)


def math_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in HALF_TYPES else dtype


def uncast(value: Scalar) -> Scalar:
    return value.value if isinstance(value, Cast) else value


def as_int32(index: Index) -> Scalar:
    return Position(index).to(torch.int32)


def is_nan(value: Scalar) -> Scalar:
    return apply("ne", value, value)


def below(index: Index, limit: Extent) -> Scalar:
    """`index < limit`, as a constant where the bounds decide it."""
    low, high = (index - limit).bounds
    return const(high < 0, torch.bool) if high < 0 or low >= 0 else apply("lt", Position(index), limit)


def clamped(index: Index, extent: Extent) -> Index:
    """The nearest position in `range(extent)`."""
    return Checked(apply("maximum", apply("minimum", Position(index), extent - 1), 0), extent)


def within(index: Index, extent: Extent) -> Index:
    """An index that the caller knows to be in `range(extent)`, clamped if its bounds alone do not prove that."""
    return index if 0 <= index.bounds[0] <= index.bounds[1] < capacity(extent) else clamped(index, extent)


def folded(op: str, values: Sequence[Scalar]) -> Scalar:
    """The values combined by `op`, in a balanced tree."""
    half = len(values) // 2
    return apply(op, folded(op, values[:half]), folded(op, values[half:])) if half else values[0]


def neutral(op: str, dtype: torch.dtype) -> Const:
    """The value that a reduction starts from."""
    if op in ("add", "mul"):
        return const(op == "mul", dtype)
    if dtype == torch.bool:
        return const(op == "minimum", dtype)
    low, high = (-inf, inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return const(low if op == "maximum" else high, dtype)


def reads(*roots: Expr) -> Iterator[Read]:
    return (expr for expr in walk(*roots) if isinstance(expr, Read))


def buffers(*roots: Expr) -> list[Buffer]:
    """The buffers that these expressions read, in the order of first use."""
    return list(dict.fromkeys(source for root in roots for source in root.sources if isinstance(source, Buffer)))
