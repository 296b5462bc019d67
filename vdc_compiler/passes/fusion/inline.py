"""Recomputes cheap values inside their consumers. Whatever is not worth recomputing is stored."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ...ir.builder import REDUCED
from ...ir.expr.index import Checked, Division, Index, axes, padded, unflatten, volume
from ...ir.expr.scalar import Buffer, Local, Read, Reduce, Scalar, buffers, reads
from ...ir.expr.size import Extent, capacity, typical
from ...ir.expr.tree import E, Expr, rewrite, walk
from ...ir.expr.view import View
from ...ir.graph import Map, Node
from ...ir.loop import gathers_along
from ..tiling.reductions import by_group, is_short, reduces

MAX_SOURCES = 8
"""The buffers that one inlined value may read."""

_MAX_OPERATIONS = 128  # of one inlined value
_MAX_READERS = 8  # A value that more nodes read, such as a rotary table, is worth a stage of its own.
_MAX_REDUCTION_RESULTS = 1024  # An inlined reduction keeps its results in the arena,
_MAX_REDUCTION_WORK = 1 << 18  # and every SM may have to compute all of its terms.
_MAX_GATHERS = 64  # A gathered value that a reduction reads this often is stored instead.
_MAX_PAIR_OPERATIONS = 4  # So is one of more operations, if it reads its elements in pairs.
_BROADCAST, _MAX_BROADCAST_OPERATIONS = 1 << 15, 16  # So is a costly one that a map repeats this often.
_LARGE_ELEMENTS = 1 << 15
_MAX_SHUFFLED = 8192  # elements, that an SM copies to its arena and gathers from there


class _Reader(NamedTuple):
    forced: frozenset[Buffer]  # inlined even if they are stored
    depth: int
    takes_whole_rows: bool  # if so, a work item has every element of a group that shares a reduction


class Inliner:
    def __init__(self, nodes: Sequence[Node], stored: Iterable[Buffer], in_epilogues: Collection[Buffer]) -> None:
        """Whether a map in an epilogue is stored has been decided already."""
        self.stored = set(stored)
        self._kept: set[Buffer] = set()  # stored for later stages, and recomputed by those that would wait for that
        self._maps: dict[object, Map] = {node.result: node for node in nodes if isinstance(node, Map)}
        self._expanded: dict[tuple[Expr, _Reader], Expr] = {}
        self._costs: dict[object, tuple[int, frozenset[object]]] = {}
        self._depths: dict[object, int] = {}  # the most stages that precede a value, not counting maps
        readers = self._readers = Counter(source for node in nodes for source in buffers(*node.exprs))
        for node in nodes:
            self._depths |= dict.fromkeys(node.results, self._depth(*node.exprs) + (not isinstance(node, Map)))
            if isinstance(node, Map) and node.result not in in_epilogues:
                if readers[node.result] > _MAX_READERS:
                    self.stored.add(node.result)
                self._keep_earlier_values(node)
                self._store_broadcast(node)
                self._store_terms(node)
                self._costs[node.result] = self.lighten(node.value.element)

    def _depth(self, *exprs: Expr) -> int:
        return max((self._depths.get(source, 0) for source in buffers(*exprs)), default=0)

    def _keep_earlier_values(self, node: Map) -> None:
        """Ends a chain such as a residual stream to which norms are added, at the links where that costs no hop."""
        for source in buffers(node.value.element):
            if self._depths.get(source, 0) < self._depths[node.result] and self._takes_a_reduction(source):
                self._kept.add(source)

    def _takes_a_reduction(self, source: Buffer) -> bool:
        """Among the maps of its own depth."""
        depth, left, seen = self._depths.get(source), [source], {source}
        for value in left:
            if value in self._costs and value not in self.stored and self._depths[value] == depth:
                if isinstance(element := self._maps[value].value.element, Reduce):
                    return True
                left += (new := [inner for inner in buffers(element) if inner not in seen])
                seen.update(new)
        return False

    def _is_read_from_memory(self, source: object, depth: int) -> bool:
        return source in self.stored or (source in self._kept and self._depths[source] < depth)

    def _store_broadcast(self, node: Map) -> None:
        """Stores a few costly values that every SM of a large map would otherwise compute again."""
        for source in buffers(node.value.element):
            if (
                typical(node.value.size) >= _BROADCAST * source.size
                and self._cost(source, self._depths[node.result])[0] > _MAX_BROADCAST_OPERATIONS
            ):
                self.stored.add(source)

    def _store_terms(self, node: Map) -> None:
        """Stores what a reduction must not inline: other reductions, and what it would repeat many times.

        That is a gather, or a value whose elements it takes in pairs, as a sort does its keys.
        """
        if not isinstance(element := node.value.element, Reduce):
            return
        paired = {read.source for read in reads(element) if element.var not in read.offset.free}
        for read in reads(element):
            if (inner := self._maps.get(read.source)) and element.var in read.offset.free:
                repeated = typical(node.value.size * element.var.extent) >= _MAX_GATHERS * typical(inner.value.size)
                gathers = any(isinstance(expr, Checked) for expr in walk(inner.value.element))
                is_costly_pair = read.source in paired and self._cost(read.source, 0)[0] > _MAX_PAIR_OPERATIONS
                if isinstance(inner.value.element, Reduce) or (repeated and (gathers or is_costly_pair)):
                    self.stored.add(inner.result)

    def _cost(self, source: object, depth: int) -> tuple[int, frozenset[object]]:
        """The operations that a read of `source` turns into, and the buffers that they read."""
        if self._is_read_from_memory(source, depth) or source not in self._costs:
            return 0, frozenset([source])
        operations, sources = self._costs[source]
        return operations, sources or frozenset([source])

    def lighten(self, *exprs: Expr) -> tuple[int, frozenset[object]]:
        """Stores the heaviest values that these expressions read, until the rest is light enough to inline."""
        direct, depth = [read.source for read in reads(*exprs)], self._depth(*exprs)
        while True:
            costs = {source: self._cost(source, depth) for source in direct}
            operations = sum(map(_operations, walk(*exprs))) + sum(costs[source][0] for source in direct)
            sources = frozenset().union(*(sources for _, sources in costs.values()))
            # A hop after a matmul is worth a closer look, and so is storing a large value.
            if operations > _MAX_OPERATIONS and (depth or any(costs[x][0] and _is_large(x) for x in direct)):
                operations = sum(map(_operations, walk(*(self._inlined(expr, depth) for expr in exprs))))
            heaviest = max(direct, key=lambda source: costs[source][0], default=None)
            if (operations <= _MAX_OPERATIONS and len(sources) <= MAX_SOURCES) or not (heaviest and costs[heaviest][0]):
                return operations, sources
            self.stored.add(self._maps[heaviest].result)

    def _inlined(self, expr: Expr, depth: int) -> Expr:
        """As `expand` would give it, but deciding nothing. Equal parts are then one, and indices have cancelled."""

        @cache
        def rule(read: Expr) -> Expr | None:
            if not (isinstance(read, Read) and self._cost(read.source, depth)[0]):
                return None
            value = self._maps[read.source].value
            return rewrite(value.at(*unflatten(read.offset, value.shape)), rule)

        return rewrite(expr, rule)

    def expand(self, expr: E, forced: frozenset[Buffer] = frozenset(), takes_whole_rows: bool = False) -> E:
        """Inlines every map that is not stored, and the `forced` ones even if they are."""
        return self._expand(expr, _Reader(forced, self._depth(expr), takes_whole_rows))

    def _expand(self, expr: E, reader: _Reader) -> E:
        def rule(read: Expr) -> Expr | None:
            if not (isinstance(read, Read) and isinstance(read.source, Buffer)):
                return None
            if (key := (read, reader)) not in self._expanded:
                self._expanded[key] = self._read(read.source, self._expand(read.offset, reader), reader)
            return self._expanded[key]

        return rewrite(expr, rule)

    def view(self, view: View, takes_whole_rows: bool = False) -> View:
        return View(view.shape, self.expand(view.element, takes_whole_rows=takes_whole_rows))

    def store_reductions(self, *exprs: Expr, but: frozenset[Buffer] = frozenset()) -> None:
        """Stores the values that these expressions read, if recomputing them would take a reduction."""
        for read in reads(*exprs):
            recomputed = read.source in self._costs and not self.short_sums(read.source.size, read) & but
            if recomputed and reduces(self.expand(read, takes_whole_rows=True)):
                self.stored.add(self._before_copies(self._maps[read.source]).result)
                self._expanded.clear()

    def _before_copies(self, node: Map) -> Map:
        """A copy may have merged the axis of a norm with others, and then needs its sums from a further stage."""
        while isinstance(read := node.value.element, Read) and read.source in self._costs and not buffers(read.offset):
            if read.source.size != node.result.size or read.source in self.stored:
                break
            node = self._maps[read.source]
        return node

    def store_costly(self, expr: Expr, max_operations: float) -> None:
        """Stores the values that the expression reads, if recomputing one would take more operations than that."""
        depth = self._depth(expr)
        for read in (read for read in reads(expr) if self._cost(read.source, depth)[0] > max_operations):
            if sum(map(_operations, walk(self._inlined(read, depth)))) > max_operations:
                self.stored.add(self._maps[read.source].result)
                self._expanded.clear()

    def store_shuffles(self, x: View) -> None:
        """Stores a gather along long rows, for which every SM would read each element of them on its own.

        One that follows a norm finds its row in the arena.
        """
        if capacity(x.size) <= _MAX_SHUFFLED:
            return
        for read in (read for read in reads(x.element) if read.source in self._costs):
            value = self.expand(read, takes_whole_rows=True)
            if gathers_along(value, axes(x.shape)[-1]) and not reduces(value):
                self.stored.add(self._maps[read.source].result)
                self._expanded.clear()

    def short_sums(self, points: Extent, *exprs: Expr) -> frozenset[Buffer]:
        """The short reductions that only these expressions need, one for each point, such as a matmul of low rank."""
        found: set[Buffer] = set()
        for read in reads(*exprs):
            node = self._maps[read.source] if read.source in self._costs else None
            if not node or node.result in self.stored or self._readers[node.result] > 1:
                continue
            if not volume(var.extent for var in read.offset.free) == node.result.size == points:
                continue
            if not isinstance(element := node.value.element, Reduce):
                found |= self.short_sums(points, element)
            elif is_short(element):
                found.add(node.result)
        return frozenset(found)

    def _read(self, source: Buffer, offset: Index, reader: _Reader) -> Scalar:
        node, is_forced = self._maps.get(source), source in reader.forced
        position = by_group(offset)[0] if reader.takes_whole_rows else offset
        if node and not is_forced and not _is_recomputable(node, position):
            self.stored.add(source)
        if node is None or (self._is_read_from_memory(source, reader.depth) and not is_forced):
            return Read(source, offset)
        return self._expand(node.value.at(*unflatten(offset, node.value.shape)), reader)


def _is_large(source: Buffer | Local) -> bool:
    if not isinstance(source, Buffer):
        return False
    return typical(volume(source.layout.shape) if source.layout else source.size) >= _LARGE_ELEMENTS


def _operations(expr: Expr) -> int:
    """A division counts as eight, because NVRTC's time explodes on a long chain of them."""
    return 8 if isinstance(expr, Division) else isinstance(expr, Scalar)


def _is_recomputable(node: Map, offset: Index) -> bool:
    """An inlined reduction is computed once for each value of the variables that its position depends on."""
    element, results = node.value.element, capacity(node.result.size)
    if not isinstance(element, Reduce):
        return True
    small = results <= _MAX_REDUCTION_RESULTS and results * capacity(element.var.extent) <= _MAX_REDUCTION_WORK
    points = volume(padded([var.extent for var in offset.free]))
    return small and points <= results and all(var.name != REDUCED for var in offset.free)
