"""Views: tensors as index maps. Reshaping, slicing or expanding one copies nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch

from .expr import substitute
from .index import Index, Var, affine, axes, fixed, flatten, row_major, unflatten
from .scalar import Buffer, Read, Scalar, apply, below, const


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    element: Scalar  # in the variables `axes(shape)`

    @staticmethod
    def of(shape: Sequence[int], element: Callable[..., Scalar]) -> View:
        return View(tuple(shape), element(*(axis + 0 for axis in axes(shape))))  # an axis of size one becomes 0

    @staticmethod
    def whole(buffer: Buffer, shape: Sequence[int]) -> View:
        return Strided(buffer, tuple(shape), row_major(shape)).view

    @staticmethod
    def empty(shape: Sequence[int], dtype: torch.dtype) -> View:
        """A view with no elements reads nothing."""
        return View(tuple(shape), const(0, dtype))

    @property
    def dtype(self) -> torch.dtype:
        return self.element.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def at(self, *coordinates: Index) -> Scalar:
        return substitute(self.element, dict(zip(axes(self.shape), coordinates, strict=True)))

    def to(self, dtype: torch.dtype) -> View:
        return View(self.shape, self.element.to(dtype))

    def reshape(self, shape: Sequence[int]) -> View:
        if not self.size:
            return View.empty(shape, self.dtype)
        return View.of(shape, lambda *i: self.at(*unflatten(flatten(i, shape), self.shape)))

    def permute(self, order: Sequence[int]) -> View:
        order = [axis % self.rank for axis in order]
        shape = [self.shape[axis] for axis in order]
        return View.of(shape, lambda *i: self.at(*(i[order.index(axis)] for axis in range(self.rank))))

    def broadcast(self, shape: Sequence[int]) -> View:
        def element(*i: Index) -> Scalar:
            own = zip(i[len(shape) - self.rank :], self.shape, strict=True)
            return self.at(*(index if extent > 1 else fixed(0) for index, extent in own))

        return self if self.shape == tuple(shape) else View.of(shape, element)

    def along(self, axis: int, extent: int, source: Callable[[Index], Index]) -> View:
        """Give one axis a new extent; position `i` of it reads position `source(i)`."""
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        return View.of(shape, lambda *i: self.at(*i[:axis], source(i[axis]), *i[axis + 1 :]))

    def padded(self, axis: int, before: int, extent: int, filler: Scalar) -> View:
        """Place this view `before` positions into a longer axis. `filler` may use the result's axes.

        Positions outside wrap around and are then discarded, so no read is ever out of bounds or behind a branch.
        """
        own = self.shape[axis]
        if not own:
            return View((*self.shape[:axis], extent, *self.shape[axis + 1 :]), filler)
        wrapped = self.along(axis, extent, lambda i: (i - before) % own)
        position = axes(wrapped.shape)[axis]
        inside = apply("where", below(position, before + own), wrapped.element, filler)
        return View(wrapped.shape, apply("where", below(position, before), filler, inside))

    @property
    def strided(self) -> Strided | None:
        """The same view as an offset and strides, if it is no more than that."""
        element = self.element
        if not (isinstance(element, Read) and isinstance(element.source, Buffer)):
            return None
        factors = dict(element.offset.terms)
        if not all(isinstance(atom, Var) and factor > 0 for atom, factor in factors.items()):
            return None
        strides = tuple(factors.get(axis, 0) for axis in axes(self.shape))
        return Strided(element.source, self.shape, strides, element.offset.constant)

    @property
    def buffer(self) -> Buffer | None:
        """The buffer that this view shows whole and in order, if there is one."""
        strided = self.strided
        if strided and strided.buffer.size == self.size and self == View.whole(strided.buffer, self.shape):
            return strided.buffer
        return None


@dataclass(frozen=True)
class Strided:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def offset_of(self, coordinates: Sequence[Index]) -> Index:
        return affine(zip(coordinates, self.strides, strict=True), self.offset)

    @property
    def view(self) -> View:
        return View(self.shape, Read(self.buffer, self.offset_of(axes(self.shape))))

    @property
    def streams(self) -> bool:
        """Whether bulk copies can fetch its rows: they are dense, and start and end on 16-byte boundaries."""
        edges = (self.offset, self.shape[-1], *self.strides[:-1])
        on_boundaries = all(edge * self.buffer.dtype.itemsize % 16 == 0 for edge in edges)
        return self.buffer.aligned and self.strides[-1] == 1 and on_boundaries
