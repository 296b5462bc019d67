"""Views: tensors as index maps. Reshaping, slicing or expanding one copies nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, zip_longest
from typing import Any

import torch

from .index import (
    Index,
    Shape,
    Times,
    Var,
    axes,
    counted_out,
    fixed,
    flatten,
    pad_alike,
    padded,
    row_major,
    strided_offset,
    unflatten,
    volume,
)
from .scalar import Buffer, Read, Scalar, apply, below, clamped, const
from .size import Extent, Varies, varies
from .tree import E, Expr, rewrite, substitute


@dataclass(frozen=True)
class View:
    """A tensor, as its shape and a formula for the element at each coordinate."""

    shape: tuple[Any, ...]  # each an int or a Size
    element: Scalar  # in the variables `axes(shape)`

    @staticmethod
    def of(shape: Shape, element: Callable[..., Scalar]) -> View:
        """`element` takes one index for each axis."""
        return View(tuple(shape), element(*_coordinates(*shape)))

    @staticmethod
    def whole(buffer: Buffer, shape: Shape) -> View:
        """A buffer as a contiguous tensor."""
        return Strided(buffer, tuple(shape), row_major(padded(shape))).view

    @staticmethod
    def empty(shape: Shape, dtype: torch.dtype) -> View:
        """A view with no elements reads nothing."""
        return View(tuple(shape), const(0, dtype))

    @property
    def dtype(self) -> torch.dtype:
        return self.element.dtype

    @property
    def size(self) -> Any:
        return volume(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def at(self, *coordinates: Index) -> Scalar:
        return substitute(self.element, dict(zip(axes(self.shape), coordinates, strict=True)))

    def to(self, dtype: torch.dtype) -> View:
        return View(self.shape, self.element.to(dtype))

    def reshape(self, shape: Shape) -> View:
        if 0 in self.shape:
            return View.empty(shape, self.dtype)
        return View(tuple(shape), self.at(*_reshaped_from(tuple(self.shape), tuple(shape))))

    def permute(self, order: Sequence[int]) -> View:
        order = [axis % self.rank for axis in order]
        shape = [self.shape[axis] for axis in order]
        return View.of(shape, lambda *i: self.at(*(i[order.index(axis)] for axis in range(self.rank))))

    def broadcast(self, shape: Shape) -> View:
        def element(*i: Index) -> Scalar:
            trailing = zip(i[len(shape) - self.rank :], self.shape, strict=True)
            return self.at(*(fixed(0) if extent == 1 else index for index, extent in trailing))

        for old, new in zip(reversed(self.shape), reversed(shape), strict=False):
            if old not in (1, new) and varies(old, new):
                raise Varies
        return self if self.shape == tuple(shape) else View.of(shape, element)

    def along(self, axis: int, extent: Extent, source: Callable[[Index], Index]) -> View:
        """Give one axis a new extent; position `i` of it reads position `source(i)`."""
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        return View.of(shape, lambda *i: self.at(*i[:axis], source(i[axis]), *i[axis + 1 :]))

    def shifted(self, axis: int, before: Extent, extent: Extent) -> View:
        """Shift by `before` along an axis, and give it a new extent. Out-of-range positions read some valid element."""
        old = self.shape[axis]
        return self.along(axis, extent, lambda i: clamped(i - before, old) if varies(old) else (i - before) % old)

    def padded(self, axis: int, before: Extent, extent: Extent, filler: Scalar) -> View:
        """Place this view `before` positions into a longer axis. `filler` may use the result's axes.

        A padding position reads a valid element and discards it, so no read is out of bounds or needs a branch.
        """
        old = self.shape[axis]
        if not old:
            return View((*self.shape[:axis], extent, *self.shape[axis + 1 :]), filler)
        wrapped = self.shifted(axis, before, extent)
        position = axes(wrapped.shape)[axis]
        inside = apply("where", below(position, before + old), wrapped.element, filler)
        return View(wrapped.shape, apply("where", below(position, before), filler, inside))

    @property
    def strided(self) -> Strided | None:
        """The view as a buffer, an offset and strides, or None if it computes or gathers anything."""
        element = self.element
        if not (isinstance(element, Read) and isinstance(element.source, Buffer)):
            return None
        strides: dict[Index, Any] = dict.fromkeys(axes(self.shape), 0)
        for atom, factor in element.offset.terms:
            axis, stride = (atom.atom, atom.size * factor) if isinstance(atom, Times) else (atom, factor)
            if not (isinstance(axis, Var) and factor > 0):
                return None
            strides[axis] += stride
        return Strided(element.source, self.shape, tuple(strides.values()), element.offset.constant)

    @property
    def compact(self) -> View:
        """The same view, with real offsets in place of padded ones."""
        return View(self.shape, compacted(self.element))

    @property
    def buffer(self) -> Buffer | None:
        """The buffer that this view covers completely and contiguously, if there is one."""
        strided = self.strided
        if not (strided and self == View.whole(strided.buffer, self.shape)):
            return None
        layout = strided.buffer.layout
        whole = pad_alike(self.shape, layout.shape) if layout else strided.buffer.size == self.size
        return strided.buffer if whole else None


@dataclass(frozen=True)
class Strided:
    """A view that is plain strided memory. Its strides and its offset count elements."""

    buffer: Buffer
    shape: tuple[Any, ...]  # each an int or a Size
    strides: tuple[Any, ...]
    offset: int = 0

    def offset_of(self, coordinates: Sequence[Index]) -> Index:
        return strided_offset(coordinates, self.strides) + self.offset

    @property
    def view(self) -> View:
        return View(self.shape, Read(self.buffer, _offset_in_axes(self.shape, self.strides) + self.offset))

    @property
    def is_distinct(self) -> bool:
        """Whether it is certain that no two coordinates share an address."""
        if varies(*self.strides):
            return False
        laid_out = sorted((stride, n) for stride, n in zip(self.strides, padded(self.shape), strict=True) if n > 1)
        return all(outer >= stride * n for (stride, n), (outer, _) in pairwise([(1, 1), *laid_out]))

    @property
    def streams(self) -> bool:
        """Whether bulk copies can fetch its rows: they are dense, and start and end on 16-byte boundaries."""
        edges = (self.offset, self.shape[-1], *self.strides[:-1])
        on_boundaries = all(edge * self.buffer.dtype.itemsize % 16 == 0 for edge in edges)
        return self.buffer.aligned and not self.buffer.is_padded and self.strides[-1] == 1 and on_boundaries


# Layers repeat each other's shapes, so the index arithmetic that depends on shapes alone is kept.


@lru_cache(maxsize=1 << 10)
def _coordinates(*shape: Extent) -> tuple[Index, ...]:
    return tuple(axis + 0 for axis in axes(shape))  # an axis of size one becomes 0


@lru_cache(maxsize=1 << 10)
def _offset_in_axes(shape: tuple[Extent, ...], strides: tuple[Extent, ...]) -> Index:
    return strided_offset(axes(shape), strides)


@lru_cache(maxsize=1 << 10)
def _reshaped_from(old: tuple[Extent, ...], new: tuple[Extent, ...]) -> tuple[Index, ...]:
    """An element's coordinates in the old shape, in terms of the new one's axes."""
    if pad_alike(new, old):
        return unflatten(flatten(_coordinates(*new), new), old)
    return counted_out(strided_offset(_coordinates(*new), row_major(new)), old)


def compact_buffer(buffer: Buffer) -> Buffer:
    """The buffer with its real size, for real offsets in place of padded ones."""
    return replace(buffer, size=buffer.layout.span, layout=None) if buffer.layout else buffer


def compact_offset(buffer: Buffer, offset: Index) -> Index:
    """Converts a padded offset into the buffer to the real offset."""
    if (layout := buffer.layout) and buffer.is_padded:
        offset = strided_offset(unflatten(offset, layout.shape), layout.strides)
    return compacted(offset)


def compacted(root: E) -> E:
    """The expression with real offsets in all of its reads."""

    def rule(expr: Expr) -> Read | None:
        if isinstance(expr, Read) and isinstance(expr.source, Buffer) and expr.source.layout:
            return Read(compact_buffer(expr.source), compact_offset(expr.source, expr.offset))
        return None

    return rewrite(root, rule)


def common_shape(*shapes: Shape) -> tuple[Extent, ...]:
    """The shape that all of these broadcast to."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([next((extent for extent in column if extent != 1), 1) for column in columns]))
