"""Finds the states that are updated and read out column by column, as in linear attention and state-space layers.

Taken op by op, each sum over the state is a hop, and the new state is stored and then copied. No formula is assumed
here: any pointwise functions and any sums will do, if all sums run along one axis.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from ...ir.expr.digits import owning_terms
from ...ir.expr.index import Var, axes, flatten, unflatten, volume
from ...ir.expr.scalar import Buffer, Read, Reduce, Scalar, buffers, const, reads
from ...ir.expr.size import is_bounded, varies
from ...ir.expr.tree import Expr, rewrite, substitute, walk
from ...ir.graph import Graph, Map, Node, Recurrence, Transition, Update, Write, live_nodes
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
    # A state must be the business of its writes alone.
    claimed = {input_of(result) for node in graph.nodes for result in node.results if result.version}
    writes = defaultdict[Buffer, list[Write]](list)
    for write in graph.writes:
        writes[write.target.buffer].append(write)

    nodes = graph.nodes
    for state in list(writes):
        found = None if state in claimed else _State(writes[state], readers, maps, pinned).recurrence(target)
        if found and (replaced := _in_place_of_readouts(nodes, found)):
            nodes = replaced
            claimed.update(buffers(*found.exprs))  # it reads them, which `readers` does not know
            del writes[state]
    if nodes is graph.nodes:
        return graph
    graph = replace(graph, writes=tuple(write for write in graph.writes if write.target.buffer in writes))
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
    """An input that some writes replace, one for each token, and the maps that depend on it."""

    def __init__(self, writes: list[Write], readers: Readers, maps: Mapping[object, Map], pinned: set[Buffer]) -> None:
        self._writes, self._readers, self._maps, self._pinned = writes, readers, maps, pinned
        self._state, self._shape = writes[0].target.buffer, writes[0].source.shape
        self._points = axes(self._shape)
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
        shape = self._shape
        if any(write.source.shape != shape for write in self._writes):
            return None
        sums = [node for node in self._reached(through_sums=False) if isinstance(node.value.element, Reduce)]
        strides = self._state.layout.strides if self._state.layout else ()  # Only constants prove who owns a column.
        if not sums or varies(*shape[1:], *strides) or not is_bounded(self._state.size, *shape):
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

        @cache
        def inlined(read: Expr) -> Scalar | None:
            if not (isinstance(read, Read) and (node := self._maps.get(read.source))):
                return None
            value = node.value.at(*unflatten(read.offset, node.value.shape))
            if node.result not in self._dependent:  # if it is as large as the state, it must not be stored
                is_large = node.value.size == volume(self._shape) and not isinstance(value, Reduce)
                return rewrite(value, inlined) if is_large and node.result not in self._pinned else None
            if isinstance(value, Reduce):
                if node not in sums or read.offset is not column:
                    return None
                value = Reduce(value.op, axis, substitute(value.body, {value.var: axis}))
            absorbed.add(node.result)
            return rewrite(value, inlined)

        new = replace(self._state, version=1)
        updates = [Loop(new, self._points, each.offset, rewrite(each.source.element, inlined)) for each in self._writes]
        results = [node.result for node in sums if node.result not in absorbed]
        readouts = [Loop(to, columns, column, rewrite(Read(to, column), inlined)) for to in results]
        if not (readouts and (transitions := self._in_turn(updates, readouts))):
            return None
        found = Recurrence(transitions, self._state, axis, tuple(node.origin for node in sums), self._writes[0].origin)
        return found if self._is_closed(found, absorbed - set(results)) else None

    def _in_turn(self, updates: Sequence[Loop], readouts: Sequence[Loop]) -> tuple[Transition, ...] | None:
        """Each readout goes with the update after the last that it needs. None if anything needs an older state."""
        states = [update.value for update in updates[:-1]]

        def turn(readout: Loop) -> int:
            parts = set(walk(readout.value))
            return max((number for number, state in enumerate(states, 1) if state in parts), default=0)

        transitions = tuple(
            Transition(tuple(readout for readout in readouts if turn(readout) == number), update)
            for number, update in enumerate(updates)
        )
        for state, later in zip(states, transitions[1:], strict=True):
            values = (
                rewrite(loop.value, {state: const(0, state.dtype)}.get) for loop in (*later.readouts, later.update)
            )
            if self._state in buffers(*values) or self._state not in buffers(state):
                return None
        return transitions

    def _is_closed(self, found: Recurrence, absorbed: set[Buffer]) -> bool:
        """Whether nothing else needs the old state, and each element is read only where it is written."""
        inside = {*absorbed, *found.results}
        for source in (self._state, *absorbed):
            for reader in self._readers.get(source, ()):
                if not (reader.result in inside if isinstance(reader, Map) else reader in self._writes):
                    return False
        if absorbed & self._pinned or not self._dependent.keys().isdisjoint(buffers(*found.exprs)):
            return False
        old = {read.offset for read in reads(*found.exprs) if read.source == self._state}
        offsets = [*(write.offset for write in self._writes), *old]
        terms = owning_terms(offsets, lambda atom: atom in self._points)
        is_owned = terms is not None and len(terms) == sum(point.extent != 1 for point in self._points)
        return is_owned and len(old) == 1 and self._state not in buffers(*offsets)
