"""Decides which ops go to ATen, by lowering the whole graph on trial.

An op that cannot be lowered goes there at once. One that a library would only run faster is decided last, after
patterns have been matched: it stays if a pattern has absorbed it, as attention absorbs its first matmul.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ..ir.expr.scalar import buffers
from ..ir.graph import live_nodes
from .aliasing import mutates
from .collectives import base_of
from .lowering import CannotLower
from .sizes import Sizes
from .translate import Lowered, Translator, is_view

Refusals = dict[fx.Node, CannotLower]


@dataclass(frozen=True)
class Verdict:
    on_aten: Refusals  # in the program's order
    absorbed: set[fx.Node]  # lowered ops that leave no work of their own, such as the inner ops of a pattern


def try_lowering(
    calls: Sequence[fx.Node], output: fx.Node, sizes: Sizes, check: Callable[[fx.Node], None], may_fall_back: bool
) -> Verdict:
    """`check` may refuse an op before it is lowered."""
    preferred: Refusals = {}
    while True:  # once more after each choice, because a fallback can break a pattern or a view that follows it
        translator = Translator(sizes)
        on_aten, lowered = _lower_all(translator, calls, check, preferred)
        live, absorbed, slower = set(translator.sources(output)), set[fx.Node](), Refusals()
        for node in reversed(calls):
            if (
                (op := lowered.get(node))
                and may_fall_back
                and op.library_reason
                and live & set(translator.buffers(node))
            ):
                slower[node] = CannotLower(op.library_reason)
            if not op or node in slower or mutates(node):
                live.update(translator.sources(node))
            elif needed := live_nodes(op.nodes, live.intersection(r for built in op.nodes for r in built.results)):
                live.update(buffers(*(expr for built in needed for expr in built.exprs)))
            else:
                absorbed.add(node)
        if not slower:
            return Verdict(on_aten, absorbed)
        preferred |= slower


def _lower_all(
    translator: Translator,
    calls: Sequence[fx.Node],
    check: Callable[[fx.Node], None],
    refused: Mapping[fx.Node, CannotLower],
) -> tuple[Refusals, dict[fx.Node, Lowered]]:
    on_aten, lowered = Refusals(), dict[fx.Node, Lowered]()
    aliased = set()  # inputs that ATen takes a view of: a launch could not tell that the two share memory
    for node in calls:
        try:
            if node in refused:
                raise refused[node]
            check(node)
            if node.target is operator.getitem and node.args[0] in on_aten:
                raise CannotLower
            if node.target is torch.ops.aten.copy_.default and node.args[0] in aliased:
                raise CannotLower("it writes to a tensor that an op on ATen has a view of")
            lowered[node] = translator.lower(node)
        except CannotLower as refusal:
            on_aten[node] = refusal.with_traceback(None)
            if is_view(node):
                aliased.add(base_of(node))
    return on_aten, lowered
