"""Divides an ATen graph into launches, around the ops that stay on ATen.

Each level (`levels.py`) is a launch, then ATen ops. A view belongs to no level: it is an index map in each launch that
reads it, and a real view for ATen and for the caller.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..cpython import compiler_work
from ..ir.errors import Origin
from ..ir.expr.scalar import Layout
from ..ir.graph import Graph
from .aliasing import mutates
from .collectives import base_of, is_collective, is_start, is_wait, start_of
from .levels import Needs, assign_levels, with_waits_deferred
from .lowering import CannotLower
from .sizes import Sizes
from .translate import Translator, is_constant, is_view, origin
from .trial import try_lowering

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
            if buffer := translator.buffer(node.all_input_nodes[0] if mutates(node) else node):
                holders[buffer.name] = node
        return holders

    @compiler_work
    def _translated(self, misaligned: Collection[int]) -> Translator:
        translator = Translator(self.sizes)
        for position, (node, layout) in enumerate(zip(self.input_nodes, self.inputs, strict=True)):
            translator.bind(node, layout, aligned=position not in misaligned)
        for node in self.nodes:
            translator.lower(node)
        return translator


class Partition:
    def __init__(self, module: fx.GraphModule, sizes: Sizes, may_fall_back: bool) -> None:
        """With `may_fall_back`, ops that a library runs faster are left to it."""
        self.module, self.sizes = module, sizes
        self._calls = [
            node
            for node in module.graph.nodes
            if node.op == "call_function" and not is_constant(node, sizes) and node.target is not _METADATA_CHECK
        ]
        self.device = _device(module)
        verdict = try_lowering(self._calls, module.graph.output_node(), sizes, self._check_storage, may_fall_back)
        self.on_aten = verdict.on_aten
        self._needs = self._find_needs()
        self.levels = self._beside_their_users(assign_levels(self._needs, self.on_aten), verdict.absorbed)
        self.collectives = tuple(origin(node) for node in self.on_aten if is_start(node))
        self.fallbacks = tuple(
            Fallback(origin(node), str(refusal))
            for node, refusal in self.on_aten.items()
            if node.target is not operator.getitem and not is_collective(node)
        )
        launched = {level for node, level in self.levels.items() if node not in self.on_aten}
        self.by_level = {level: self._segment(level) for level in sorted(launched)}

    @property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(self.by_level.values())

    @property
    def mutated(self) -> list[int]:
        """The positions of the graph's arguments that it writes to."""
        written = {base_of(node.all_input_nodes[0]) for node in self._calls if mutates(node)}
        return [place for place, node in enumerate(self.module.graph.find_nodes(op="placeholder")) if node in written]

    def _beside_their_users(self, levels: dict[fx.Node, int], absorbed: Collection[fx.Node]) -> dict[fx.Node, int]:
        """Moves absorbed ops into the launch of their first user. A pattern is found only within one launch."""
        users = defaultdict[fx.Node, list[fx.Node]](list)
        for node in reversed(list(self._needs)):
            if node in absorbed and users[node] and not any(user in self.on_aten for user in users[node]):
                levels[node] = min(levels[user] for user in users[node])
            for needed in self._needs[node]:
                users[needed].append(node)
        return levels

    def given_in_refusals(self, kind: type[CannotLower]) -> set[int]:
        """The given values of the sizes that vary in the ops that are on ATen for this kind of reason."""
        ops = (node for node, refusal in self.on_aten.items() if isinstance(refusal, kind) and not is_collective(node))
        examples = [other.meta.get("val") for node in ops for other in (node, *node.all_input_nodes)]
        return self.sizes.given_in_examples(examples)

    def _check_storage(self, node: fx.Node) -> None:
        """A launch sees a tensor only as elements at an address on its device. This refuses any that is more."""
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
        """Whether it reshapes a result that nothing else uses. The launch can as well give it in that shape."""
        if node.target is not aten._unsafe_view.default or any(user.op != "output" for user in node.users):
            return False
        base = node.all_input_nodes[0]
        return base.op == "call_function" and len(base.users) == 1 and not is_view(base) and base not in self.on_aten

    def source(self, node: fx.Node) -> fx.Node:
        """The node that holds the data behind a chain of index maps."""
        while self.is_index_map(node):
            node = node.all_input_nodes[0]
        return node

    def escapes(self, node: fx.Node, members: Collection[fx.Node]) -> bool:
        """Whether anything but these ops needs the node's data."""
        users = (user for user in node.users if user in self.levels or user.op == "output" or is_view(user))
        return any(self.escapes(user, members) if self.is_index_map(user) else user not in members for user in users)

    def between(self, level: int) -> list[fx.Node]:
        """The ops on ATen that follow the level's launch, in order."""
        return with_waits_deferred([node for node in self.on_aten if self.levels[node] == level], self._needs)

    def _find_needs(self) -> Needs:
        needs: dict[fx.Node, list[fx.Node]] = {}
        readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        waits: dict[fx.Node, fx.Node] = {}  # by what they wait for, which may also be read without going through them
        for node in self._calls:
            if self.is_index_map(node):
                continue
            bases = list(map(base_of, node.all_input_nodes))
            before = [*map(self.source, node.all_input_nodes), *(waits[base] for base in bases if base in waits)]
            if mutates(node):
                before += readers[bases[0]]
            needs[node] = [other for other in before if other in needs]
            if is_wait(node):
                waits[bases[0]] = node
                if start := start_of(node):  # a collective reads its inputs until it is over
                    bases += map(base_of, start.all_input_nodes)
            for base in bases:
                readers[base].append(node)
        return needs

    def _segment(self, level: int) -> Segment:
        members = {node: None for node, at in self.levels.items() if at == level and node not in self.on_aten}
        needed, read = dict(members), set[fx.Node]()
        for arg in (arg for node in members for arg in node.all_input_nodes if not is_constant(arg, self.sizes)):
            while self.is_index_map(arg):
                needed[arg] = None
                arg = arg.all_input_nodes[0]
            if arg not in members:
                read.add(arg)
        inputs = [node for node in self.module.graph.nodes if node in read]

        outputs = tuple(node for node in members if not mutates(node) and self.escapes(node, members))
        written = {node.args[0] for node in members if mutates(node)}
        return Segment(
            tuple(self.sizes.of(node.meta["val"]) for node in inputs),
            tuple(self.sizes.of(node.meta["val"]) for node in outputs),
            tuple(position for position, node in enumerate(inputs) if node in written),
            self.sizes,
            tuple(inputs),
            tuple(node for node in self._calls if node in needed),
            outputs,
        )


def _device(module: fx.GraphModule) -> torch.device:
    values = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
