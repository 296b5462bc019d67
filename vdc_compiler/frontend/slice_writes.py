"""Tracing turns `x[..., ::3] = y` into a `copy` of `y` that has the slice's strides, and a scatter of that copy.

A result with gaps cannot be laid out while its sizes vary, so each batch size would need a plan of its own. The scatter
needs only the values, and takes them straight from `y`.
"""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten

_SCATTERS = aten.slice_scatter.default, aten.select_scatter.default


def scatter_without_copies(module: fx.GraphModule) -> None:
    copies = list(filter(_is_needless, module.graph.find_nodes(op="call_function", target=aten.copy.default)))
    for copy in copies:
        copy.replace_all_uses_with(copy.args[1])
        module.graph.erase_node(copy)
    if copies:
        module.recompile()


def _is_needless(copy: fx.Node) -> bool:
    """Whether it is only scattered, and neither converts, moves nor broadcasts its source."""
    if not all(user.target in _SCATTERS and user.args[0] is not copy for user in copy.users):
        return False
    result, source = copy.meta["val"], getattr(copy.args[1], "meta", {}).get("val")
    if not isinstance(source, torch.Tensor):
        return False
    kinds = {(x.dtype, x.device, x.dim()) for x in (result, source)}
    return len(kinds) == 1 and statically_known_true(sym_eq(tuple(result.shape), tuple(source.shape)))
