"""Index arithmetic in a normal form that knows each variable's range.

A view is an index map, and a chain of views composes into divisions and remainders. Ranges cancel nearly all of
them, which is how a reshaped, transposed, expanded cache is seen to be plain strided memory again.

That cancelling needs constant strides. So where sizes vary, `flatten` and `unflatten` lay a tensor out as if each axis
had its greatest possible length. No memory has this *padded* layout: the pass `compact` turns its offsets into real
ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from math import gcd, prod
from typing import TYPE_CHECKING, Any, TypeVar

from .size import SYMBOL_RANGE, Extent, Size, Varies, bounds, capacity
from .tree import Expr, walk

if TYPE_CHECKING:
    from .scalar import Scalar

Term = tuple["Index", int]
Shape = Sequence[Extent]
E = TypeVar("E", int, Extent)

MAX_PADDED_SIZE = 1 << 60
"""In a larger padded layout, a padded stride that does not cancel could overflow 64 bits."""
_MIN_PADDED_STRIDE = SYMBOL_RANGE.stop // 2  # A coefficient this large may be a stride across a padded axis.


class Index(Expr):
    """An integer with known bounds: `constant + sum(atom * coefficient for atom, coefficient in terms)`."""

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value, both included."""
        raise NotImplementedError

    @property
    def terms(self) -> tuple[Term, ...]:
        return ((self, 1),)

    @property
    def constant(self) -> int:
        return 0

    @cached_property
    def sort_key(self) -> tuple[str, tuple[int, int]]:
        """Gives most atoms a deterministic order, without the cost of walking their subexpressions."""
        return self.show(*["" for _ in self.children]), (self.dividend if isinstance(self, Division) else self).bounds

    def __add__(self, other: Index | Extent) -> Index:
        if isinstance(other, int):
            is_normal = isinstance(self, Affine) and (self.shift + other or len(self.summands) != 1)
            return Affine(self.terms, self.constant + other) if is_normal else affine([(self, 1)], other)
        return affine([(self, 1), (fixed(other) if isinstance(other, Size) else other, 1)])

    def __sub__(self, other: Index | Extent) -> Index:
        return self + other * -1

    def __mul__(self, factor: Extent) -> Index:
        if isinstance(factor, int):
            return affine([(self, factor)])
        products = [
            (atom if isinstance(size, int) else Times(atom, size), coefficient * scale)
            for atom, coefficient in self.terms
            for size, scale in factor.terms
        ]
        return affine(products) + factor * self.constant

    def __floordiv__(self, divisor: Extent) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: Extent) -> Index:
        return _divide(self, divisor)[1]


@dataclass(frozen=True, eq=False)
class Var(Index):
    """Runs over `range(extent)`."""

    name: str
    extent: Extent

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, capacity(self.extent) - 1

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset([self])

    def show(self, *children: str) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Given(Index):
    """A size that varies between launches, as an index. Built by `fixed`."""

    size: Size

    @property
    def bounds(self) -> tuple[int, int]:
        return self.size.bounds

    def show(self, *children: str) -> str:
        return str(self.size)


@dataclass(frozen=True, eq=False)
class Times(Index):
    """An atom times a size that varies, which cannot be an integer coefficient."""

    atom: Index
    size: Size

    @property
    def bounds(self) -> tuple[int, int]:
        corners = [a * b for a in self.atom.bounds for b in self.size.bounds]
        return min(corners), max(corners)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.atom,)

    def rebuilt(self, *children: Any) -> Expr:
        return children[0] * self.size

    def show(self, *children: str) -> str:
        return f"{children[0]}*{self.size}"


@dataclass(frozen=True, eq=False)
class Affine(Index):
    """A sum of atoms with integer coefficients, plus a constant. Built by `affine`, which keeps the form normal."""

    summands: tuple[Term, ...]
    shift: int

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.summands

    @property
    def constant(self) -> int:
        return self.shift

    @cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [sorted(bound * factor for bound in atom.bounds) for atom, factor in self.terms]
        return self.shift + sum(low for low, _ in ends), self.shift + sum(high for _, high in ends)

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        return tuple(atom for atom, _ in self.terms)

    def rebuilt(self, *children: Any) -> Expr:
        return affine(zip(children, [factor for _, factor in self.terms], strict=True), self.shift)

    def show(self, *children: str) -> str:
        parts = [atom if n == 1 else f"{n}*{atom}" for atom, (_, n) in zip(children, self.terms, strict=True)]
        return " + ".join([*parts, str(self.shift)] if self.shift or not parts else parts)


