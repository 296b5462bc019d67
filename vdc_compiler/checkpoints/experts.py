"""Packed weights in transformers' modules of experts, which hold a stack of matrices for each projection."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .weights import PackedWeight, ScaledWeight, is_compiled_step

LAST_PROJECTION = "down_proj"

_IMPLEMENTATION = "vdc_packed"


def install_in_experts(experts: Any, name: str, weight: PackedWeight, order: Parameter | None) -> None:
    """`order` is `[expert, column]`. The last projection must come after the first."""
    experts.config._experts_implementation_internal = _IMPLEMENTATION
    experts.add_module(name, weight)
    if name != LAST_PROJECTION:
        experts.register_parameter("input_order", order)
    elif order is not None:
        _reorder_outputs(experts, order.to(weight.device, torch.int64))


def _reorder_outputs(experts: Any, order: Tensor) -> None:
    """The first projection then gives its results in the order in which the last takes them, which costs nothing."""
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    has_own_rows = type(first) is ScaledWeight and all(x.shape[:2] == first.shape[:2] for x in first.tensors)
    if experts.has_bias or not (has_own_rows and experts.is_concatenated):
        raise ValueError("activation order is not read for experts with biases, or with rows that share a scale")
    rows = torch.cat([order, order + order.shape[1]], 1) if experts.has_gate else order
    for tensor in first.tensors:
        tensor.data = tensor.take_along_dim(rows[..., None], 1)


def _forward(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Both of these forms only index the weights. The second takes one expert at a time, by the picks' values."""
    is_batched = x.is_meta or is_compiled_step(x)
    forward = ALL_EXPERTS_FUNCTIONS["batched_mm"] if is_batched else type(experts).forward.__wrapped__
    if (order := getattr(experts, "input_order", None)) is None:
        return forward(experts, x, ids, weights)
    picks = x[:, None].expand(*ids.shape, -1).gather(2, order[ids].long())  # Each is a row, with that one expert.
    return forward(experts, picks.flatten(0, 1), ids.reshape(-1, 1), weights.reshape(-1, 1)).view(picks.shape).sum(1)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
