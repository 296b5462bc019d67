"""Rewrites any piece of IR by walking its fields, so that a new kind of node or routine needs no code for it."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from .expr.scalar import Buffer, Local, Read
from .expr.tree import Expr, rewrite

T = TypeVar("T")


def transform(root: T, rule: Callable[[Any], Any]) -> T:
    """Replaces the outermost values for which `rule` does not give None. It looks inside no expression or buffer."""

    def visit(value: Any) -> Any:
        if (replacement := rule(value)) is not None:
            return replacement
        before = _fields(value)
        after = [visit(field) for field in before]
        if all(old is new for old, new in zip(before, after, strict=True)):
            return value
        if isinstance(value, tuple):
            return tuple(after)
        return replace(value, **{field.name: new for field, new in zip(fields(value), after, strict=True)})

    return visit(root)


def _fields(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return value
    if is_dataclass(value) and not isinstance(value, Expr | Buffer | Local | type):
        return tuple(getattr(value, field.name) for field in fields(value))
    return ()


def rewrite_reads(root: T, rule: Callable[[Read], Expr | None]) -> T:
    """Replaces reads in every expression. `rule` is given a read whose offset has been rewritten already."""

    def on_expr(expr: Expr) -> Expr | None:
        if not isinstance(expr, Read):
            return None
        read = Read(expr.source, rewrite(expr.offset, on_expr))
        return rule(read) or read

    return transform(root, lambda value: rewrite(value, on_expr) if isinstance(value, Expr) else None)


def rename_buffers(root: T, renamed: Callable[[Buffer], Buffer]) -> T:
    """Replaces every buffer, in fields and in expressions. `renamed` meets them in the order in which they stand."""

    def on_expr(expr: Expr) -> Read | None:
        if isinstance(expr, Read) and isinstance(expr.source, Buffer):
            return Read(renamed(expr.source), rewrite(expr.offset, on_expr))
        return None

    def rule(value: object) -> object:
        if isinstance(value, Expr):
            return rewrite(value, on_expr)
        return renamed(value) if isinstance(value, Buffer) else None

    return transform(root, rule)


def memories(root: object) -> Iterator[Buffer | Local]:
    """Every buffer and local that a piece of IR mentions."""
    if isinstance(root, Buffer | Local):
        yield root
    elif isinstance(root, Expr):
        yield from root.sources
    for field in _fields(root):
        yield from memories(field)
