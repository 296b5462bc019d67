"""Results that are views of an input, in a graph whose sizes vary.

AOTAutograd takes such a view again with the offset that it has in the graph. After a write, that is an offset into the
input's new value, so a slice of a larger tensor would show the wrong elements. Dynamo knows where the view lies.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .aliasing import traced_tensors


def with_views_in_place(traced: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """`traced` is what AOTAutograd has made of Dynamo's `module`."""
    inputs = module.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("example_value") for node in inputs]
    symbols = {x.node.expr: place for place, x in enumerate(examples) if isinstance(x, torch.SymInt)}
    views = {}
    for place, result in enumerate(list[Any](*module.graph.output_node().args) if symbols else ()):
        if base := _viewed_input(result):
            view, whole = traced_tensors([result, base])
            layout = view.storage_offset() - whole.storage_offset(), *view.shape, *view.stride()
            sizes = [n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in layout]
            if all(size.free_symbols <= symbols.keys() for size in sizes):
                views[place] = inputs.index(base), sizes

    def call(*args: Any) -> list[Any]:
        results, values = list(traced(*args)), {symbol: args[place] for symbol, place in symbols.items()}
        for place, (base, sizes) in views.items():
            results[place] = _view_of(args[base], sizes, values)
        return results

    return call if views else traced


def _view_of(whole: Tensor, sizes: list[sympy.Expr], values: dict[sympy.Symbol, int]) -> Tensor:
    offset, *axes = (sympy_interp(PythonReferenceAnalysis, values, size) for size in sizes)
    return whole.as_strided(axes[: len(axes) // 2], axes[len(axes) // 2 :], whole.storage_offset() + offset)


def _viewed_input(result: Any) -> fx.Node | None:
    node = result
    while isinstance(node, fx.Node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    if not isinstance(node, fx.Node) or node.op != "placeholder":
        return None
    match traced_tensors([result, node]):
        case [view, whole] if view is not whole and view.untyped_storage() is whole.untyped_storage():
            is_plain = view.dtype == whole.dtype and not (view.requires_grad or view.is_conj() or view.is_neg())
            return node if is_plain else None
    return None
