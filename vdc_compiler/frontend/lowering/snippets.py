"""A user's own micro-op: what its axes mean, and its node."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Signature
from math import prod
from typing import Any

import torch

from ...ir.expr.size import Varies, varies
from ...ir.expr.view import View
from ...ir.routines.snippet import Snippet
from .table import CannotLower, Context, check_rows

_TERM = re.compile(r"\s*(\.\.\.)?((?:\s*[A-Za-z]\w*)*)\s*", re.ASCII)


@dataclass(frozen=True)
class Axes:
    inputs: tuple[tuple[bool, tuple[str, ...]], ...]  # whether each is tiled, and the axes of its tile
    result: tuple[str, ...]

    @staticmethod
    def parse(text: str, tensors: Sequence[str]) -> Axes:
        left, arrow, right = text.partition("->")
        terms = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
        *inputs, (tiled, result) = [(bool(term and term[1]), tuple(term[2].split() if term else ())) for term in terms]
        axes = Axes(tuple(inputs), result)
        if not (arrow and all(terms) and len(inputs) == len(tensors) and tiled and set(result) <= set(axes.names)):
            raise ValueError(
                f"`axes` must be like '... n, n -> ... n', not {text!r}: a term for each of {', '.join(tensors)}, "
                "and one for the result, which starts with `...` and has no new axis."
            )
        return axes

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for _, names in self.inputs for name in names))

    def sizes(self, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
        sizes: dict[str, Any] = {}
        for (tiled, names), shape in zip(self.inputs, shapes, strict=True):
            fits = len(shape) >= len(names) if tiled else len(shape) == len(names)
            named = zip(names[::-1], shape[::-1], strict=False)
            if not fits or any(sizes.setdefault(name, size) != size for name, size in named):
                raise ValueError(
                    f"A tensor of shape {list(shape)} does not fit the axes {' '.join(names)!r}, given {sizes}."
                )
        return sizes

    def result_shape(self, shapes: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        sizes = self.sizes(shapes)
        leading = (shape[: len(shape) - len(names)] for (_, names), shape in zip(self.inputs, shapes, strict=True))
        return (*torch.broadcast_shapes(*leading), *(sizes[name] for name in self.result))


def lower_snippet(
    snippet: Snippet,
    axes: Axes,
    signature: Signature,
    types: Mapping[str, type],
    cx: Context,
    *args: Any,
    **kwargs: Any,
) -> View:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    tensors = {name: value for name, value in bound.arguments.items() if isinstance(value, View)}
    numbers = {name: value for name, value in bound.arguments.items() if name not in tensors}
    leading = cx.out.shape[: len(cx.out.shape) - len(axes.result)]
    sizes = axes.sizes([tensor.shape for tensor in tensors.values()])
    check_rows(*leading)
    if varies(*sizes.values(), *numbers.values()):
        raise Varies
    if 0 in sizes.values():
        raise CannotLower("it has a tile with no elements")

    def in_tiles(x: View, tiled: bool, names: Sequence[str]) -> View:
        tile = [sizes[name] for name in names]
        return x.broadcast([*leading, *tile]).reshape([prod(leading), *tile]) if tiled else x.reshape([1, *tile])

    inputs = tuple(in_tiles(x, *term) for x, term in zip(tensors.values(), axes.inputs, strict=True))
    tiled = tuple((name, is_tiled) for name, (is_tiled, _) in zip(tensors, axes.inputs, strict=True))
    snippet = replace(
        snippet,
        tensors=tiled,
        sizes=tuple(sizes.items()),
        numbers=tuple((name, types[name](number)) for name, number in numbers.items()),
    )
    return cx.add_tilewise(snippet, inputs, leading)[0]
