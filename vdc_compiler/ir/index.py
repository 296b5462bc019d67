"""Index arithmetic in a normal form that knows each variable's range.

A view is an index map, and a chain of views composes into divisions and remainders. Ranges cancel nearly all of
them, which is how a reshaped, transposed, expanded cache is seen to be plain strided memory again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import TYPE_CHECKING, Any

from .expr import Expr

if TYPE_CHECKING:
    from .scalar import Scalar

Term = tuple["Index", int]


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

    def __add__(self, other: Index | int) -> Index:
        return affine([(self, 1)], other) if isinstance(other, int) else affine([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return affine([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, divisor)[1]


@dataclass(frozen=True, eq=False)
class Var(Index):
    """Runs over `range(extent)`."""

    name: str
    extent: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset([self])

    def show(self, *children: str) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Affine(Index):
    """Built by `affine`, which keeps the form normal."""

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
    divisor: int

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.dividend,)


class Quotient(Division):
    @property
    def bounds(self) -> tuple[int, int]:
        low, high = self.dividend.bounds
        return low // self.divisor, high // self.divisor

    def rebuilt(self, *children: Any) -> Expr:
        return children[0] // self.divisor

    def show(self, *children: str) -> str:
        return f"(({children[0]}) // {self.divisor})"


class Remainder(Division):
    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor - 1

    def rebuilt(self, *children: Any) -> Expr:
        return children[0] % self.divisor

    def show(self, *children: str) -> str:
        return f"(({children[0]}) % {self.divisor})"


@dataclass(frozen=True, eq=False)
class Checked(Index):
    """An index that is data. A value outside `range(extent)` is a fault, never an address."""

    value: Scalar
    extent: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuilt(self, *children: Any) -> Expr:
        return Checked(children[0], self.extent)

    def show(self, *children: str) -> str:
        return f"checked({children[0]}, {self.extent})"


def fixed(value: int) -> Index:
    return Affine((), value)


def affine(terms: Iterable[Term], constant: int = 0) -> Index:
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
    kept.sort(key=lambda term: (-term[1], _outline(term[0])))
    return Affine(tuple(kept), constant)


def _outline(atom: Index) -> tuple[str, tuple[int, int]]:
    """Enough to put most atoms in a fixed order, without walking all that is below them."""
    return atom.show(*["" for _ in atom.children]), (atom.dividend if isinstance(atom, Division) else atom).bounds


def _split(index: Index, unit: int) -> tuple[Index, Index]:
    """`(whole, rest)` with `index == whole * unit + rest`, and the least `rest` in `range(unit)`."""
    rest = affine([term for term in index.terms if term[1] % unit], index.constant)
    carry = rest.bounds[0] // unit
    whole = affine([(atom, factor // unit) for atom, factor in index.terms if factor % unit == 0], carry)
    return whole, rest - carry * unit


@lru_cache(maxsize=1 << 14)
def _divide(index: Index, divisor: int) -> tuple[Index, Index]:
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


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def axes(shape: Sequence[int]) -> tuple[Var, ...]:
    """The variables that a tensor of this shape is written in."""
    return tuple(Var(f"i{axis}", extent) for axis, extent in enumerate(shape))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    return affine(zip(coordinates, row_major(shape), strict=True))


def unflatten(offset: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The coordinates of an offset that is known to lie inside the shape."""
    coordinates = []
    for stride in row_major(shape):
        coordinates.append(offset // stride)
        offset %= stride
    return tuple(coordinates)
