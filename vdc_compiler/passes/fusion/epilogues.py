"""Groups the matmuls that share an input, and finds the pointwise work that can run where their sums are."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import networkx as nx

from ...ir.expr.scalar import UNARY_FUNCTIONS, Apply, Buffer, Reduce, buffers, reads
from ...ir.expr.size import Extent
from ...ir.expr.tree import walk
from ...ir.expr.view import View
from ...ir.graph import Map, Matmul, Node
from ...ir.instructions import MAX_OPERANDS
from .inline import MAX_SOURCES

_MAX_MAPS = 64  # in the epilogues of one group, which bounds the code that each of its SMs runs
_FUNCTION_BYTES = 4  # Every reader would compute an exponential, say, again. That is worth this much wider a result.


@dataclass(frozen=True)
class Epilogue:
    """Matmuls whose columns meet, and the maps that follow them on the same SM."""

    matmuls: tuple[Matmul, ...]
    maps: tuple[Map, ...]
    stored: tuple[Buffer, ...]  # the values that anything else needs


@dataclass
class _Group:
    matmuls: list[Matmul] = field(default_factory=list)
    maps: list[Map] = field(default_factory=list)


def find_epilogues(nodes: Sequence[Node], needed: Collection[Buffer]) -> list[list[Epilogue]]:
    """One list for each group of matmuls. `needed` is what something other than a node reads."""
    users: dict[Buffer, set[Buffer | None]] = defaultdict(set, {buffer: {None} for buffer in needed})
    for node in nodes:
        for source in buffers(*node.exprs):
            users[source].add(node.result if isinstance(node, Map) else None)
    return [[_with_least_stored(*branch, users) for branch in _branches(group)] for group in _groups(nodes)]


def _groups(nodes: Sequence[Node]) -> list[_Group]:
    """A value's date is the position of the latest stage that it needs. A group may use only older values."""
    groups: dict[int, _Group] = {}
    by_input: dict[object, int] = {}
    date: dict[Buffer, int] = {}
    outside: dict[Buffer, frozenset[Buffer]] = {}  # for each value in a group, what it reads from elsewhere
    for position, node in enumerate(nodes):
        sources = buffers(*node.exprs)
        latest = max((date.get(source, -1) for source in sources), default=-1)
        date |= dict.fromkeys(node.results, latest if isinstance(node, Map) else position)
        if isinstance(node, Matmul):
            if by_input.get(key := node.kind, -1) <= latest:
                by_input[key] = position
            date[node.result] = by_input[key]
            groups.setdefault(by_input[key], _Group()).matmuls.append(node)
            outside[node.result] = frozenset()
        elif isinstance(node, Map) and latest in groups and len(groups[latest].maps) < _MAX_MAPS:
            inner = {source for source in sources if date.get(source) == latest}
            if inner <= outside.keys() and _is_pointwise_in(node, inner):
                others = frozenset(set(sources) - inner).union(*(outside[source] for source in inner))
                if sum(MAX_SOURCES if other in date else 1 for other in others) < MAX_OPERANDS:
                    outside[node.result] = others
                    groups[latest].maps.append(node)
    return list(groups.values())


def _is_pointwise_in(node: Map, sources: Collection[Buffer]) -> bool:
    """It must read all of each. Where a size that varies cuts a source short, their padded sizes are still equal."""
    shape, element = node.value.shape, node.value.element
    whole = (View(shape, read).buffer for read in reads(element) if read.source in sources)
    return not isinstance(element, Reduce) and all(whole)


def _branches(group: _Group) -> list[tuple[list[Matmul], list[Map]]]:
    links = nx.Graph()
    links.add_nodes_from(matmul.result for matmul in group.matmuls)
    for node in group.maps:
        links.add_edges_from([(node.result, source) for source in buffers(*node.exprs) if source in links])
    return [
        (
            [node for node in group.matmuls if node.result in linked],
            [node for node in group.maps if node.result in linked],
        )
        for linked in nx.connected_components(links)
    ]


def _with_least_stored(matmuls: list[Matmul], maps: list[Map], users: dict[Buffer, set[Buffer | None]]) -> Epilogue:
    """Ends the epilogue where the fewest bytes and functions leave the SM, and among such places at the last."""

    def ending_after(count: int) -> Epilogue:
        inside = [node.result for node in matmuls] + [node.result for node in maps[:count]]
        stored = tuple(buffer for buffer in inside if not users[buffer] <= set(inside))
        return Epilogue(tuple(matmuls), tuple(maps[:count]), stored)

    def cost(epilogue: Epilogue) -> Extent:
        left_out = sum(node.result.size * _functions_in(node) for node in maps[len(epilogue.maps) :])
        return sum(buffer.size_bytes for buffer in epilogue.stored) + _FUNCTION_BYTES * left_out

    return min(map(ending_after, range(len(maps), -1, -1)), key=cost)


def _functions_in(node: Map) -> int:
    return sum(isinstance(expr, Apply) and expr.op in UNARY_FUNCTIONS for expr in walk(node.value.element))
