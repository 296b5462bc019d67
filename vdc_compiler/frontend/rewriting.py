"""What the rewrites of the ATen graph share."""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true


def example(node: Any) -> Any:
    return node.meta["val"]


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are, for any value of their symbols."""
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


class Caller:
    """Adds ops before a node, with its place in the user's code."""

    def __init__(self, before: fx.Node) -> None:
        self._before = before

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        graph = self._before.graph
        with graph.inserting_before(self._before):
            node = graph.call_function(op, args, kwargs)
        with example(self._before).fake_mode:
            value = op(*fx.node.map_arg(args, example), **kwargs)
        node.meta = {**self._before.meta, "val": value}
        return node


def replace_node(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    _erase_unused(old)


def _erase_unused(node: fx.Node) -> None:
    """And whatever only it has used."""
    if node.op == "call_function" and not (node.users or node._erased or node.is_impure()):
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)
