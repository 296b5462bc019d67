"""Finds the states that are updated and read out column by column, as in linear attention and state-space layers.

Taken op by op, each sum over the state is a hop, and the new state is stored and then copied. No formula is assumed
here: any pointwise functions and any sums will do, if all sums run along one axis.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir.expr.digits import owning_terms
from ...ir.expr.index import Var, axes, flatten, unflatten, volume
from ...ir.expr.scalar import Buffer, Read, Reduce, Scalar, buffers, reads
from ...ir.expr.size import is_bounded, varies
from ...ir.expr.tree import Expr, rewrite, substitute
from ...ir.graph import Graph, Map, Node, Recurrence, Update, Write, live_nodes
from ...ir.loop import Loop
from ...ir.target import Target
from ..tiling.recurrence import can_tile
from .versions import input_of

Readers = Mapping[Buffer, Sequence[Node | Write]]


def find_recurrences(graph: Graph, target: Target) -> Graph:
    readers = defaultdict[Buffer, list[Node | Write]](list)
    for reader in (*graph.nodes, *graph.writes):
        for source in buffers(*reader.exprs):
            readers[source].append(reader)
    # These must be stored, or be over before another input is overwritten. So they cannot be absorbed.
    pinned = {*graph.outputs, *(buffer for node in graph.nodes if isinstance(node, Update) for buffer in node.after)}
    maps: dict[object, Map] = {node.result: node for node in graph.nodes if isinstance(node, Map)}
    # A state must be the business of one write alone.
    claims = Counter(write.target.buffer for write in graph.writes)
    claims.update(input_of(result) for node in graph.nodes for result in node.results if result.version)

    nodes, writes = graph.nodes, []
    for write in graph.writes:
        is_alone = claims[write.target.buffer] == 1
        found = _State(write, readers, maps, pinned).recurrence(target) if is_alone else None
        if found and (replaced := _in_place_of_readouts(nodes, found)):
            nodes = replaced
            claims.update(buffers(*found.exprs))  # it reads them, which `readers` does not know
        else:
            writes.append(write)
    if nodes is graph.nodes:
        return graph
    graph = replace(graph, writes=tuple(writes))
    return replace(graph, nodes=tuple(live_nodes(nodes, graph.needed)))


def _in_place_of_readouts(nodes: Sequence[Node], found: Recurrence) -> tuple[Node, ...] | None:
    """Maps that only the update needed may come later, and move up. Anything else might need a readout."""
    first = next(place for place, node in enumerate(nodes) if node.results[0] in found.results)
    later, needed, moved = list[Node](), set(buffers(*found.exprs)), list[Node]()
    for node in reversed(nodes[first:]):
        if not needed.isdisjoint(node.results):
            if not isinstance(node, Map):
                return None
            needed.update(buffers(*node.exprs))
            moved.append(node)
        elif node.results[0] not in found.results:
            later.append(node)
    return *nodes[:first], *reversed(moved), found, *reversed(later)


class _State:
    """An input that a write replaces, and the maps that depend on it."""

    def __init__(self, write: Write, readers: Readers, maps: Mapping[object, Map], pinned: set[Buffer]) -> None:
        self._write, self._readers, self._maps, self._pinned = write, readers, maps, pinned
        self._state, self._points = write.target.buffer, axes(write.source.shape)
        self._dependent = {node.result: node for node in self._reached(through_sums=True)}

    def _reached(self, through_sums: bool) -> list[Map]:
        found: dict[Buffer, Map] = {}
        for source in (sources := [self._state]):
            for node in self._readers.get(source, ()):
                if isinstance(node, Map) and node.result not in found:
                    found[node.result] = node
                    sources += [node.result] * (through_sums or not isinstance(node.value.element, Reduce))
        return list(found.values())

    def recurrence(self, target: Target) -> Recurrence | None:
        shape = self._write.source.shape
        sums = [node for node in self._reached(through_sums=False) if isinstance(node.value.element, Reduce)]
        if not sums or varies(*shape[1:]) or not is_bounded(self._state.size, *shape):
            return None
        matches = (self._along(axis, sums) for axis in self._points if can_tile(self._points, axis, target))
        return next(filter(None, matches), None)

    def _along(self, axis: Var, sums: Sequence[Map]) -> Recurrence | None:
        columns = tuple(point for point in self._points if point is not axis)
        shape, absorbed = [column.extent for column in columns], set[Buffer]()
        column = flatten(columns, shape)
        for node in sums:
            assert isinstance(node.value.element, Reduce)
            if node.value.element.var.extent != axis.extent or node.value.size != volume(shape):
                return None

        def inlined(read: Expr) -> Scalar | None:
            if not (isinstance(read, Read) and (node := self._maps.get(read.source))):
                return None
            value = node.value.at(*unflatten(read.offset, node.value.shape))
            if node.result not in self._dependent:  # if it is as large as the state, it must not be stored
                is_large = node.value.size == self._write.source.size and not isinstance(value, Reduce)
                return rewrite(value, inlined) if is_large and node.result not in self._pinned else None
            if isinstance(value, Reduce):
                if node not in sums or read.offset is not column:
                    return None
                value = Reduce(value.op, axis, substitute(value.body, {value.var: axis}))
            absorbed.add(node.result)
            return rewrite(value, inlined)

        new = rewrite(self._write.source.element, inlined)
        update = Loop(replace(self._state, version=1), self._points, self._write.offset, new)
        results = [node.result for node in sums if node.result not in absorbed]
        readouts = tuple(Loop(to, columns, column, rewrite(Read(to, column), inlined)) for to in results)
        found = Recurrence(update, readouts, self._state, axis, tuple(n.origin for n in sums), self._write.origin)
        return found if readouts and self._is_closed(found, absorbed - set(results)) else None

    def _is_closed(self, found: Recurrence, absorbed: set[Buffer]) -> bool:
        """Whether nothing else needs the old state, and each element is read only where it is written."""
        inside = {*absorbed, *found.results}
        for source in (self._state, *absorbed):
            for reader in self._readers.get(source, ()):
                if reader is not self._write and not (isinstance(reader, Map) and reader.result in inside):
                    return False
        if absorbed & self._pinned or not self._dependent.keys().isdisjoint(buffers(*found.exprs)):
            return False
        old = {read.offset for read in reads(*found.exprs) if read.source == self._state}
        terms = owning_terms([found.update.offset, *old], lambda atom: atom in self._points)
        is_owned = terms is not None and len(terms) == sum(point.extent != 1 for point in self._points)
        return is_owned and len(old) == 1 and self._state not in buffers(found.update.offset, *old)
