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
from ...ir.graph import Graph, Map, Node, Recurrence, Update, Write, live_nodes
from ...ir.loop import Loop
from ...ir.target import Target
from ..tiling.recurrence import can_tile
from .token_loops import TOKEN, with_recurrence
from .versions import input_of

Readers = Mapping[Buffer, Sequence[Node | Write]]


def find_recurrences(graph: Graph, target: Target) -> Graph:
    # These must be stored, or be over before another input is overwritten. So they cannot be absorbed.
    pinned = {*graph.outputs, *(buffer for node in graph.nodes if isinstance(node, Update) for buffer in node.after)}
    # A state must be the business of its writes alone.
    claimed = {input_of(result) for node in graph.nodes for result in node.results if result.version}
    writes = defaultdict[Buffer, list[Write]](list)
    for write in graph.writes:
        writes[write.target.buffer].append(write)
    readers = defaultdict[Buffer, list[Node | Write]](list)
    _note_readers(readers, [*graph.nodes, *graph.writes])

    nodes, maps = graph.nodes, _maps_in(graph.nodes)
    for state in list(writes):
        found = None if state in claimed else _State(writes[state], readers, maps, pinned).unrolled(target)
        if found and (replaced := with_recurrence(nodes, found, maps, pinned)):
            before, nodes, maps = set(map(id, nodes)), replaced, _maps_in(replaced)
            _note_readers(readers, [node for node in nodes if id(node) not in before])
            del writes[state]
    if nodes is graph.nodes:
        return graph
    graph = replace(graph, writes=tuple(write for write in graph.writes if write.target.buffer in writes))
    return replace(graph, nodes=tuple(live_nodes(nodes, graph.needed)))


def _note_readers(readers: defaultdict[Buffer, list[Node | Write]], new: Sequence[Node | Write]) -> None:
    for reader in new:
        for source in buffers(*reader.exprs):
            readers[source].append(reader)


def _maps_in(nodes: Sequence[Node]) -> dict[object, Map]:
    return {node.result: node for node in nodes if isinstance(node, Map)}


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

    def unrolled(self, target: Target) -> list[Recurrence] | None:
        """A recurrence of one token for each write."""
        shape = self._shape
        if any(write.source.shape != shape for write in self._writes):
            return None
        sums = [node for node in self._reached(through_sums=False) if isinstance(node.value.element, Reduce)]
        strides = self._state.layout.strides if self._state.layout else ()  # Only constants prove who owns a column.
        if not sums or varies(*shape[1:], *strides) or not is_bounded(self._state.size, *shape):
            return None
        matches = (self._along(axis, sums) for axis in self._points if can_tile(self._points, axis, target))
        return next(filter(None, matches), None)

    def _along(self, axis: Var, sums: Sequence[Map]) -> list[Recurrence] | None:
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
        if not (readouts and self._is_closed([*readouts, *updates], absorbed - set(results))):
            return None
        origins = tuple(node.origin for node in sums), self._writes[0].origin
        turns = self._in_turn(updates, readouts)
        return [Recurrence(loops[:-1], loops[-1], Var(TOKEN, 1), self._state, axis, *origins) for loops in turns]

    def _in_turn(self, updates: Sequence[Loop], readouts: Sequence[Loop]) -> list[tuple[Loop, ...]]:
        """Each token's equal share of the readouts, and its update. Nothing, if any needs a state before the last."""
        each, left_over = divmod(len(readouts), len(updates))
        if left_over:
            return []
        states = [update.value for update in updates]
        old = next(read for read in reads(*(x.value for x in (*updates, *readouts))) if read.source == self._state)

        def newest_state(readout: Loop) -> int:
            parts = set(walk(readout.value))
            return max((number for number, state in enumerate(states, 1) if state in parts), default=0)

        ordered = sorted(readouts, key=newest_state)
        turns = [(*ordered[number * each :][:each], update) for number, update in enumerate(updates)]
        for number, state in enumerate(states[:-1], 1):
            rests = (rewrite(loop.value, {state: const(0, state.dtype)}.get) for loop in turns[number])
            if self._state in buffers(*rests) or self._state not in buffers(state):
                return []
            turns[number] = tuple(replace(loop, value=rewrite(loop.value, {state: old}.get)) for loop in turns[number])
        return turns

    def _is_closed(self, loops: Sequence[Loop], absorbed: set[Buffer]) -> bool:
        """Whether nothing else needs the old state, and each element is read only where it is written."""
        inside = {*absorbed, *(loop.target for loop in loops)}
        for source in (self._state, *absorbed):
            for reader in self._readers.get(source, ()):
                if not (reader.result in inside if isinstance(reader, Map) else reader in self._writes):
                    return False
        exprs = [expr for loop in loops for expr in loop.exprs]
        if absorbed & self._pinned or not self._dependent.keys().isdisjoint(buffers(*exprs)):
            return False
        old = {read.offset for read in reads(*exprs) if read.source == self._state}
        offsets = [*(write.offset for write in self._writes), *old]
        terms = owning_terms(offsets, lambda atom: atom in self._points)
        is_owned = terms is not None and len(terms) == sum(point.extent != 1 for point in self._points)
        return is_owned and len(old) == 1 and self._state not in buffers(*offsets)
