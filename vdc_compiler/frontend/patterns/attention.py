"""Recognises attention that is written out as two matmuls around a softmax, as it must be where scores are capped.

Taken literally, it would copy the cache that it reads.
"""

from collections.abc import Container, Iterator
from functools import reduce
from math import inf, nan
from typing import NamedTuple

import torch

from ...ir.expr.argument import ARGUMENT
from ...ir.expr.scalar import HALF_TYPES, Apply, Buffer, Cast, Const, Position, Read, Scalar, const, reads, uncast
from ...ir.expr.tree import rewrite, walk
from ...ir.expr.view import View
from ...ir.graph import Softmax
from ..lowering.table import Context

_MAX_OPS = 16  # between the first matmul and the mask


class Operands(NamedTuple):
    query: View
    key: View
    value: View
    mask: View | None
    softmax: Softmax
    sinks: View | None = None
    is_latent: bool = False


def written_attention(cx: Context, weights: View, value: View) -> Operands | None:
    """The attention that ends in `weights @ value`, if there is one."""
    if not (found := _logits_of(cx, weights)):
        return None
    logits, sinks = found
    for scores, mask, masked_score in _unmasked(cx, logits):
        if matmul := _of_one_matmul(cx, scores):
            score, (query, keys) = matmul
            operands = query, keys.permute([0, 2, 1]), value
            query, key, value = (x.reshape([*logits.shape[:-2], *x.shape[1:]]) for x in operands)
            # Unlike `scaled_dot_product_attention`, a plain softmax gives NaN for a row of minus infinities.
            return Operands(query, key, value, mask, Softmax(score, masked_score, const(nan, torch.float32)), sinks)
    return None


def as_latent(cx: Context, operands: Operands) -> Operands:
    """Keys that are the values and some more columns need not be put together, and the values are loaded only once."""
    key, value = operands.key, operands.value
    if not (isinstance(key.element, Read) and (parts := cx.joined.get(key.element.source))):
        return operands
    (left, right), (*leading, size) = parts, key.shape
    assert isinstance(key.element.source, Buffer)
    whole = View.whole(key.element.source, (*left.shape[:-1], left.shape[-1] + right.shape[-1]))
    if not (whole.rank == key.rank and whole.shape[-2:] == (leading[-1], size) and whole.broadcast(key.shape) == key):
        return operands
    left, right = (part.broadcast((*leading, part.shape[-1])) for part in parts)
    return operands._replace(key=left, value=right, is_latent=True) if left == value else operands


def _logits_of(cx: Context, weights: View) -> tuple[View, View | None] | None:
    """If the weights are a softmax: its logits, and those of a last column that the weights leave out."""
    probabilities = _behind_casts(cx, weights, cx.logits)[0]
    read = probabilities.element
    if not (isinstance(read, Read) and (logits := cx.logits.get(read.source)) and logits.rank > 2):
        return None
    assert isinstance(read.source, Buffer)
    whole, logits, sinks = View.whole(read.source, logits.shape), _unshifted(cx, logits), None
    if logits.shape[-1] != weights.shape[-1]:
        joined = _behind_casts(cx, logits, cx.joined)[0]
        if not (parts := cx.joined.get(joined.buffer)) or parts[1].shape != (*logits.shape[:-1], 1):
            return None
        logits, sinks = parts[0].to(torch.float32), parts[1].reshape(logits.shape[:-1]).to(torch.float32)
    if logits.shape[-2:] != weights.shape[-2:] or logits.size != weights.size:
        return None
    taken = whole.along(whole.rank - 1, logits.shape[-1], lambda key: key)
    return (logits, sinks) if taken.reshape(weights.shape) == probabilities else None


def _unshifted(cx: Context, logits: View) -> View:
    """Without the subtraction of each row's greatest logit, which changes no weight."""
    match _behind_casts(cx, logits, ())[0].element:
        case Apply("sub", (before, shift)):
            minuend, subtrahend = View(logits.shape, before), _behind_casts(cx, View(logits.shape, shift), cx.maxima)[0]
            if isinstance(read := subtrahend.element, Read) and (rows := cx.maxima.get(read.source)):
                assert isinstance(read.source, Buffer)
                tops = View.whole(read.source, (*rows.shape[:-1], 1))
                if rows.to(torch.float32) == minuend and tops.broadcast(logits.shape) == subtrahend:
                    return minuend
    return logits


def _is_whole(read: Scalar, x: View) -> bool:
    """Whether the read gives each element of `x` the element of a buffer with the same row-major position."""
    return View(x.shape, read).buffer is not None


def _behind_casts(cx: Context, x: View, ends: Container[object]) -> tuple[View, list[torch.dtype]]:
    """What `x` is a cast or a copy of, and the types that it then goes through, in order."""
    types: list[torch.dtype] = []
    while not (isinstance(x.element, Read) and x.element.source in ends):
        if isinstance(x.element, Cast) and x.element.value.dtype.is_floating_point and x.dtype.is_floating_point:
            x, types = View(x.shape, x.element.value), [x.dtype, *types]
        elif (defined := cx.definition(x)) != x:
            x = defined
        else:
            break
    return x, types


def _unmasked(cx: Context, logits: View) -> Iterator[tuple[View, View | None, Scalar]]:
    """The ways to see logits as scores and a mask, each with the roundings of their sum.

    Those must be kept. Where a large negative mask covers a whole row, they erase the scores, and the row's weights
    become equal.
    """
    masked, types = _behind_casts(cx, logits, cx.factors)
    rounded = reduce(Scalar.to, [*types, torch.float32], ARGUMENT)

    def split(scores: Scalar, mask: Scalar) -> tuple[View, View, Scalar]:
        narrowest = uncast(mask) if uncast(mask).dtype in HALF_TYPES else mask
        return View(logits.shape, scores), View(logits.shape, narrowest), rounded

    yield logits, None, ARGUMENT
    match masked.element:
        case Apply("add", (a, b)):
            yield from (split(a, b), split(b, a))
        case Apply("where", (dead, Const(value), scores)) if value == -inf:
            yield split(scores, ~dead)
        case Apply("where", (live, scores, Const(value))) if value == -inf:
            yield split(scores, live)


def _of_one_matmul(cx: Context, scores: View) -> tuple[Scalar, tuple[View, View]] | None:
    """Scores as a function of one matmul's element and nothing else, and that matmul's factors."""
    score = scores.element
    for _ in range(_MAX_OPS):
        if len(sources := list(reads(score))) != 1 or any(isinstance(expr, Position) for expr in walk(score)):
            return None
        (read,) = sources
        if factors := cx.factors.get(read.source):
            fits = (factors[0].shape[1], factors[1].shape[2]) == scores.shape[-2:] and _is_whole(read, scores)
            return (rewrite(score, {read: ARGUMENT.to(read.dtype)}.get).to(torch.float32), factors) if fits else None
        score = rewrite(score, {read: cx.definition(View(scores.shape, read)).element}.get)
    return None
