"""Expressions: immutable, interned trees, so that equal ones are one object and `is` compares them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from .index import Index, Var

_interned: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, cast("type[Expr]", cls).identity(fields))
        found = _interned.get(key)
        return _interned.setdefault(key, super().__call__(*fields)) if found is None else found


class Expr(metaclass=_Interning):
    """An `Index` (where an element is) or a `Scalar` (what it holds). Each kind can contain the other."""

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Hashable:
        """The key under which an expression with these fields is interned."""
        return fields

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def rebuilt(self, *children: Any) -> Expr:
        """The same operation on other children, simplified."""
        return self

    def show(self, *children: str) -> str:
        """The printed form, given that of each child."""
        raise NotImplementedError

    def __str__(self) -> str:
        return self.show(*map(str, self.children))

    @cached_property
    def free(self) -> frozenset[Var]:
        """The variables that the value depends on."""
        return frozenset().union(*[child.free for child in self.children])

    @cached_property
    def sources(self) -> tuple[Any, ...]:
        """The arrays that it reads, in the order of first use."""
        found = [child.sources for child in self.children]
        return found[0] if len(found) == 1 else tuple(dict.fromkeys(chain(*found)))


E = TypeVar("E", bound=Expr)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct subexpression, children first."""
    seen: set[Expr] = set()
    parents, unvisited = list[Expr](), [iter(roots)]
    while unvisited:
        for expr in unvisited[-1]:
            if expr not in seen:
                seen.add(expr)
                parents.append(expr)
                unvisited.append(iter(expr.children))
                break
        else:
            unvisited.pop()
            if parents:
                yield parents.pop()


def rewrite(root: E, rule: Callable[[Any], Expr | None]) -> E:
    """Replace subexpressions from the top down. Where `rule` returns None, its children are tried."""
    return cast(E, _rewritten(root, rule, {}))


def _rewritten(expr: Expr, rule: Callable[[Any], Expr | None], done: dict[Expr, Expr]) -> Expr:
    """Not a closure: one that calls itself is a reference cycle, and planning runs with the collector paused."""
    if (result := done.get(expr)) is None:
        if (result := rule(expr)) is None:
            before = expr.children
            after = tuple(map(_rewritten, before, repeat(rule), repeat(done)))
            result = expr if after == before else expr.rebuilt(*after)
        done[expr] = result
    return result


def substitute(root: E, values: Mapping[Var, Index]) -> E:
    """Replace free variables, all at once."""
    return rewrite(root, lambda expr: expr if expr.free.isdisjoint(values) else values.get(expr))