@dataclass(frozen=True, eq=False)
class Division(Index):
    """The dividend is never negative, so C's division and Python's agree."""

    dividend: Index
    divisor: Extent

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.dividend,)


class Quotient(Division):
    @property
    def bounds(self) -> tuple[int, int]:
        (low, high), (least, most) = self.dividend.bounds, bounds(self.divisor)
        return max(low, 0) // most, high // max(least, 1)

    def rebuilt(self, *children: Any) -> Expr:
        return children[0] // self.divisor

    def show(self, *children: str) -> str:
        return f"(({children[0]}) // {self.divisor})"


class Remainder(Division):
    @property
    def bounds(self) -> tuple[int, int]:
        return 0, capacity(self.divisor) - 1

    def rebuilt(self, *children: Any) -> Expr:
        return children[0] % self.divisor

    def show(self, *children: str) -> str:
        return f"(({children[0]}) % {self.divisor})"


@dataclass(frozen=True, eq=False)
class Checked(Index):
    """An index computed from tensor data. A value outside `range(extent)` stops the launch before it is used."""

    value: Scalar
    extent: Extent

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, capacity(self.extent) - 1

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuilt(self, *children: Any) -> Expr:
        return Checked(children[0], self.extent)

    def show(self, *children: str) -> str:
        return f"checked({children[0]}, {self.extent})"


def fixed(value: Extent) -> Index:
    """A number or a size as an index: it is constant during a launch."""
    if isinstance(value, int):
        return Affine((), value)
    return affine((Given(term) if isinstance(term, Size) else fixed(term), factor) for term, factor in value.terms)


def affine(terms: Iterable[Term], constant: int = 0) -> Index:
    """The normal form of a sum: like terms are merged and sorted, and a lone atom stands for itself."""
    return _affine(tuple(terms), constant)


@lru_cache(maxsize=1 << 14)  # layers repeat each other's indices
def _affine(terms: tuple[Term, ...], constant: int) -> Index:
    factors: dict[Index, int] = {}
    for index, scale in terms:
        constant += index.constant * scale
        for atom, factor in index.terms:
            if not (isinstance(atom, Var) and atom.extent == 1):
                factors[atom] = factors.get(atom, 0) + factor * scale
    kept = [(atom, factor) for atom, factor in factors.items() if factor]
    for atom, factor in kept:
        if isinstance(atom, Remainder):  # x // d * d + x % d is x
            quotient = atom.dividend // atom.divisor
            if factors.get(quotient) == factor * atom.divisor:
                rest = [term for term in kept if term[0] not in (atom, quotient)]
                return affine([*rest, (atom.dividend, factor)], constant)
    if len(kept) == 1 and kept[0][1] == 1 and constant == 0:
        return kept[0][0]
    kept.sort(key=lambda term: (-term[1], term[0].sort_key))
    return Affine(tuple(kept), constant)


def _split(index: Index, unit: int) -> tuple[Index, Index]:
    """`(whole, rest)` such that `index == whole * unit + rest`, and `rest`'s lower bound is in `range(unit)`."""

    def split_factor(factor: int) -> tuple[int, int]:
        """A diagonal's stride is a sum of two axes' strides. If padded it is split, or `rest` would keep padding."""
        return divmod(factor, unit) if factor % unit == 0 or factor > unit >= _MIN_PADDED_STRIDE else (0, factor)

    rest = affine([(atom, split_factor(factor)[1]) for atom, factor in index.terms], index.constant)
    carry = rest.bounds[0] // unit
    return affine([(atom, split_factor(factor)[0]) for atom, factor in index.terms], carry), rest - carry * unit


