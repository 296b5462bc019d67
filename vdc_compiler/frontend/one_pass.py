"""Traces a plain graph for inference in one pass, in under a third of AOTAutograd's time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import has_effects
from torch._ops import HigherOrderOperator, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from .aliasing import op_name
from .functionalize import functionalize

aten = torch.ops.aten

_PLAIN_TYPES = Tensor, torch.nn.Parameter, int, torch.SymInt


def trace_in_one_pass(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule | None:
    """None for a graph that needs AOTAutograd."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    fake_mode = next((example.fake_mode for example in examples if isinstance(example, FakeTensor)), None)
    if fake_mode is None or not _is_plain(module.graph, inputs):
        return None
    with fake_mode, enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad(), preserve_node_meta():
        traced = make_fx(lambda *args: fx.Interpreter(module).run(*args))(*examples)
        has_effect = torch.is_grad_enabled() or any(has_effects(node.target) for node in traced.graph.nodes)
        if has_effect or not functionalize(traced.graph):
            return None
    traced.graph.set_codegen(fx.CodeGen())  # takes its arguments as they come, with no tree to flatten
    traced.graph.eliminate_dead_code()
    return traced


def as_traced_call(traced: fx.GraphModule, compiled: Callable[[list[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """What is left of AOTAutograd's wrappers for such a graph."""
    targets = {copy.args[0] for copy in traced.graph.find_nodes(op="call_function", target=aten.copy_.default)}
    written = [place for place, node in enumerate(traced.graph.find_nodes(op="placeholder")) if node in targets]

    def call(*args: Any) -> Sequence[Any]:
        if written:
            torch.autograd.graph.increment_version([args[place] for place in written])
        with torch._C._DisableAutocast():  # the graph holds its casts already
            return compiled(list(args))

    return call


def _is_plain(graph: fx.Graph, inputs: Sequence[Any]) -> bool:
    """No autograd, tensor subclass, subgraph, size that depends on data, or op that gives a tensor another layout."""
    if torch.is_grad_enabled() or any(type(value) not in _PLAIN_TYPES for value in inputs):
        return False
    return not any(
        isinstance(node.target, HigherOrderOperator) or node.meta.get("unbacked_bindings") or _may_change_layout(node)
        for node in graph.nodes
    )


def _may_change_layout(node: fx.Node) -> bool:
    """Dynamo's examples have been changed by it, so they are no longer those of the graph's start."""
    name = op_name(node) if node.op.startswith("call_") else ""
    packet = getattr(aten, name, None) if name.endswith("_") else None
    overloads = packet.overloads() if isinstance(packet, OpOverloadPacket) else ()
    return "out" in node.kwargs or any(torch.Tag.inplace_view in getattr(packet, each).tags for each in overloads)
