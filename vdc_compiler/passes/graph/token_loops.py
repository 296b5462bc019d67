"""Puts a recurrence into the graph. Its turns become one loop, as does each token's work before and after its turn."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ...ir.expr.index import Var, axes, flatten
from ...ir.expr.scalar import Buffer, Read, buffers
from ...ir.expr.view import View
from ...ir.graph import Map, Node, Recurrence
from .rolling import Roller, stack_of

TOKEN = "a_token"
"""Loops order their variables by name, and this one is the outermost."""


def with_recurrence(
    nodes: Sequence[Node], turns: Sequence[Recurrence], maps: Mapping[object, Map], pinned: Collection[Buffer]
) -> tuple[Node, ...] | None:
    """None if the turns are not alike in what they do with the state, or if one needs what only follows another."""
    if len(turns) == 1:
        return _in_place_of_readouts(nodes, turns[0], turns[0].results)
    roller = Roller(Var(TOKEN, len(turns)), {result: node for result, node in maps.items() if result not in pinned})
    readouts, copies = [], dict[Buffer, Map]()
    for loops in zip(*(turn.readouts for turn in turns), strict=True):
        sums = [maps[loop.target] for loop in loops]
        stack, size = stack_of(sums), sums[0].result.size
        offset, value = roller.token * size + loops[0].offset, roller.scalar(*(loop.value for loop in loops))
        readouts.append(replace(loops[0], target=stack, offset=offset, value=value))
        for number, node in enumerate(sums):
            at = flatten(axes(shape := node.value.shape), shape) + size * number
            copies[node.result] = replace(node, value=View(shape, Read(stack, at)))
    place, value = roller.index(*(x.update.offset for x in turns)), roller.scalar(*(x.update.value for x in turns))
    if place is None or turns[0].state in buffers(*roller.chosen):
        return None
    update = replace(turns[0].update, offset=place, value=value)
    found = replace(turns[0], readouts=tuple(readouts), update=update, token=roller.token)
    placed = _in_place_of_readouts([*nodes, *roller.take_maps()], found, copies)
    return placed and tuple(_with_results_rolled(placed, found, copies, roller))


def _with_results_rolled(
    nodes: Sequence[Node], found: Recurrence, copies: Mapping[Buffer, Map], roller: Roller
) -> Iterator[Node]:
    """The maps that follow each token's readouts are rolled too, up to where their results are joined."""
    roller.maps |= {result: node for result, node in copies.items() if result in roller.maps}
    following = set(copies)
    for node in nodes:
        if node is found:
            yield node
            yield from copies.values()
        elif not isinstance(node, Map) or following.isdisjoint(buffers(*node.exprs)):
            yield node
        elif joined := roller.concatenation(node):
            yield from (*roller.take_maps(), joined)
        else:
            following.add(node.result)
            yield node


def _in_place_of_readouts(
    nodes: Sequence[Node], found: Recurrence, readouts: Collection[Buffer]
) -> tuple[Node, ...] | None:
    """Maps that only the update needed may come later, and move up. Anything else might need a readout."""
    first = next(place for place, node in enumerate(nodes) if node.results[0] in readouts)
    later, needed, moved = list[Node](), set(buffers(*found.exprs)), list[Node]()
    for node in reversed(nodes[first:]):
        if not needed.isdisjoint(node.results):
            if not isinstance(node, Map):
                return None
            needed.update(buffers(*node.exprs))
            moved.append(node)
        elif node.results[0] not in readouts:
            later.append(node)
    return *nodes[:first], *reversed(moved), found, *reversed(later)
