"""Cuts an ATen graph into launches, around the ops that stay on ATen.

Work proceeds in levels: a level's launch, then its ATen ops. Each op takes the first level that has its inputs, so
launches are as few as the dependencies allow. A view belongs to no level: it is an index map in each launch that reads
it, and a real view for ATen and for the caller.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..ir.errors import Origin
from ..ir.graph import Graph
from ..ir.scalar import Layout
from ..ir.target import MAX_WIDE_ROWS
from .lowering import CannotLower, RowsVary
from .sizes import Sizes
from .translate import Translator, is_constant, is_view, origin

aten = torch.ops.aten

_METADATA_CHECK = aten._assert_tensor_metadata.default  # tracing has made it already
# The results of these keep their base's storage, whole.
_KEEP_STORAGE = (
    aten.copy.default,
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
)


@dataclass(frozen=True)
class Fallback:
    origin: Origin
    reason: str


@dataclass(frozen=True)
class Segment:
    """The ops of one launch."""

    inputs: tuple[Layout, ...]  # as traced
    outputs: tuple[Layout, ...]
    mutated: tuple[int, ...]
    sizes: Sizes
    input_nodes: tuple[fx.Node, ...]
    nodes: tuple[fx.Node, ...]
    output_nodes: tuple[fx.Node, ...]

    def lower(self, misaligned: Collection[int]) -> Graph:
        return self._translated(misaligned).graph(list(zip(self.output_nodes, self.outputs, strict=True)))

    def holders(self) -> dict[str, fx.Node]:
        """By a buffer's name, the first op whose result it is, or else the one that writes to it."""
        translator = self._translated(())
        holders = {}
        for node in reversed([node for node in self.nodes if not is_view(node)]):
            if buffer := translator.buffer(node.all_input_nodes[0] if _mutates(node) else node):
                holders[buffer.name] = node
        return holders

    def _translated(self, misaligned: Collection[int]) -> Translator:
        translator = Translator(self.sizes)
        for position, (node, layout) in enumerate(zip(self.input_nodes, self.inputs, strict=True)):
            translator.bind(node, layout, aligned=position not in misaligned)
        for node in self.nodes:
            translator.lower(node)
        return translator


