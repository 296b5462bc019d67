"""The forms in which a loaded model keeps its quantized weights, each with the plain PyTorch that widens it.

The backend finds them by what that computes, as it would anyone's. Every reader repacks into one of these.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..frontend.lowering.lossless import FORMAT, widen_lossless
from ..ir.target import MAX_LAUNCH_ROWS


def is_compiled_step(x: Tensor) -> bool:
    """Whether the backend will stream a packed weight that multiplies `x`, and so widen none of it in memory."""
    return torch.compiler.is_compiling() and x.numel() <= MAX_LAUNCH_ROWS * x.shape[-1]


class PackedWeight(Module):
    """A matrix `[out, in]`, or one for each expert. Indexing it gives those rows or experts, widened.

    `codes` has two values in each element of `uint8`, the low nibble first, or one in each of another type. Any other
    part with rows has an entry for each of some equal blocks of the matrix.
    """

    codes: Tensor
    typed: Tensor  # It has no elements, and follows `model.to(dtype)`.

    def __init__(self, dtype: torch.dtype, codes: Tensor, **parts: Tensor) -> None:
        super().__init__()
        self.codes = Parameter(codes.clone(memory_format=torch.contiguous_format), requires_grad=False)
        self.shape = torch.Size([*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)])
        self.part_names = tuple(parts)
        self.is_transposed = False  # whether its user expects `[in, out]`
        self.register_buffer("typed", torch.empty(0, dtype=dtype, device=codes.device), persistent=False)
        for name, part in parts.items():
            self.register_buffer(name, part.to(codes.device, copy=True, memory_format=torch.contiguous_format))

    @property
    def dtype(self) -> torch.dtype:
        return self.typed.dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def tensors(self) -> list[Tensor]:
        return [self.codes, *(getattr(self, name) for name in self.part_names)]

    def __getitem__(self, index: Any) -> Tensor:
        values = self.selected(index).to(self.dtype)
        return values.mT if self.is_transposed else values

    def selected(self, index: Any) -> Tensor:
        precise = torch.float64 if self.dtype == torch.float64 else torch.float32
        codes, parts = (
            _taken(self.codes, index),
            {name: self._part(name, index).to(precise) for name in self.part_names},
        )
        if codes.dtype == torch.uint8:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        return self.widened(codes, precise, **parts)

    def widened(self, codes: Tensor, dtype: torch.dtype, /, **parts: Any) -> Tensor:
        raise NotImplementedError

    def _part(self, name: str, index: Any) -> Tensor:
        part = getattr(self, name)
        if part.dim() == 1:
            return part
        rows = self.shape[-2]
        return _taken(_repeated(part, rows), index) if part.dim() == 2 else _repeated(_taken(part, index), rows)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast of the model would change the weight's values, so `fn` sees the parts as bytes."""
        return super()._apply(lambda x: fn(x.view(torch.uint8)).view(x.dtype) if x.numel() else fn(x), recurse)

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.shape))


def _taken(part: Tensor, index: Any) -> Tensor:
    """Every op counts, since it is traced for each of a model's hundreds of weights."""
    return part if isinstance(index, slice) and index == slice(None) else part[index]


def _repeated(part: Tensor, rows: int) -> Tensor:
    if part.shape[-2] == rows:
        return part
    return part.unsqueeze(-2).expand(*part.shape[:-1], rows // part.shape[-2], -1).flatten(-3, -2)


def _by_group(op: Callable[[Tensor, Tensor], Tensor], values: Tensor, part: Tensor) -> Tensor:
    """Applies `op` to each value and its group's entry of `part`."""
    return op(values.unflatten(-1, (part.shape[-1], -1)), part.unsqueeze(-1)).flatten(-2)


class ScaledWeight(PackedWeight):
    """`(code - zero) * scale + minimum`, for integers of four or eight bits, or FP8."""

    def __init__(self, dtype: torch.dtype, codes: Tensor, zeros: Tensor | None = None, **parts: Tensor) -> None:
        differ = zeros is not None and (zeros.is_meta or bool(zeros.min() != zeros.max()))
        super().__init__(dtype, codes, **parts, **({"zeros": zeros} if zeros is not None and differ else {}))
        self.zero = 0 if zeros is None or differ else int(zeros.min())

    def widened(self, codes: Tensor, dtype: torch.dtype, /, **parts: Any) -> Tensor:
        values = codes.to(dtype) - self.zero if self.zero else codes.to(dtype)
        for name, op in (("zeros", torch.sub), ("scales", torch.mul), ("minimums", torch.add)):
            values = _by_group(op, values, parts[name]) if name in parts else values
        return values


class KQuantWeight(PackedWeight):
    """GGUF's K-quants, `code * scale - minimum`. Those two are small integers, which a block's floats scale in turn."""

    def widened(self, codes: Tensor, dtype: torch.dtype, /, **parts: Any) -> Tensor:
        values = _by_group(torch.mul, codes.to(dtype), _by_group(torch.mul, parts["scales"], parts["block_scales"]))
        if "minimums" not in parts:
            return values
        return _by_group(torch.sub, values, _by_group(torch.mul, parts["minimums"], parts["block_minimums"]))


def _fp4(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """A sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, which lie on three straight lines."""
    step = (codes & 7).to(dtype)
    size = torch.maximum(step * 0.5, torch.maximum(step - 2, step * 2 - 8))
    return torch.where(codes < 8, size, -size)


class Mxfp4Weight(PackedWeight):
    """FP4 times a power of two."""

    def widened(self, codes: Tensor, dtype: torch.dtype, /, **parts: Any) -> Tensor:
        return _by_group(torch.mul, _fp4(codes, dtype), torch.exp2(parts["exponents"] - 127))


class Nvfp4Weight(PackedWeight):
    """FP4 times an FP8 scale, over a divisor that the whole matrix shares."""

    def widened(self, codes: Tensor, dtype: torch.dtype, /, **parts: Any) -> Tensor:
        return _by_group(torch.mul, _fp4(codes, dtype), parts["scales"] / parts["divisors"])


class TableWeight(PackedWeight):
    """One of sixteen values, such as NF4's, times a scale."""

    def widened(self, codes: Tensor, dtype: torch.dtype, /, **parts: Any) -> Tensor:
        return _by_group(torch.mul, parts["table"][codes.int()], parts["scales"])


class LosslessWeight(PackedWeight):
    """bfloat16 in twelve bits, as `widen_lossless` takes it."""

    def __init__(self, codes: Tensor, scales: Tensor, places: Tensor, outliers: Tensor) -> None:
        super().__init__(torch.bfloat16, codes, scales=scales, places=places, outliers=outliers)
        self.shape = torch.Size([*codes.shape[:-1], FORMAT.values_in(codes.shape[-1])])

    def selected(self, index: Any) -> Tensor:
        """The gate's reference has parts of a wider type."""
        codes, scales, places, outliers = (_taken(tensor, index) for tensor in self.tensors)
        return widen_lossless(codes, scales.bfloat16(), places, outliers.bfloat16())
