"""When each op runs. Work proceeds in levels: a level's launch, then its ATen ops.

Each op takes the first level that has its inputs, so launches are as few as the dependencies allow. Collectives are the
exception. Heavy work that follows one in the program is launched after its start, and its wait comes as late as it can,
so that the two overlap. Starts keep the program's order, which is then the same on every rank.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import dropwhile

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .capture import ATTENTION
from .collectives import is_collective, is_start, is_wait, start_of
from .translate import mutates

aten = torch.ops.aten

_HEAVY = (
    *(aten.mm, aten.bmm, aten.mv, aten.addmm, aten.baddbmm, aten.addmv, aten.addbmm, aten._grouped_mm),
    *(aten.convolution, ATTENTION.overloadpacket),
)

Needs = Mapping[fx.Node, Sequence[fx.Node]]
"""For each op, in the program's order, those that must have run before it."""


def assign_levels(needs: Needs, on_aten: Collection[fx.Node]) -> dict[fx.Node, int]:
    overlapped = {node for node in needs if is_start(node) and _has_work_beside(node, needs, on_aten)}
    levels = _earliest(needs, on_aten, overlapped, {})
    if not any(map(is_collective, on_aten)):
        return levels
    users = defaultdict[fx.Node, list[fx.Node]](list)
    for node, before in needs.items():
        for other in before:
            users[other].append(node)
    levels = _earliest(needs, on_aten, overlapped, _beside_users(levels, users, on_aten))
    last = max(levels.values())
    for wait in filter(is_wait, reversed(levels)):
        levels[wait] = min((levels[user] - (user not in on_aten) for user in users[wait]), default=last)
    return levels


def with_waits_put_off(nodes: Sequence[fx.Node], needs: Needs) -> list[fx.Node]:
    """One level's ATen ops, with each wait just before the first that needs it, or else at the end."""
    waits, order = set(filter(is_wait, nodes)), dict[fx.Node, None]()

    def add(node: fx.Node) -> None:
        for wait in (other for other in needs[node] if other in waits):
            add(wait)
        order.setdefault(node)

    for node in sorted(nodes, key=is_wait):
        add(node)
    return list(order)


def _earliest(
    needs: Needs, on_aten: Collection[fx.Node], overlapped: Collection[fx.Node], floors: Mapping[fx.Node, int]
) -> dict[fx.Node, int]:
    levels: dict[fx.Node, int] = {}
    latest_aten = 0  # ATen's ops keep their order, which random numbers and the other ranks depend on
    after_starts = 0
    for node, before in needs.items():
        if is_wait(node):
            beside = [levels[start] + 1] if (start := start_of(node)) and start in overlapped else []
            levels[node] = max([0, *beside, *(levels[other] for other in before)])
        elif node in on_aten:
            levels[node] = latest_aten = max([latest_aten, *(levels[other] for other in before)])
        else:
            floor = after_starts if _is_heavy(node) else floors.get(node, 0)
            levels[node] = max([floor, *(levels[other] + (other in on_aten) for other in before)])
        if is_start(node):
            after_starts = levels[node] + 1
    return levels


def _has_work_beside(start: fx.Node, needs: Needs, on_aten: Collection[fx.Node]) -> bool:
    """Work that needs a later collective does not count: by then this one is over."""
    held_up = {start}
    for node in dropwhile(lambda node: node is not start, needs):
        waits = not held_up.isdisjoint(needs[node])
        if waits and is_start(node):  # heavy work from here on is launched after that one
            return False
        if waits or is_start(node):
            held_up.add(node)
        elif _is_heavy(node) and node not in on_aten:
            return True
    return False


def _beside_users(
    levels: Mapping[fx.Node, int], users: Mapping[fx.Node, list[fx.Node]], on_aten: Collection[fx.Node]
) -> dict[fx.Node, int]:
    """Moves the light ops that follow a collective to the last launch that is in time, where they can be fused.

    The first launch would otherwise store all that needs no activations, such as each layer's dequantised weights.
    """
    launched = {level for node, level in levels.items() if node not in on_aten}
    in_program, after_starts = {}, 0
    for node in dropwhile(lambda node: not is_collective(node), levels):
        if is_start(node):
            after_starts = levels[node] + 1
        elif not (node in on_aten or _is_heavy(node) or mutates(node)):
            in_program[node] = max(after_starts, levels[node])
    moved = dict(levels)
    for node in reversed(in_program):
        due = min((moved[user] for user in users[node] if not mutates(user)), default=in_program[node])
        moved[node] = max(level for level in launched if level <= due)
    return {node: moved[node] for node in in_program}


def _is_heavy(node: fx.Node) -> bool:
    """An outer product, such as that of positions and rotary frequencies, is only pointwise work."""
    op = getattr(node.target, "overloadpacket", None)
    if op in (aten.mm, aten.bmm):
        return not statically_known_true(node.all_input_nodes[0].meta["val"].shape[-1] == 1)
    return op in _HEAVY
