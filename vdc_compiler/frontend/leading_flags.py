"""Rewrites `flags.cumsum(dim) == 0`, with which masks find their left padding, to a search for the first flag.

A scan needs the value of its length, and takes stages of its own. A reduction does neither.
"""

from typing import Any

import torch
from torch import fx

from .capture import AtenGraph
from .rewriting import Caller, are_equal, example, replace_node

aten = torch.ops.aten

_ZEROS = aten.zeros_like.default, aten.zeros.default, aten.new_zeros.default


def search_for_first_flags(module: AtenGraph) -> None:
    scans = module.graph.find_nodes(op="call_function", target=aten.cumsum.default)
    found = [(scan, user) for scan in scans for user in scan.users if _tests_for_no_flag(user, scan)]
    for scan, test in found:
        call, (flags, dim) = Caller(test), scan.args
        assert isinstance(dim, int)
        dim %= (rank := example(flags).dim())
        positions = call(aten.arange.default, call(aten.sym_size.int, flags, dim), device=example(flags).device)
        positions = call(aten.view.default, positions, [-1, *[1] * (rank - 1 - dim)])
        never = call(aten.full.default, [], torch.iinfo(torch.int64).max, device=example(flags).device)
        first = call(aten.amin.default, call(aten.where.self, flags, positions, never), [dim], True)
        replace_node(test, call(aten.lt.Tensor, positions, first))
    if found:
        module.recompile()


def _tests_for_no_flag(test: fx.Node, scan: fx.Node) -> bool:
    if test.target not in (aten.eq.Scalar, aten.eq.Tensor) or test.args[0] is not scan or scan.kwargs:
        return False
    other: Any = test.args[1]
    is_zero = other.target in _ZEROS if isinstance(other, fx.Node) else other == 0
    flags, result = example(scan.args[0]), example(test)
    is_plain = flags.dim() > 0 and 0 not in flags.shape and flags.is_contiguous() and result.is_contiguous()
    return is_zero and flags.dtype == torch.bool and is_plain and are_equal(flags.shape, result.shape)
