"""Models with random weights in each packed format. None is ever whole in bfloat16, so the largest fit on one GPU."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from math import gcd
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn import Linear, Module, Parameter
from torch.nn.functional import pad
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from ...checkpoints.layers import PackedLinear, install, lies_transposed
from ...checkpoints.weights import KQuantWeight, Mxfp4Weight, PackedWeight, ScaledWeight, TableWeight
from ...decoding.hf.traceable import picks_of
from ..checkpoint import Checkpoint
from ..models import deviation, randomised, twin

_TYPE = torch.bfloat16
_INT4_GROUP = 128
_NIBBLE_DEVIATION, _FP4_DEVIATION = 4.6, 2.9  # of uniform codes


def _bytes(shape: Size, group: int, end: int = 256, start: int = 0) -> Tensor:
    """One for each group along the last axis."""
    return torch.randint(start, end, (*shape[:-1], shape[-1] // gcd(shape[-1], group)), dtype=torch.uint8)


def _scales(shape: Size, group: int, mean: float, dtype: torch.dtype = torch.float16) -> Tensor:
    return _bytes(shape, group, 192, 64).to(dtype).mul_(mean / 128)


def _int4(shape: Size, spread: float, has_zeros: bool = False) -> PackedWeight:
    """The codes lie evenly around their zero point. A mean would amplify rounding errors sevenfold in each matmul."""
    zeros = _bytes(shape, _INT4_GROUP, 10, 7) if has_zeros else torch.tensor([8], device="cpu")
    codes = _bytes(shape, 2, 16, 1).mul_(16).add_(_bytes(shape, 2, 16, 1))
    return ScaledWeight(_TYPE, codes, zeros, scales=_scales(shape, _INT4_GROUP, spread / _NIBBLE_DEVIATION))


def _q4_k(shape: Size, spread: float) -> PackedWeight:
    small, block = _bytes(shape, 32, 64, 32), _scales(shape, 256, spread / _NIBBLE_DEVIATION / 48)
    parts = {"scales": small, "block_scales": block, "minimums": small, "block_minimums": 7.5 * block}
    return KQuantWeight(_TYPE, _bytes(shape, 2), **parts)


def _nf4(shape: Size, spread: float) -> PackedWeight:
    quantiles = torch.linspace(-15 / 16, 15 / 16, 16).erfinv() * 2**0.5
    return TableWeight(_TYPE, _bytes(shape, 2), scales=_scales(shape, 64, spread, torch.float32), table=quantiles)


def _mxfp4(shape: Size, spread: float) -> PackedWeight:
    exponent = 127 + int(torch.tensor(spread / _FP4_DEVIATION, device="cpu").log2().floor())
    return Mxfp4Weight(_TYPE, _bytes(shape, 2), exponents=_bytes(shape, 32, exponent + 2, exponent))


def _fp8(shape: Size, spread: float) -> PackedWeight:
    codes = torch.randn(shape, dtype=_TYPE).mul_(32).to(torch.float8_e4m3fn)
    blocks = Size([*shape[:-2], shape[-2] // gcd(shape[-2], 128), shape[-1]])
    return ScaledWeight(_TYPE, codes, scales=_scales(blocks, 128, spread / 32, torch.float32))


FORMATS: Mapping[str, Callable[[Size, float], PackedWeight]] = {
    "int4": _int4,
    "awq": partial(_int4, has_zeros=True),
    "act-order": _int4,
    "q4_k": _q4_k,
    "nf4": _nf4,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
}


def random_packed(checkpoint: Checkpoint, form: str, device: str) -> Any:
    """As in published checkpoints, the output layer stays as it is, and MXFP4 is for the experts if there are any."""
    vocabulary, shapes = checkpoint.config.get_text_config(decoder=True).vocab_size, dict[tuple[Module, str], Size]()
    only_experts = form == "mxfp4" and picks_of(checkpoint)

    def leave_out(module: Module, name: str, weight: Parameter) -> Any:
        is_layer = type(module) in (Linear, Conv1D) and weight.dim() == 2 and len(weight) != vocabulary
        if (is_layer and not only_experts) or (weight.dim() == 3 and "num_experts" in vars(module)):
            shapes[module, name] = weight.shape
            return Parameter(weight.new_empty([1] * weight.dim()))
        return None

    with register_module_parameter_registration_hook(leave_out):
        model = checkpoint.build(_TYPE, device)
    model, paths = model if device == "meta" else randomised(model), {x: path for path, x in model.named_modules()}
    order = cache(lambda *shape: Parameter(torch.rand(shape).argsort().int(), requires_grad=False))
    with torch.device(device):
        for (module, name), shape in shapes.items():
            shape = Size([*shape[:-2], shape[-1], shape[-2]]) if lies_transposed(module) else shape
            weight = FORMATS[form](shape, deviation(key := f"{paths[module]}.{name}", shape[-1]))
            is_reordered = form == "act-order" and not getattr(module, "has_bias", False)  # as experts may have
            install(model, key, weight, order(*shape[:-2], shape[-1]) if is_reordered else None)
    return model


class TorchInt4Linear(Module):
    """A symmetric layer on PyTorch's own 4-bit kernel, which runs only on a GPU. Its scales are in bfloat16."""

    def __init__(self, layer: PackedLinear) -> None:
        super().__init__()
        codes, scales = layer.weight.tensors
        words = torch.ops.aten._convert_weight_to_int4pack(codes << 4 | codes >> 4, _INT4_GROUP // 16)
        self.words, self.bias = Parameter(words, requires_grad=False), layer.bias
        self.scales_and_offsets = Parameter(pad(scales.T[..., None].to(_TYPE), (0, 1)).contiguous(), False)

    def forward(self, x: Tensor) -> Tensor:
        rows = torch.ops.aten._weight_int4pack_mm(x.flatten(0, -2), self.words, _INT4_GROUP, self.scales_and_offsets)
        return (rows if self.bias is None else rows + self.bias).unflatten(0, x.shape[:-1])


def on_torchs_int4_kernel(model: Any) -> Any:
    """The baseline for a model in the format `int4`. Layers whose sizes that kernel does not take stay as they are."""
    model = twin(model)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, PackedLinear) and layer.in_features % _INT4_GROUP == layer.out_features % 8 == 0:
            model.set_submodule(path, TorchInt4Linear(layer))
    return model
