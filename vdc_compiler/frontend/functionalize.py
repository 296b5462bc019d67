"""Replaces the writes of an ATen graph with new values, where they go to a tensor or to slices of one.

`torch.func.functionalize` would specialize symbolic sizes.
"""

import operator
from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from .aliasing import mutates

aten = torch.ops.aten

_SCATTERS: dict[Any, OpOverload] = {
    aten.select.int: aten.select_scatter.default,
    aten.slice.Tensor: aten.slice_scatter.default,
}


def functionalize(graph: fx.Graph) -> bool:
    """An input's last value is copied back at the end. False if it cannot be done, which leaves the graph spoilt."""
    values = _Values(graph)
    if not all(map(values.replace_write, list(filter(mutates, graph.nodes)))):
        return False
    with graph.inserting_before(graph.output_node()):
        for placeholder in graph.find_nodes(op="placeholder"):
            if last := values.of_inputs.get(placeholder):
                copy = graph.call_function(aten.copy_.default, (placeholder, last))
                copy.meta = last.meta | {"val": placeholder.meta["val"]}
    return True


class _Values:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._order = graph, {node: number for number, node in enumerate(graph.nodes)}
        self.of_inputs: dict[fx.Node, fx.Node] = {}  # the last value of each that is written
        self._aliases = defaultdict[UntypedStorage, list[fx.Node]](list)
        for node in graph.nodes:
            for value in tree_leaves(node.meta.get("val")):
                if isinstance(value, Tensor) and value.layout == torch.strided:
                    self._aliases[value.untyped_storage()].append(node)

    def replace_write(self, write: fx.Node) -> bool:
        """Scatters its result into the tensor that was sliced, and takes that tensor's views again from there."""
        slices, whole = list[fx.Node](), (target := write.all_input_nodes[0])
        while whole.target in _SCATTERS:
            slices, whole = [*slices, whole], whole.all_input_nodes[0]
        if _repeats_elements(whole.meta["val"]) or (result := _as_a_new_value(write, bool(slices))) is None:
            return False
        same, now = self._aliases[write.meta["val"].untyped_storage()], self._order[write]
        earlier = dict.fromkeys(alias for alias in same if self._order[alias] <= now)
        uses = ((alias, user) for alias in earlier for user in alias.users if self._order[user] > now)
        stale = [(alias, user, target if alias is write else alias) for alias, user in uses]
        if not (all(_is_view_of(view, whole) for *_, view in stale) and self._may_write(whole, same)):
            return False

        (write.target, write.meta["val"]), last = result, write

        def appended(op: Any, base: fx.Node, args: Any, kwargs: Any, meta: dict[str, Any]) -> fx.Node:
            nonlocal last
            with self._graph.inserting_after(last):
                last = self._graph.call_function(op, (base, *args), kwargs)
            last.meta, self._order[last] = dict(meta), now
            same.append(last)
            return last

        for part in slices:
            base = part.all_input_nodes[0]
            appended(_SCATTERS[part.target], base, (last, *part.args[1:]), {}, write.meta | {"val": base.meta["val"]})
        new = last

        @cache
        def renewed(view: fx.Node) -> fx.Node:
            if view is whole:
                return new
            return appended(view.target, renewed(view.all_input_nodes[0]), view.args[1:], view.kwargs, view.meta)

        for alias, user, view in stale:
            user.replace_input_with(alias, renewed(view))
        if same[0].op == "placeholder":
            self.of_inputs[same[0]] = new
        return True

    def _may_write(self, whole: fx.Node, aliases: list[fx.Node]) -> bool:
        """An input may be written if no other input, and no result, shares its memory."""
        origin, output = aliases[0], self._graph.output_node()
        if origin.op == "call_function":
            return True
        is_shared = any(alias.op == "placeholder" for alias in aliases[1:]) or any(output in x.users for x in aliases)
        return origin.op == "placeholder" and whole is self.of_inputs.get(origin, origin) and not is_shared


def _repeats_elements(tensor: Any) -> bool:
    """Whether it may, as an expanded tensor does. A write to one of its slices then changes others."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return False
    strides, shape = ([n if isinstance(n, int) else n.node.hint for n in x] for x in (tensor.stride(), tensor.shape))
    if None in (*strides, *shape):
        return True
    span = 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride < span:
            return True
        span += (extent - 1) * stride
    return False


def _is_view_of(node: fx.Node, whole: fx.Node) -> bool:
    """`as_strided` does not count, since it may reach past its base."""
    while node is not whole:
        op = node.target
        is_view = isinstance(op, OpOverload) and op.is_view and "as_strided" not in op.name()
        if not (is_view or op is operator.getitem):
            return False
        node = node.all_input_nodes[0]
    return True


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
