"""Inputs that share a storage. AOTAutograd handles only some of the ways in which they can, and this the rest."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ..ir.errors import LaunchError
from ..ir.expr.scalar import Layout

_IN_PLACE_OPERATORS = {operator.setitem} | {
    getattr(operator, f"i{name}")
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
}


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def op_name(node: fx.Node) -> str:
    """Of a method, a function or an op, without its overload."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]


def addresses(layout: Layout, start: int) -> np.ndarray:
    """An array at a tensor's addresses, for NumPy to reason about. Its elements are never read."""
    itemsize = layout.dtype.itemsize
    strides = tuple(stride * itemsize for stride in layout.strides)
    interface = {"data": (start, True), "shape": layout.shape, "strides": strides, "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))


def _sharing_a_storage(inputs: Sequence[Any]) -> list[list[int]]:
    groups: dict[int, list[int]] = defaultdict(list)
    for position, value in enumerate(inputs):
        if type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            groups[value.untyped_storage()._cdata].append(position)
    return [group for group in groups.values() if len(group) > 1]


def with_interleaved_inputs_apart(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The inputs to trace with. One that interleaves with others but shares no element gets a storage of its own.

    AOTAutograd would take keys and values that alternate in one pool to overlap, and fix their offsets in the graph.
    Each call checks that they still share no element.
    """
    examples, traced = (
        [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")],
        list(inputs),
    )
    for group in _sharing_a_storage(inputs):
        arrays = {position: _addresses_in_storage(inputs[position]) for position in group}
        for position, array in arrays.items():
            near = [other for at, other in arrays.items() if at != position and np.may_share_memory(array, other)]
            if near and not any(np.shares_memory(array, other) for other in near):
                traced[position] = _in_a_new_storage(examples[position])
    return traced


def _addresses_in_storage(tensor: Tensor) -> np.ndarray:
    start = 16 + tensor.element_size() * int(tensor.storage_offset())  # not from zero: NumPy refuses a null address
    return addresses(Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype), start)


def _in_a_new_storage(example: Any) -> Tensor:
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        size = example.untyped_storage().nbytes() // example.element_size()
        storage = torch.empty(size, dtype=example.dtype, device=example.device)
        return storage.as_strided(example.shape, example.stride(), example.storage_offset()).detach()


def with_same_overlaps(traced: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """AOTAutograd merges inputs that overlap and are written to, and never checks that they still overlap that way."""
    shared = _sharing_a_storage(examples)

    def places(args: Sequence[Any]) -> list[tuple[bool, int]]:
        return [
            (args[place].untyped_storage() is args[group[0]].untyped_storage(), args[place].storage_offset())
            for group in shared
            for place in group
        ]

    def call(*args: Any) -> Any:
        if places(args) != expected:
            raise LaunchError(
                "Some inputs of this call, which writes in place, shared memory when the function was compiled, and "
                "now lie otherwise. Nothing was written. Pass their common base, and slice it in the function."
            )
        return traced(*args)

    expected = places(examples)
    return call if shared else traced


def strides_outside_a_written_view(module: fx.GraphModule) -> bool:
    """Whether `as_strided` is called on a part of a storage that the graph writes to.

    Functionalization replaces a write with a copy of the part, which lacks the elements around it.
    """
    strided, written = set(), set()
    for node in module.graph.nodes:
        name = op_name(node)
        for tensor in traced_tensors(node.all_input_nodes[:1]):
            storage = tensor.untyped_storage()
            if name.startswith("as_strided") and not statically_known_true(_bytes(tensor) == storage.nbytes()):
                strided.add(storage)
            if name.endswith("_") or node.target in _IN_PLACE_OPERATORS:
                written.add(storage)
    return bool(strided & written)


def traced_tensors(nodes: Sequence[fx.Node]) -> list[Tensor]:
    """The ordinary tensors among the nodes' values, as Dynamo traced them."""
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return [value for value in values if isinstance(value, FakeTensor) and value.layout == torch.strided]


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
