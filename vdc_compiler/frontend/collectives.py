"""`torch.distributed`'s collectives, as tracing gives them: an op that starts one, and a wait for each result.

They are known by name, because a build of torch without `torch.distributed` has no such ops.
"""

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .translate import is_view

_NAMESPACES = ("_c10d_functional", "_dtensor")


def is_collective(node: fx.Node) -> bool:
    """Whether it is any part of one: the start, one of the start's results, or a wait."""
    if node.target is operator.getitem:
        return is_collective(node.all_input_nodes[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in _NAMESPACES


def is_wait(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.name() == "_c10d_functional::wait_tensor"


def is_start(node: fx.Node) -> bool:
    return is_collective(node) and node.target is not operator.getitem and not is_wait(node)


def start_of(wait: fx.Node) -> fx.Node | None:
    """There is none if the collective began before the graph did."""
    node = wait.all_input_nodes[0]
    while is_view(node) or (is_collective(node) and not is_start(node)):
        node = node.all_input_nodes[0]
    return node if is_start(node) else None


def drop_copies_of_results(module: fx.GraphModule) -> None:
    """A collective that works in place is traced as one that does not, and a copy, which could cost a launch."""
    copies = [own for own in module.graph.nodes if own.target is torch.ops.aten.copy.default and _is_needless(own)]
    for copy in copies:
        copy.replace_all_uses_with(copy.all_input_nodes[-1])
    if copies:
        module.graph.eliminate_dead_code()
        module.recompile()


def _is_needless(copy: fx.Node) -> bool:
    source = copy.all_input_nodes[-1]
    if not is_wait(source):
        return False
    result = source.all_input_nodes[0]
    if not is_collective(result) or is_wait(result) or len(source.users) + len(result.users) > 2:
        return False  # something else may see the result's memory
    tensors = copy.meta["val"], source.meta["val"]
    kinds = {(own.dtype, own.device, own.dim()) for own in tensors}
    memories = [(*own.shape, *own.stride(), own.storage_offset(), own.untyped_storage().nbytes()) for own in tensors]
    return len(kinds) == 1 and statically_known_true(sym_eq(*memories))
