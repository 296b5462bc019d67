"""The layers that hold packed weights, and how they take the place of a model's own."""

import logging
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, Parameter
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from ..ir.target import MAX_WIDENED_BYTES
from .experts import install_in_experts
from .weights import PackedWeight, is_compiled_step

_EAGER_BYTES = 24  # for each value: eager mode keeps several float32 steps of the widening
_SMALL_VALUES = 1 << 22  # Widening so few for good, as a router's, costs too little to warn of.


class PackedLinear(Module):
    def __init__(self, weight: PackedWeight, bias: Tensor | None, order: Parameter | None = None) -> None:
        """`order` gives the input that each of the weight's columns is for."""
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias, self.order = weight, bias, order

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.order is None else x.index_select(-1, self.order)
        rows = self._rows_at_once(x)
        if rows >= self.out_features:
            return linear(x, self.weight[:].to(x.dtype), self.bias)
        parts = [slice(first, first + rows) for first in range(0, self.out_features, rows)]
        biases = [None if self.bias is None else self.bias[part] for part in parts]
        return torch.cat([linear(x, self.weight[at].to(x.dtype), b) for at, b in zip(parts, biases, strict=True)], -1)

    def _rows_at_once(self, x: Tensor) -> int:
        """A compiled step widens nothing, and a compiled prompt keeps only the result of the widening."""
        value_bytes = x.element_size() if torch.compiler.is_compiling() else _EAGER_BYTES
        rows = max(MAX_WIDENED_BYTES // (value_bytes * self.in_features), 1)
        return self.out_features if rows < self.out_features and is_compiled_step(x) else rows


class PackedEmbedding(Module):
    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = weight.shape
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[torch.where(ids < 0, self.num_embeddings, ids)]  # A negative id is an error, and no index.


def lies_transposed(module: Module) -> bool:
    """Whether the module's matrices are `[in, out]`."""
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)


def holders(model: Any, names: Collection[str]) -> dict[str, list[str]]:
    """For each of these parameters that the model has, its name and those of the others that are tied to it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    by_parameter = defaultdict[Tensor, list[str]](list)
    for name in (name for name in parameters if name not in names):
        by_parameter[parameters[name]].append(name)
    return {name: [name, *by_parameter[parameters[name]]] for name in names if name in parameters}


def install(model: Any, name: str, weight: PackedWeight, order: Parameter | None = None) -> None:
    """Replaces the parameter of this name. A layer that uses it in some way of its own gets it widened."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if type(module) in (Linear, Conv1D):
        return model.set_submodule(path, PackedLinear(weight, module.bias, order))
    is_experts = len(weight.shape) == 3 and hasattr(module, "is_transposed")
    if order is not None and not is_experts:
        raise ValueError(f"{name} is in activation order, which is read only for linear layers and experts")
    if type(module) is Embedding and module.max_norm is None:
        return model.set_submodule(path, PackedEmbedding(weight))
    weight.is_transposed = lies_transposed(module)
    delattr(module, attribute)
    if is_experts:
        return install_in_experts(module, attribute, weight, order)
    if weight.shape.numel() > _SMALL_VALUES:
        logging.getLogger("vdc_compiler").warning("%s is widened, because a %s holds it.", name, type(module).__name__)
    module.register_parameter(attribute, Parameter(weight[:].contiguous(), requires_grad=False))
