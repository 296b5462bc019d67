"""Traces a plain graph for inference in one pass, in under a third of AOTAutograd's time, and to the same ATen graph.

It functionalizes only the writes that no other view can see.
`torch.func.functionalize` would specialize symbolic sizes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import has_effects
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from .aliasing import mutates, op_name

aten = torch.ops.aten

_SCATTERS: dict[Any, OpOverload] = {
    aten.select.int: aten.select_scatter.default,
    aten.slice.Tensor: aten.slice_scatter.default,
}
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
        if has_effect or not _functionalize(traced.graph):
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


def _functionalize(graph: fx.Graph) -> bool:
    """Replaces each write with a new value, and copies an input's last value back at the end. False if it cannot."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    aliases = defaultdict[UntypedStorage, list[fx.Node]](list)
    for node in graph.nodes:
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, Tensor) and value.layout == torch.strided:
                aliases[value.untyped_storage()].append(node)

    output, latest = graph.output_node(), dict[fx.Node, fx.Node]()  # the last value of each input that is written
    for write in list(filter(mutates, graph.nodes)):
        *slices, whole = _sliced_from(write)
        if (result := _as_a_new_value(write, bool(slices))) is None:
            return False
        origin, *others = same = aliases[write.meta["val"].untyped_storage()]
        later_users = [user for user in whole.users if order[user] > order[write]]
        stale = (alias for alias in same if alias is not whole and order[alias] < order[write])
        if any(order[user] > order[write] for alias in stale for user in alias.users):
            return False
        if origin.op != "call_function":
            is_shared = any(alias.op == "placeholder" or output in alias.users for alias in others)
            is_whole = origin.op == "placeholder" and whole is latest.get(origin, origin)
            if is_shared or output in origin.users or not is_whole:
                return False

        (write.target, write.meta["val"]), new = result, write
        for part in slices:
            with graph.inserting_after(new):
                new = graph.call_function(_SCATTERS[part.target], (part.args[0], new, *part.args[1:]))
            new.meta, order[new] = write.meta | {"val": part.all_input_nodes[0].meta["val"]}, order[write]
            same.append(new)
        for user in later_users:
            user.replace_input_with(whole, new)
        if origin.op == "placeholder":
            latest[origin] = new

    with graph.inserting_before(output):
        for placeholder in sorted(latest, key=order.__getitem__):
            copy = graph.call_function(aten.copy_.default, (placeholder, latest[placeholder]))
            copy.meta = latest[placeholder].meta | {"val": placeholder.meta["val"]}
    return True


def _sliced_from(write: fx.Node) -> list[fx.Node]:
    """The write's target, and what that is a slice of, for as long as the slices serve this write alone."""
    chain = write.all_input_nodes[:1]
    while not write.users and chain[-1].target in _SCATTERS and len(chain[-1].users) == 1:
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _as_a_new_value(write: fx.Node, is_slice: bool) -> tuple[OpOverload, Tensor] | None:
    """`add` for `add_`, and its result, if it takes the same arguments and can stand for the tensor that is written."""
    op = write.target
    assert isinstance(op, OpOverload)
    name = op._schema.name.removeprefix("aten::")
    pure = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name.endswith("_") else None
    old = write.meta.get("val")
    if pure is None or torch.Tag.inplace_view in op.tags or not isinstance(old, Tensor):
        return None
    if _parameters(pure) != _parameters(op):
        return None
    args, kwargs = fx.map_arg((write.args, write.kwargs), lambda node: node.meta["val"])
    new = pure(*args, **kwargs)
    layouts = (tuple(x.shape) if is_slice else (*x.shape, *x.stride(), x.storage_offset()) for x in (new, old))
    return (pure, new) if new.dtype == old.dtype and statically_known_true(sym_eq(*layouts)) else None


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]
