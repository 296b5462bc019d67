"""Traces a graph for inference in one pass, in under a third of AOTAutograd's time, and to the same ATen graph.

It functionalizes only the writes that no alias can see. `torch.func.functionalize` would specialize symbolic sizes.
"""

from collections import defaultdict

import torch
from torch import Tensor, UntypedStorage, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.traceback import preserve_node_meta
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from .aliasing import mutates

aten = torch.ops.aten


def trace_in_one_pass(module: fx.GraphModule) -> fx.GraphModule | None:
    """None for a graph that needs AOTAutograd: for a tensor subclass, a subgraph, or a write that an alias sees."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    fake_mode = next((example.fake_mode for example in examples if isinstance(example, FakeTensor)), None)
    has_subgraphs = any(isinstance(node.target, HigherOrderOperator) for node in module.graph.nodes)
    if fake_mode is None or has_subgraphs or any(map(is_traceable_wrapper_subclass, examples)):
        return None
    with fake_mode, enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad(), preserve_node_meta():
        traced = make_fx(lambda *args: fx.Interpreter(module).run(*args))(*examples)
        if not _functionalize(traced.graph):
            return None
    traced.graph.set_codegen(fx.CodeGen())  # takes its arguments as they come, with no tree to flatten
    traced.graph.eliminate_dead_code()
    return traced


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
        if (result := _as_a_new_value(write)) is None:
            return False
        origin, *others = same = aliases[write.meta["val"].untyped_storage()]
        if any(order[alias] < order[write] < order[user] for alias in same for user in alias.users):
            return False
        if origin.op != "call_function":
            is_shared = any(alias.op == "placeholder" or output in alias.users for alias in others)
            if origin.op != "placeholder" or is_shared or write.args[0] is not latest.get(origin, origin):
                return False
            latest[origin] = write
        write.target, write.meta["val"] = result

    with graph.inserting_before(output):
        for placeholder in sorted(latest, key=order.__getitem__):
            copy = graph.call_function(aten.copy_.default, (placeholder, latest[placeholder]))
            copy.meta = latest[placeholder].meta | {"val": placeholder.meta["val"]}
    return True


def _as_a_new_value(write: fx.Node) -> tuple[OpOverload, Tensor] | None:
    """`add` for `add_`, and its result, if it takes the same arguments and gives the same layout."""
    op = write.target
    assert isinstance(op, OpOverload)
    name = op._schema.name.removeprefix("aten::")
    pure = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name.endswith("_") else None
    if pure is None or torch.Tag.inplace_view in op.tags or _parameters(pure) != _parameters(op):
        return None
    args, kwargs = fx.map_arg((write.args, write.kwargs), lambda node: node.meta["val"])
    new, old = pure(*args, **kwargs), write.meta["val"]
    is_alike = statically_known_true(sym_eq(*((*x.shape, *x.stride(), x.storage_offset()) for x in (new, old))))
    return (pure, new) if is_alike and new.dtype == old.dtype else None


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]
