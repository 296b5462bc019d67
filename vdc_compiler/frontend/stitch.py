"""Joins a partition's launches, and the ops between them, into one function."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..ir.errors import LaunchError
from .capture import Boxed
from .partition import Partition, Segment
from .sizes import Layout
from .translate import is_constant

Launch = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
Compiler = Callable[[fx.GraphModule], Callable[..., Sequence[Any]]]


def stitch(partition: Partition, launcher: Callable[[Segment], Launch], compiler: Compiler | None) -> Boxed:
    """A function of the list of the graph's arguments. What is not launched goes to `compiler`, or else to ATen."""
    stitched = _Stitched(partition)
    for level in sorted(set(partition.levels.values())):
        if segment := partition.by_level.get(level):
            stitched.call(launcher(segment), [stitched.inputs(segment)], segment.output_nodes)
        between = [node for node in partition.on_aten if partition.levels[node] == level]
        if between and compiler:
            module, inputs, outputs = _extracted(partition, between)
            stitched.call(compiler(module), list(map(stitched.value, inputs)), outputs)
        else:
            for node in between:
                stitched.value(node)
    stitched.graph.output(fx.node.map_arg(partition.module.graph.output_node().args[0], stitched.value))
    return fx.GraphModule(partition.module, stitched.graph).forward


class _Stitched:
    def __init__(self, partition: Partition) -> None:
        self.graph, self._partition = fx.Graph(), partition
        self._arguments = self.graph.placeholder("arguments")
        self._places = {node: place for place, node in enumerate(partition.module.graph.find_nodes(op="placeholder"))}
        self._values: dict[fx.Node, Any] = {}

    def value(self, node: fx.Node) -> Any:
        """Views and constants are made where they are first needed."""
        if node in self._places:
            return self.graph.call_function(operator.getitem, (self._arguments, self._places[node]))
        if node.target is torch.ops.aten.copy_.default and node not in self._partition.on_aten:
            return self.value(node.all_input_nodes[0])  # only the graph's outputs refer to it
        if node not in self._values:
            known = node.op == "call_function" and is_constant(node, self._partition.sizes)
            self._values[node] = self._constant(node.meta["val"]) if known else self.graph.node_copy(node, self.value)
        return self._values[node]

    def _constant(self, example: Any) -> Any:
        known = self._partition.sizes.concrete(example)
        if not isinstance(known, Layout):
            return known
        return self.graph.call_function(torch.empty, (known.shape,), {"dtype": known.dtype, "device": example.device})

    def inputs(self, segment: Segment) -> Any:
        if segment.input_nodes == tuple(self._places):  # hundreds, and a line of Python for each would show
            return self._arguments
        own = list(map(self.value, segment.input_nodes))
        for position in segment.unguarded:
            traced = segment.inputs[position]
            own[position] = self.graph.call_function(_as_traced, (own[position], traced.shape, traced.dtype))
        return tuple(own)

    def call(self, function: Callable[..., Sequence[Any]], args: Sequence[Any], outputs: Sequence[fx.Node]) -> None:
        call = self.graph.call_function(function, tuple(args), name="call")
        for position, node in enumerate(outputs):
            self._values[node] = self.graph.call_function(operator.getitem, (call, position))


def _extracted(partition: Partition, nodes: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """These ops and the views between them as a module, with the nodes that it takes and gives."""
    own = set(nodes)
    inside = [node for node in partition.module.graph.nodes if partition.source(node) in own]
    inputs = list(
        dict.fromkeys(arg for node in inside for arg in node.all_input_nodes if partition.source(arg) not in own)
    )
    graph = fx.Graph()
    values = {node: graph.placeholder(node.name) for node in inputs}

    def value(node: fx.Node) -> fx.Node:
        if node not in values:
            values[node] = graph.node_copy(node, value)
        return values[node]

    def escapes(node: fx.Node) -> bool:
        return any(escapes(user) if partition.is_index_map(user) else user not in own for user in node.users)

    for node in nodes:
        value(node)
    outputs = list(filter(escapes, nodes))
    graph.output(tuple(map(value, outputs)))
    return fx.GraphModule(partition.module, graph), inputs, outputs


def _as_traced(result: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An op may not give what its shape function promised, and a launch would read the promised bytes."""
    if result.shape != shape:
        raise LaunchError(
            f"An op on ATen gave a tensor of shape {list(result.shape)}, where tracing gave {list(shape)}. "
            "If it is a custom op, correct its `register_fake` function."
        )
    return result.resolve_conj().resolve_neg().to(dtype)
