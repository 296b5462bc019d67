"""Small convolutions, such as the causal one before linear attention: a sum over each window."""

from collections.abc import Sequence
from itertools import product
from math import prod

from ...ir.expr.index import Index, fixed
from ...ir.expr.scalar import Scalar, const, folded
from ...ir.expr.view import View
from .table import SMALL_WORK, CannotLower, Context, aten, lowers, widened

_MAX_POINTWISE_TAPS = 4  # So few are written out in the consumer, which often wants only the last position.


@lowers(aten.convolution.default)
def convolution(
    cx: Context, x: View, weight: View, bias: View | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
) -> View:  # fmt: skip
    if transposed:
        raise CannotLower("it is transposed")
    terms_shape, rank = (*cx.out.shape, *weight.shape[1:]), x.rank
    if prod(terms_shape) > SMALL_WORK:
        cx.prefer_library("it is a large convolution, which cuDNN runs on tensor cores")
    stride, padding, dilation = (list(given) * ((rank - 2) // len(given)) for given in (stride, padding, dilation))
    x, weight = widened(cx.definition(x)), widened(weight)
    for axis, margin in enumerate(padding, start=2):
        x = x.padded(axis, margin, x.shape[axis] + 2 * margin, const(0, x.dtype))

    def term(*i: Index) -> Scalar:
        (batch, channel, *positions), (in_channel, *taps) = i[:rank], i[rank:]
        group = channel // (weight.shape[0] // groups)
        window = (at * step + tap * gap for at, step, tap, gap in zip(positions, stride, taps, dilation, strict=True))
        return x.at(batch, group * weight.shape[1] + in_channel, *window) * weight.at(channel, in_channel, *taps)

    def finished(total: Scalar, channel: Index) -> Scalar:
        return (total + widened(bias).at(channel) if bias else total).to(cx.out.dtype)

    if prod(weight.shape[1:]) <= _MAX_POINTWISE_TAPS:
        window = [list(map(fixed, tap)) for tap in product(*map(range, weight.shape[1:]))]
        return View.of(cx.out.shape, lambda *i: finished(folded("add", [term(*i, *tap) for tap in window]), i[1]))
    total = cx.reduce("add", View.of(terms_shape, term), range(rank, len(terms_shape))).reshape(cx.out.shape)
    return cx.define(View.of(cx.out.shape, lambda *i: finished(total.at(*i), i[1])))
