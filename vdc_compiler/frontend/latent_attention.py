"""Moves the linear map that makes attention's keys and values from a latent cache to the query and the result.

    softmax(q @ cat(c @ K, r).T) @ (c @ V)   becomes   softmax(cat(q1 @ K.T, q2) @ cat(c, r).T) @ c @ V

As written, a step would widen the whole cache to every head. Afterwards it reads each latent row once, for all heads.
This rewrites the ATen graph, because the widening matmul has too many rows to be lowered at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..ir.target import MAX_STEP_TOKENS
from .capture import ATTENTION, AtenGraph
from .rewriting import Caller, are_equal, example, replace_node
from .translate import is_view

aten = torch.ops.aten

_RESHAPES = aten.view.default, aten._unsafe_view.default, aten.reshape.default


class _Columns(NamedTuple):
    """`[request, head, key, :]` as columns of a matmul `[request * key, head * pitch]`."""

    matmul: fx.Node
    first: int  # within a head's pitch
    size: int


def absorb_latent_maps(module: AtenGraph) -> None:
    found = [node for node in module.graph.find_nodes(op="call_function", target=ATTENTION) if _absorbed(node)]
    if found:
        module.recompile()


def _absorbed(node: fx.Node) -> bool:
    query, key, value = cast(Sequence[fx.Node], node.args[:3])
    if example(query).dim() != 4 or len(parts := _parts(key)) != 2:
        return False
    (_, heads, tokens, _), keys, values, shared = example(query).shape, _columns(parts[0]), _columns(value), parts[1]
    if not (keys and values and keys.matmul is values.matmul and isinstance(tokens, int) and tokens <= MAX_STEP_TOKENS):
        return False
    rows, weight = keys.matmul.args
    assert isinstance(rows, fx.Node)
    latent = rows.all_input_nodes[0] if rows.target in _RESHAPES else rows
    requests, key_heads, length, _ = example(key).shape
    shape = requests, 1, length, example(rows).shape[1]
    is_by_key = are_equal(example(latent).shape, shape) or are_equal(example(latent).shape, shape[:1] + shape[2:])
    is_shared = are_equal(example(shared).stride()[1:2], [0]) and are_equal(
        [key_heads, example(value).shape[1]], [heads] * 2
    )
    # Where there is no past, mapping the queries would save nothing.
    if not (is_by_key and is_shared and isinstance(heads, int)) or statically_known_true(length <= tokens):
        return False

    call, pitch = Caller(node), example(weight).shape[1] // heads
    latent = latent if example(latent).dim() == 4 else call(aten.unsqueeze.default, latent, 1)
    by_head = call(aten.permute.default, call(aten.view.default, weight, [shape[3], heads, pitch]), [1, 2, 0])

    def of_heads(columns: _Columns) -> fx.Node:
        return call(aten.slice.Tensor, by_head, 1, columns.first, columns.first + columns.size)

    def times(x: fx.Node, matrices: fx.Node) -> fx.Node:
        """`[request, head, token, :]` times a matrix for each head."""
        x = call(aten.clone.default, call(aten.transpose.int, x, 0, 1), memory_format=torch.contiguous_format)
        product = call(aten.bmm.default, call(aten.view.default, x, [heads, -1, example(x).shape[3]]), matrices)
        by_token = call(aten.view.default, product, [heads, -1, tokens, example(matrices).shape[2]])
        return call(aten.transpose.int, by_token, 0, 1)

    def for_each_head(x: fx.Node) -> fx.Node:
        return call(aten.expand.default, x, [-1, heads, -1, -1])

    halves = _parts(query)  # If it was put together, the first half need not wait for the second's rotation.
    if len(halves) != 2 or example(halves[0]).shape[3] != keys.size:
        halves = [call(aten.slice.Tensor, query, 3, *ends) for ends in ((0, keys.size), (keys.size, None))]
    mapped, rest = halves
    new_query = call(aten.cat.default, [times(mapped, of_heads(keys)), rest], 3)
    new_key = call(aten.cat.default, [latent, call(aten.slice.Tensor, shared, 1, 0, 1)], 3)
    mask, is_causal, scale, *others = cast(Sequence[Any], node.args[3:])
    settings = mask, is_causal, example(query).shape[3] ** -0.5 if scale is None else scale, *others
    attended = call(ATTENTION, new_query, for_each_head(new_key), for_each_head(latent), *settings)
    result = times(attended, call(aten.transpose.int, of_heads(values), 1, 2))
    order = others[-1]  # of the result's axes in memory, on which later views rely
    dense = call(aten.clone.default, call(aten.permute.default, result, order), memory_format=torch.contiguous_format)
    replace_node(node, call(aten.permute.default, dense, list(map(order.index, range(4)))))
    return True


def _parts(node: fx.Node) -> list[fx.Node]:
    """What lies side by side in its last axis: by `cat`, or by copies into the slices of a new tensor."""
    whole = example(node)
    match node.target, node.args:
        case aten.cat.default, (list(pieces), axis) if axis in (-1, whole.dim() - 1):
            parts = list[Any](pieces)
        case _:
            parts = _copied_slices(node, whole.shape[-1])
    fit = (
        example(part).dtype == whole.dtype and are_equal(example(part).shape[:-1], whole.shape[:-1]) for part in parts
    )
    return parts if all(fit) else []


def _copied_slices(node: fx.Node, end: Any) -> list[Any]:
    """Those that cover the last axis up to `end`, if they were written in that order."""
    match node.target, node.args:
        case aten.slice_scatter.default, (fx.Node() as base, fx.Node() as source, int(axis), int(start), _):
            if axis in (-1, example(node).dim() - 1) and are_equal([start + example(source).shape[-1]], [end]):
                earlier = _copied_slices(base, start) if start else []
                if earlier or not start:
                    return [*earlier, source]
    return []


def _columns(node: fx.Node) -> _Columns | None:
    base, view = node, example(node)
    while is_view(base):
        base = base.all_input_nodes[0]
    if base.target is not aten.mm.default or view.dim() != 4 or not example(base).is_contiguous():
        return None
    (requests, heads, keys, size), (rows, columns), first = view.shape, example(base).shape, view.storage_offset()
    if not all(isinstance(number, int) for number in (heads, size, columns, first)) or columns % heads:
        return None
    strides = zip(view.shape, view.stride(), (keys * columns, columns // heads, columns, 1), strict=True)
    lies_so = all(are_equal([extent], [1]) or are_equal([stride], [wanted]) for extent, stride, wanted in strides)
    fits = are_equal([requests * keys], [rows]) and first + size <= columns // heads
    return _Columns(base, first, size) if lies_so and fits else None
