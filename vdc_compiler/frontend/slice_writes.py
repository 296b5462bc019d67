"""Tracing turns `x[..., ::3] = y` into a `copy` of `y` that has the slice's strides, and a scatter of that copy.

A result with gaps cannot be laid out while its sizes vary, so each batch size would need a plan of its own. The scatter
needs only the values, and takes them straight from `y`.
"""

import torch
from torch import fx

from .rewriting import are_equal, example, replace_node

aten = torch.ops.aten

_SCATTERS = aten.slice_scatter.default, aten.select_scatter.default


def scatter_without_copies(module: fx.GraphModule) -> None:
    copies = list(filter(_is_needless, module.graph.find_nodes(op="call_function", target=aten.copy.default)))
    for copy in copies:
        replace_node(copy, copy.args[1])
    if copies:
        module.recompile()


def _is_needless(copy: fx.Node) -> bool:
    """Whether it is only scattered, and neither converts, moves nor broadcasts its source."""
    if not all(user.target in _SCATTERS and user.args[0] is not copy for user in copy.users):
        return False
    if not (isinstance(copy.args[1], fx.Node) and isinstance(source := example(copy.args[1]), torch.Tensor)):
        return False
    result = example(copy)
    return (result.dtype, result.device) == (source.dtype, source.device) and are_equal(result.shape, source.shape)
