"""Rolls what a program has unrolled: expressions that are alike, one for each token, become one in a variable.

Code that runs once takes as long as it takes to fetch, so one loop over four tokens is far quicker than four copies.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

from ...ir.expr.constants import fold_constants
from ...ir.expr.index import Checked, Index, Var, affine, axes, fixed, unflatten
from ...ir.expr.scalar import Apply, Buffer, Cast, Layout, Read, Reduce, Scalar, apply, below
from ...ir.expr.size import planned
from ...ir.expr.tree import Expr, substitute
from ...ir.expr.view import View
from ...ir.graph import Map


class Roller:
    """Where the tokens read maps that are alike, it defines one map with a leading axis for them."""

    def __init__(self, token: Var, maps: dict[object, Map]) -> None:
        """`maps` are those whose formulas may move. They are in the graph's order."""
        self.token, self.maps = token, maps
        self.chosen: list[Scalar] = []
        """The parts that were not alike. Every token computes all of those, and keeps its own."""
        self._rolled: dict[tuple[Scalar, ...], Scalar] = {}
        self._stacks: dict[tuple[Map, ...], Buffer] = {}
        self._undefined: list[tuple[Map, ...]] = []

    def scalar(self, *parts: Scalar) -> Scalar:
        if len(set(parts)) == 1:
            return parts[0]
        if parts not in self._rolled:
            originals = [self._original(part) for part in parts]
            self._rolled[parts] = self._alike(originals) or self._choice(originals)
        return self._rolled[parts]

    def index(self, *parts: Index) -> Index | None:
        """None unless they differ only in evenly spaced constants, and in what they take from data."""
        steps = {later.constant - earlier.constant for earlier, later in pairwise(parts)}
        if len(steps) > 1 or len({tuple(factor for _, factor in part.terms) for part in parts}) > 1:
            return None
        terms = [(self.token + 0, step) for step in steps]
        for same_place in zip(*(part.terms for part in parts), strict=True):
            (first, factor), atoms = same_place[0], [atom for atom, _ in same_place]
            if len(set(atoms)) > 1:
                if not (isinstance(first, Checked) and _have_one_form(atoms)):
                    return None
                first = Checked(self.scalar(*(cast(Checked, atom).value for atom in atoms)), first.extent)
            terms.append((first, factor))
        return affine(terms, parts[0].constant)

    def concatenation(self, node: Map) -> Map | None:
        """The same map as a copy of one rolled map, if it only joins the tokens' own along an axis."""
        whole = View.whole(node.result, node.value.shape).element
        for axis in (axis for axis in axes(node.value.shape) if axis.extent == self.token.extent):
            parts = [self._original(substitute(whole, {axis: fixed(n)})) for n in range(planned(axis.extent))]
            if len({part.source for part in parts if isinstance(part, Read)}) == len(parts):
                joined = substitute(self.scalar(*parts), {self.token: axis})
                return replace(node, value=View(node.value.shape, joined))
        return None

    def take_maps(self) -> list[Map]:
        """Those that the expressions since the last call need, in an order in which they can be computed."""
        defined = {}
        while self._undefined:
            members = self._undefined.pop()
            element, shape = self.scalar(*(fold_constants(x.value.element) for x in members)), members[0].value.shape
            variables = dict(zip((self.token, *axes(shape)), axes(stacked := (len(members), *shape)), strict=True))
            value = View(stacked, substitute(element, {old: new + 0 for old, new in variables.items()}))
            defined[members] = Map(self._stacks[members], value, members[0].origin)
        places = {source: place for place, source in enumerate(self.maps)} if defined else {}
        return [defined[key] for key in sorted(defined, key=lambda key: max(places[each.result] for each in key))]

    def _original(self, value: Scalar) -> Scalar:
        """Follows a read through copies, and through concatenations whose side its offset decides."""
        while isinstance(value, Read) and (node := self.maps.get(value.source)):
            copied = fold_constants(node.value.at(*unflatten(value.offset, node.value.shape)))
            if not isinstance(copied, Read):
                break
            value = copied
        return value

    def _alike(self, parts: Sequence[Scalar]) -> Any:
        if reads := [part for part in parts if isinstance(part, Read)]:
            return self._read(reads) if len(reads) == len(parts) else None
        if not (isinstance(parts[0], Apply | Cast | Reduce) and _have_one_form(parts)):
            return None
        return parts[0].rebuilt(*map(self.scalar, *(part.children for part in parts)))

    def _read(self, parts: Sequence[Read]) -> Read | None:
        sources, offsets = {part.source for part in parts}, [part.offset for part in parts]
        if len(sources) == 1:
            return None if (offset := self.index(*offsets)) is None else Read(parts[0].source, offset)
        members = tuple(self.maps[part.source] for part in parts if part.source in self.maps)
        if len(members) < len(parts) or len(set(offsets)) > 1 or len({each.value.shape for each in members}) > 1:
            return None
        if not _have_one_form([each.value.element for each in members]):
            return None
        if members not in self._stacks:
            self._stacks[members] = stack_of(members)
            self._undefined.append(members)
        return Read(self._stacks[members], self.token * members[0].result.size + offsets[0])

    def _choice(self, parts: Sequence[Scalar]) -> Scalar:
        self.chosen += parts
        value = parts[-1]
        for number in reversed(range(len(parts) - 1)):
            value = apply("where", below(self.token, number + 1), parts[number], value)
        return value


def stack_of(maps: Sequence[Map]) -> Buffer:
    """One buffer for their results, one after another."""
    name, value = "_".join(node.result.name for node in maps), maps[0].value
    return Buffer.of(name, Layout.dense((len(maps), *value.shape), value.dtype))


def _have_one_form(exprs: Sequence[Expr]) -> bool:
    """Whether they are the same operation, on children of the same types."""

    def form(expr: Expr) -> object:
        own = (getattr(expr, name, None) for name in ("op", "var", "dtype", "extent"))
        return type(expr), *own, *(getattr(child, "dtype", None) for child in expr.children)

    return len(set(map(form, exprs))) == 1
