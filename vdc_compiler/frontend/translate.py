"""Runs fx nodes through the lowering table."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..ir.errors import Origin
from ..ir.expr.index import MAX_PADDED_SIZE, axes, flatten, row_major, strided_offset
from ..ir.expr.scalar import Buffer, Layout, buffers, const, reads
from ..ir.expr.size import Size, Varies, typical
from ..ir.expr.view import Strided, View, compact_offset
from ..ir.graph import Graph, Node, Scatter, Write
from .lowering import CannotLower, Context, NeedsSize, check_supported, has_lowering
from .lowering.complex_numbers import Complex, as_pairs, is_complex, lower_complex
from .sizes import Sizes, Unknown, is_empty

aten = torch.ops.aten

# A traceback does not escape a file's name, which may hold quotes and line breaks. Source is indented further.
_FRAME = re.compile(r'^ {0,2}File "(.+?)", line (\d+), in [^"\n]*$', re.MULTILINE | re.DOTALL)
_LAYER = re.compile(r"(?:^|[.'])(\d+)\b")
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def origin(node: fx.Node) -> Origin:
    name = str(node.target) if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    layer = _LAYER.search(modules[-1]) if modules else None
    line = _users_line(node.meta.get("stack_trace"))
    return Origin(name.removesuffix(".default").replace("vdcores.", "aten."), line, int(layer[1]) if layer else None)


@lru_cache(maxsize=1024)
def _users_line(stack_trace: str | None) -> str:
    frames = _FRAME.findall(stack_trace or "")
    users = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return ":".join(users[-1]) if users else "an unknown line"


def is_view(node: fx.Node) -> bool:
    """Whether the node's result shares memory with its first argument."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def is_constant(node: fx.Node, sizes: Sizes) -> bool:
    """Whether the sizes alone decide the node's value: it is arithmetic on them, or tensors with no elements."""
    try:
        value = sizes.of(node.meta.get("val"))
    except (Unknown, Varies):
        return False
    if is_empty(value):
        return not _exposes_storage(node, sizes) and (node.op != "call_function" or has_lowering(node.target))
    return isinstance(value, int | float | Size)


def _exposes_storage(node: fx.Node, sizes: Sizes) -> bool:
    """Whether `as_strided` may reach through an empty input or view, to the elements that lie around it."""
    if node.op == "call_function" and not is_view(node):
        return False
    users = (user for user in node.users if is_view(user) or "as_strided" in str(user.target))
    return not all(is_constant(user, sizes) for user in users)


@dataclass(frozen=True)
class Lowered:
    nodes: Sequence[Node]  # that the op has added to the graph
    library_reason: str | None  # why a library would run it faster


