"""Proves that work items touch different elements, by reading their offsets as numbers in a mixed radix."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import inf

from .index import Index, Quotient, Remainder, Term, Var


def owning_terms(offsets: Sequence[Index], is_owning: Callable[[Index], bool]) -> list[Term] | None:
    """The terms whose atoms `is_owning`, if all offsets have the same ones and any element's offset decides them.

    Whatever values the other atoms take, two offsets are then equal only where their owning atoms are.
    """
    owning = [term for term in offsets[0].terms if is_owning(term[0])]
    if any(factor <= 0 or atom.bounds[0] < 0 for offset in offsets for atom, factor in offset.terms):
        return None
    for offset in offsets:
        if offset.constant != offsets[0].constant or [term for term in offset.terms if is_owning(term[0])] != owning:
            return None
    strides = sorted({factor for offset in offsets for _, factor in offset.terms})
    for stride, above in pairwise([*strides, inf]):
        at_stride = [[atom for atom, factor in offset.terms if factor == stride] for offset in offsets]
        if any(len(atoms) > 1 for atoms in at_stride):
            return None
        greatest = max(atom.bounds[1] for atoms in at_stride for atom in atoms)
        if (greatest + 1) * stride > above:
            return None
    return owning


def spell_out(atoms: Sequence[Index], number: Var) -> bool:
    """Whether these are the digits of `number`, so that they differ wherever it does."""
    reached = 1
    for low, high in sorted(filter(None, (_place(atom, number) for atom in atoms))):
        reached = max(reached, high) if low <= reached and reached % low == 0 else reached
    return reached > number.bounds[1]


def _place(atom: Index, number: Var) -> tuple[int, int] | None:
    """`(low, high)`, if the atom is `number % high // low`."""
    if atom is number:
        return 1, number.bounds[1] + 1
    if (
        isinstance(atom, Quotient | Remainder)
        and isinstance(atom.divisor, int)
        and (of := _place(atom.dividend, number))
    ):
        (low, high), middle = of, of[0] * atom.divisor
        if isinstance(atom, Quotient):
            return middle, high
        if high > number.bounds[1] or high % middle == 0:
            return low, middle
    return None