@lru_cache(maxsize=1 << 14)
def _divide(index: Index, divisor: Extent) -> tuple[Index, Index]:
    """The quotient and the remainder, simplified as far as the bounds allow."""
    if isinstance(divisor, Size):
        inside = index.bounds[1] < divisor.bounds[0] or (isinstance(index, Var) and index.extent == divisor)
        return (fixed(0), index) if inside else (Quotient(index, divisor), Remainder(index, divisor))
    whole, rest = _split(index, divisor)
    if rest.bounds[1] < divisor:
        return whole, rest
    for unit in sorted({gcd(divisor, factor) for _, factor in rest.terms} - {1}, reverse=True):
        coarse, fine = _split(rest, unit)
        if fine.bounds[1] < unit:  # the fine part never carries into the quotient
            quotient, remainder = _divide(coarse, divisor // unit)
            return whole + quotient, remainder * unit + fine
    if isinstance(rest, Quotient):
        return whole + rest.dividend // (rest.divisor * divisor), Remainder(rest, divisor)
    if isinstance(rest, Remainder) and rest.divisor % divisor == 0:
        return whole + rest.dividend // divisor % (rest.divisor // divisor), rest.dividend % divisor
    return whole + Quotient(rest, divisor), Remainder(rest, divisor)


def ceil_div(count: E, unit: int) -> E:
    return (count + unit - 1) // unit


def round_up(count: E, unit: int) -> E:
    return ceil_div(count, unit) * unit


def intersect(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def axes(shape: Shape) -> tuple[Var, ...]:
    """The variables that a tensor of this shape is written in."""
    return _axes(*shape)


@lru_cache(maxsize=1 << 10)
def _axes(*shape: Extent) -> tuple[Var, ...]:
    return tuple(Var(f"i{axis}", extent) for axis, extent in enumerate(shape))


def volume(shape: Iterable[Any]) -> Any:
    """The number of elements. Unlike `math.prod`, it is typed to take sizes that vary."""
    return prod(shape)


def row_major(shape: Shape) -> tuple[Any, ...]:
    """The strides of a contiguous tensor."""
    return tuple(volume(shape[axis + 1 :]) for axis in range(len(shape)))


def padded(shape: Shape) -> tuple[int, ...]:
    """The shape with each axis at its greatest possible length."""
    return tuple(map(capacity, shape))


def flatten(coordinates: Sequence[Index], shape: Shape) -> Index:
    """An element's offset in the padded layout."""
    return affine(zip(coordinates, row_major(padded(shape)), strict=True))


def unflatten(offset: Index, shape: Shape) -> tuple[Index, ...]:
    """The coordinates of a padded offset, which must lie inside the shape."""
    coordinates = []
    for stride in row_major(padded(shape)):
        coordinates.append(offset // stride)
        offset %= stride
    if volume(padded(shape)) >= MAX_PADDED_SIZE:
        divisions = (expr for expr in walk(*coordinates) if isinstance(expr, Division))
        if any(abs(factor) >= _MIN_PADDED_STRIDE for division in divisions for _, factor in division.dividend.terms):
            raise Varies
    return tuple(coordinates)


def pad_alike(a: Shape, b: Shape) -> bool:
    """Whether two shapes of one volume put each element at the same padded offset."""

    def runs(shape: Shape) -> list[tuple[Extent, int]]:
        starts = [0, *(axis for axis, extent in enumerate(shape) if isinstance(extent, Size)), len(shape)]
        return [(volume(shape[start:stop]), volume(padded(shape[start:stop]))) for start, stop in pairwise(starts)]

    return runs(a) == runs(b)


def strided_offset(coordinates: Sequence[Index], strides: Shape) -> Index:
    return affine((index * stride, 1) for index, stride in zip(coordinates, strides, strict=True))


def counted_out(number: Index, shape: Shape) -> tuple[Index, ...]:
    """The coordinates of element `number` in row-major order. Unlike `unflatten`, it divides by the real extents."""
    coordinates = []
    for extent in reversed(shape):
        coordinates.append(number % extent)
        number //= extent
    return tuple(reversed(coordinates))