class Translator:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._context = Context("t")
        self._values: dict[fx.Node, Any] = {}
        self._inputs: list[Buffer] = []
        self._writes: list[Write] = []

    def bind(self, node: fx.Node, layout: Layout, aligned: bool = True) -> None:
        """Makes the node's value an input."""
        real = as_pairs(layout) if is_complex(layout) else layout
        buffer = Buffer.of(f"in{len(self._inputs)}", real, aligned)
        self._inputs.append(buffer)
        view = View.whole(buffer, real.shape) if real.varies else Strided(buffer, real.shape, real.strides).view
        self._values[node] = Complex.of_pairs(view) if is_complex(layout) else view

    def lower(self, node: fx.Node) -> Lowered:
        try:
            return self._lower(node)
        except Unknown:
            reason = "it takes or gives a size, a number or a layout that is known only when it runs"
            raise CannotLower(reason) from None
        except Varies:
            raise NeedsSize from None

    def _lower(self, node: fx.Node) -> Lowered:
        examples = tree_leaves([other.meta.get("val") for other in (node, *node.all_input_nodes)])
        has_complex = any(isinstance(example, torch.Tensor) and example.is_complex() for example in examples)
        if node.target is not aten.copy_.default and not has_lowering(node.target) and not has_complex:
            raise CannotLower("it has no lowering")
        results = self._sizes.of(node.meta.get("val"))
        args, kwargs = cast(Any, fx.node.map_arg((node.args, node.kwargs), self._value))
        laid_out = () if is_view(node) or node.target is aten.copy_.default else tree_leaves(results)
        if any(isinstance(out, Layout) and out.varies and _dense_order(out) is None for out in laid_out):
            raise Varies
        cx = self._context
        cx.origin, cx.library_reason, known = origin(node), None, len(cx.nodes)
        if has_complex:
            self._values[node] = lower_complex(cx, node.target, args, kwargs, results)
        elif node.target is aten.copy_.default:
            check_supported(args)
            target, source = args[:2]
            if not target.size:
                raise CannotLower("it writes to an empty tensor")
            source = source.to(target.dtype).broadcast(target.shape)
            self._writes.append(Write(target.strided, axes(target.shape), source, cx.origin))
        else:
            self._values[node] = cx.lower(node.target, args, kwargs, results)
        if self._sizes.count:
            _check_padding(cx.nodes[known:], tree_leaves(self._values.get(node)))
        return Lowered(cx.nodes[known:], cx.library_reason)

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:  # a constant; or, while ops are only being tried out, an input
            value = self._sizes.of(node.meta.get("val"))
            if not isinstance(value, Layout):
                return value
            if is_empty(value):
                return View.empty(value.shape, value.dtype)
            self.bind(node, value)
        return self._values[node]

    def buffers(self, node: fx.Node) -> list[Buffer]:
        """Those that the node's value reads."""
        values = tree_leaves(self._values.get(node), is_leaf=lambda value: isinstance(value, Complex))
        views = (value.pairs if isinstance(value, Complex) else value for value in values)
        return buffers(*(view.element for view in views if isinstance(view, View)))

    def sources(self, node: fx.Node) -> list[Buffer]:
        """Those that the node's arguments read."""
        return [buffer for argument in node.all_input_nodes for buffer in self.buffers(argument)]

    def buffer(self, node: fx.Node) -> Buffer | None:
        """The buffer that holds exactly the node's value, if there is one."""
        value = self._values.get(node)
        return value.buffer if isinstance(value, View) else None

    def graph(self, outputs: Sequence[tuple[fx.Node, Layout]]) -> Graph:
        cx, results = self._context, []
        for node, layout in outputs:
            cx.origin = origin(node)
            value = self._values[node]
            stored = (
                self._laid_out(value.pairs, as_pairs(layout)) if is_complex(layout) else self._laid_out(value, layout)
            )
            taken = stored.buffer is None or stored.buffer in self._inputs or stored.buffer in results
            buffer = (cx.copy(stored) if taken else stored).buffer
            assert buffer
            results.append(buffer)
        graph = Graph(tuple(self._inputs), tuple(cx.nodes), tuple(self._writes), tuple(results), self._sizes.count)
        return replace(graph, scalar_fallbacks=tuple(cx.scalar_fallbacks))

    def _laid_out(self, value: View, layout: Layout) -> View:
        """The memory of a tensor with this value and these strides, in order. Any gaps hold zeros."""
        if (order := _dense_order(layout)) is not None:
            return value.permute(order)
        cx, gaps = self._context, View((layout.span,), const(0, value.dtype))
        offset = strided_offset(axes(value.shape), layout.strides)
        return cx.add(gaps.shape, value.dtype, lambda result: Scatter(result, gaps, (offset,), value, cx.origin))


def _check_padding(nodes: Sequence[Node], values: Sequence[Any]) -> None:
    """Raises now what `compact` would raise, while the op can still go elsewhere."""
    exprs = [
        *(expr for node in nodes for expr in node.exprs),
        *(value.element for value in values if isinstance(value, View)),
    ]
    accesses = [(read.source, read.offset) for read in reads(*exprs)]
    accesses += [
        (node.result, flatten(node.coordinates, node.base.shape)) for node in nodes if isinstance(node, Scatter)
    ]
    for buffer, offset in accesses:
        if isinstance(buffer, Buffer) and buffer.size >= MAX_PADDED_SIZE:
            compact_offset(buffer, offset)


def _dense_order(layout: Layout) -> list[int] | None:
    """The axes from the outermost to the innermost, if the layout has no gaps."""
    order = sorted(range(len(layout.shape)), key=lambda axis: -typical(layout.strides[axis]))
    dense = zip(order, row_major([layout.shape[axis] for axis in order]), strict=True)
    return order if all(layout.shape[axis] == 1 or layout.strides[axis] == stride for axis, stride in dense) else None
