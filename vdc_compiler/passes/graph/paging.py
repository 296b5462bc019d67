"""Sees keys as pages of evenly spaced rows, however the user's gathers and reshapes have put them together."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir.expr.index import Index, affine, axes, fixed
from ...ir.expr.scalar import Buffer, Position, Read
from ...ir.expr.size import Extent, varies
from ...ir.expr.tree import substitute
from ...ir.expr.view import Strided, View
from ...ir.target import MAX_PIECE_KEYS, PIECES

_PAGE_KEYS = [1 << power for power in reversed(range(13))]


@dataclass(frozen=True)
class Paging:
    first: Strided  # [request, head, key, :] of one page
    pages: Extent  # of each request
    start: Index  # each page's distance from `first`, in the axes `[request, page]`

    @staticmethod
    def of(x: View) -> Paging | None:
        """Chooses the longest pages that fit: all of a request's keys, or a power of two."""
        keys = x.shape[2]
        lengths = [keys] * (not varies(keys)) + [length for length in _PAGE_KEYS if keys % length == 0]
        return next(filter(None, (_in_pages_of(length, x) for length in lengths)), None)

    @property
    def starts(self) -> View:
        return View((self.first.shape[0], self.pages), Position(self.start))

    @property
    def start_in_rows(self) -> Index | None:
        """If a page holds whole tiles of adjacent rows."""
        (*_, keys, size), stride = self.first.shape, self.first.strides[2]
        has_tiles = stride == size and keys >= PIECES * MAX_PIECE_KEYS and self.start % size is fixed(0)
        return self.start // size if has_tiles else None

    def is_like(self, other: Paging) -> bool:
        """Whether one table serves both: they differ only in where the first page lies, and in the size of a row."""
        if self.first.shape[3] != other.first.shape[3]:
            rows = [(x.first.shape[:3], x.pages, x.start_in_rows) for x in (self, other)]
            return self.start_in_rows is not None and rows[0] == rows[1]
        return self == replace(other, first=replace(other.first, buffer=self.first.buffer, offset=self.first.offset))


def _in_pages_of(page_keys: int, x: View) -> Paging | None:
    requests, heads, keys, size = x.shape
    pages = keys // page_keys
    shape = requests, heads, pages, page_keys, size
    (request, _, page, *_), read = axes(shape), x.reshape(shape).element
    if not (isinstance(read, Read) and isinstance(read.source, Buffer)):
        return None
    start = affine(term for term in read.offset.terms if term[0].free <= {request, page})
    rest = View(shape, Read(read.source, read.offset - start))
    if {request, page} & rest.element.free or start.bounds[0] < 0 or start * x.dtype.itemsize % 16 is not fixed(0):
        return None
    first = View.of((requests, heads, page_keys, size), lambda *i: rest.at(*i[:2], fixed(0), *i[2:])).strided
    if not (first and first.streams):
        return None
    return Paging(first, pages, substitute(start, {page: axes((requests, pages))[1]}))
