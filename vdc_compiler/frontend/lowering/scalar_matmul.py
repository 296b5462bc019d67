"""Matmuls as maps and reductions, for what the tensor-core routines cannot take or would take longer over."""

from ...ir.expr.index import Index, axes, fixed
from ...ir.expr.scalar import Read, Scalar, folded
from ...ir.expr.size import varies
from ...ir.expr.view import View
from ..patterns.weights import is_slender, ungathered
from .table import Context, widened

_DEPTH_SPLITS = 4


def pairs(a: View, b: View) -> tuple[View, View]:
    """`a[..., m, k]` and `b[..., n, k]`, both as `[..., m, n, k]`."""
    shape = (*a.shape[:-1], *b.shape[-2:])
    left = View.of(shape, lambda *i: a.at(*i[:-2], i[-1]))
    return left, View.of(shape, lambda *i: b.at(*i[:-3], *i[-2:]))


def summed(cx: Context, terms: View) -> View:
    """Over the last axis."""
    total = cx.define(terms) if terms.shape[-1] == 1 else cx.reduce("add", terms, [terms.rank - 1])
    return total.reshape(terms.shape[:-1])


def scalar_matmul(cx: Context, x: View, weight: View) -> View:
    """`x @ weight.mT`, not yet rounded."""
    left, right = pairs(widened(x), widened(weight))
    terms = View(left.shape, left.element * right.element)
    *outer, columns, depth = terms.shape
    if (
        varies(columns, depth)
        or depth % _DEPTH_SPLITS
        or not (is_slender(columns, depth) and is_transposed(cx, weight))
    ):
        return summed(cx, terms)
    # The few columns of such a weight are adjacent in memory. So that an SM reads whole lines, SMs divide the depth.
    by_split = terms.reshape([*outer, columns, _DEPTH_SPLITS, depth // _DEPTH_SPLITS])
    splits = summed(cx, by_split.permute([*range(len(outer)), -2, -3, -1]))

    def total(*i: Index) -> Scalar:
        return folded("add", [splits.at(*i[:-1], fixed(split), i[-1]) for split in range(_DEPTH_SPLITS)])

    return cx.define(View.of((*outer, columns), total))


def is_transposed(cx: Context, weight: View) -> bool:
    """Whether it is stored as `[in, out]`."""
    read = ungathered(cx, weight).element
    return isinstance(read, Read) and (axes(weight.shape)[-2], 1) in read.offset.terms
