"""A digest of any piece of IR, the same in every process. Unlike the printed form, it has all that `==` compares."""

from dataclasses import fields, is_dataclass
from functools import cache
from hashlib import sha256

from .expr.tree import Expr, walk


@cache
def _compared_fields(cls: type) -> tuple[str, ...] | None:
    return tuple(field.name for field in fields(cls) if field.compare) if is_dataclass(cls) else None


def fingerprint(root: object) -> str:
    numbers: dict[Expr, int] = {}  # An expression may have many users: it is hashed once, then named by number.
    digest = sha256()

    def spelled(value: object) -> str:
        cls: type = type(value)
        if (names := _compared_fields(cls)) is not None:
            compared = (getattr(value, name) for name in names)
            return f"{cls.__name__}({', '.join(map(named, compared))})"
        return f"[{', '.join(map(named, value))}]" if isinstance(value, tuple) else repr(value)

    def named(value: object) -> str:
        if not isinstance(value, Expr):
            return spelled(value)
        if value not in numbers:
            for expr in walk(value):  # Children come first, so a deep expression needs no deep recursion.
                if expr not in numbers:
                    digest.update(spelled(expr).encode())
                    numbers[expr] = len(numbers)
        return f"#{numbers[value]}"

    digest.update(named(root).encode())
    return digest.hexdigest()