class Partition:
    def __init__(self, module: fx.GraphModule, sizes: Sizes, hands_off: bool) -> None:
        """With `hands_off`, ops that a library runs faster are left to it."""
        self.module, self.sizes = module, sizes
        self._calls = [
            node
            for node in module.graph.nodes
            if node.op == "call_function" and not is_constant(node, sizes) and node.target is not _METADATA_CHECK
        ]
        self.device = _device(module)
        self.on_aten = self._try_lowering(hands_off)
        self.worth_pinning = self._worth_pinning(hands_off)
        self.levels = self._assign_levels()
        self.fallbacks = tuple(
            Fallback(origin(node), str(refusal))
            for node, refusal in self.on_aten.items()
            if node.target is not operator.getitem
        )
        launched = {level for node, level in self.levels.items() if node not in self.on_aten}
        self.by_level = {level: self._segment(level) for level in sorted(launched)}

    @property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(self.by_level.values())

    @property
    def mutated(self) -> list[int]:
        """Of the graph's arguments."""
        written = {_base(node.all_input_nodes[0]) for node in self._calls if _mutates(node)}
        return [place for place, node in enumerate(self.module.graph.find_nodes(op="placeholder")) if node in written]

    def _try_lowering(self, hands_off: bool) -> dict[fx.Node, CannotLower]:
        translator, on_aten = Translator(self.sizes, hands_off), dict[fx.Node, CannotLower]()
        aliased = set()  # inputs that ATen takes a view of: a launch could not tell that the two share memory
        for node in self._calls:
            try:
                self._check_storage(node)
                if node.target is operator.getitem and node.args[0] in on_aten:
                    raise CannotLower
                if node.target is aten.copy_.default and node.args[0] in aliased:
                    raise CannotLower("it writes to a tensor that an op on ATen has a view of")
                translator.lower(node)
            except CannotLower as refusal:
                on_aten[node] = refusal.with_traceback(None)
                if is_view(node):
                    aliased.add(_base(node))
        return on_aten

    def _worth_pinning(self, hands_off: bool) -> set[int]:
        """The given values that deserve a plan of their own: a batch size does, but not each length of a prompt."""
        rows = [refusal for refusal in self.on_aten.values() if isinstance(refusal, RowsVary)]
        values = self.sizes.behind_sizes(extent for refusal in rows for extent in refusal.extents)
        if hands_off:
            return set() if any(own.is_prompt for own in rows) or max(values, default=0) > MAX_WIDE_ROWS else values
        refused = [other.meta.get("val") for node in self.on_aten for other in (node, *node.all_input_nodes)]
        return values or self.sizes.behind_examples(refused)

    def _check_storage(self, node: fx.Node) -> None:
        """A launch sees a tensor as elements at an address, and no more."""
        for value in tree_leaves([other.meta.get("val") for other in (node, *node.all_input_nodes)]):
            if isinstance(value, torch.Tensor) and value.device != self.device:
                raise CannotLower(
                    f"it has a tensor on {value.device} (move that to {self.device}, where the launch is)"
                )
            if isinstance(value, torch.Tensor) and (value.is_neg() or value.is_conj()):
                raise CannotLower("it has a tensor that is negated or conjugated lazily")
        if node.target in _KEEP_STORAGE and any("as_strided" in str(user.target) for user in node.users):
            raise CannotLower("`as_strided` may read the storage around its result")

    def is_index_map(self, node: fx.Node) -> bool:
        return is_view(node) and node not in self.on_aten and not self._is_last_reshape(node)

    def _is_last_reshape(self, node: fx.Node) -> bool:
        """Of a launch's result that nothing else sees. The launch can as well give it in that shape."""
        if node.target is not aten._unsafe_view.default or any(user.op != "output" for user in node.users):
            return False
        base = node.all_input_nodes[0]
        return base.op == "call_function" and len(base.users) == 1 and not is_view(base) and base not in self.on_aten

    def source(self, node: fx.Node) -> fx.Node:
        """The node that holds the data behind a chain of index maps."""
        while self.is_index_map(node):
            node = node.all_input_nodes[0]
        return node

    def escapes(self, node: fx.Node, own: Collection[fx.Node]) -> bool:
        """Whether anything but these ops needs the node's data."""
        users = (user for user in node.users if user in self.levels or user.op == "output" or is_view(user))
        return any(self.escapes(user, own) if self.is_index_map(user) else user not in own for user in users)

    def _assign_levels(self) -> dict[fx.Node, int]:
        levels: dict[fx.Node, int] = {}
        readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        latest_aten = 0  # ATen's ops keep their order, which random numbers depend on
        for node in self._calls:
            if self.is_index_map(node):
                continue
            before = [self.source(arg) for arg in node.all_input_nodes]
            if _mutates(node):
                before += readers[_base(node.all_input_nodes[0])]
            before = [other for other in before if other in levels]
            if node in self.on_aten:
                levels[node] = latest_aten = max([latest_aten, *(levels[other] for other in before)])
            else:
                levels[node] = max((levels[other] + (other in self.on_aten) for other in before), default=0)
            for arg in node.all_input_nodes:
                readers[_base(arg)].append(node)
        return levels

    def _segment(self, level: int) -> Segment:
        own = {node: None for node, at in self.levels.items() if at == level and node not in self.on_aten}
        needed, read = dict(own), set[fx.Node]()
        for arg in (arg for node in own for arg in node.all_input_nodes if not is_constant(arg, self.sizes)):
            while self.is_index_map(arg):
                needed[arg] = None
                arg = arg.all_input_nodes[0]
            if arg not in own:
                read.add(arg)
        inputs = [node for node in self.module.graph.nodes if node in read]

        outputs = tuple(node for node in own if not _mutates(node) and self.escapes(node, own))
        written = {node.args[0] for node in own if _mutates(node)}
        return Segment(
            tuple(self.sizes.of(node.meta["val"]) for node in inputs),
            tuple(self.sizes.of(node.meta["val"]) for node in outputs),
            tuple(position for position, node in enumerate(inputs) if node in written),
            self.sizes,
            tuple(inputs),
            tuple(node for node in self._calls if node in needed),
            outputs,
        )


def _base(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _device(module: fx.GraphModule) -> torch.device:
    values = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
