"""A quantized weight on its way from a checkpoint to a model, and the rearranging of bits that readers share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

from .weights import PackedWeight, ScaledWeight


@dataclass(frozen=True)
class Repacked:
    kind: type[PackedWeight]
    parts: Mapping[str, Tensor]  # as `kind` takes them
    order: Tensor | None = None  # the input that each column is for, if the columns are not in their own order


def integers(
    values: Tensor, bits: int, scales: Tensor, zeros: Tensor, group: int, groups: Tensor | None = None
) -> Repacked:
    """From unsigned values `[out, in]` and zeros. Under activation order, `groups` gives each input's group."""
    depth, order = values.shape[1], None
    if groups is not None and not torch.equal(groups.long(), regular := torch.arange(depth) // group):
        ascending, order = groups.long().sort(stable=True)
        if not torch.equal(ascending, regular):
            raise ValueError(f"its g_idx does not put {depth} inputs into groups of {group}")
        values, order = values[:, order.to(values.device)], order.int()
    if depth * bits % 8:
        raise ValueError(f"its rows of {depth} values are not whole bytes")
    scales, zeros = (in_equal_blocks(x, group, depth) for x in (scales, zeros if bits == 4 else _signed(zeros)))
    codes = as_nibbles(values) if bits == 4 else _signed(values)
    return Repacked(ScaledWeight, {"codes": codes, "scales": scales, "zeros": zeros}, order)


def stacked(weights: Sequence[Repacked]) -> Repacked:
    """With a new first axis, of experts."""
    found = _combined(weights, lambda _, parts: torch.stack(parts))
    if (some := next((weight.order for weight in weights if weight.order is not None), None)) is None:
        return found
    plain = torch.arange(len(some), dtype=some.dtype)
    return replace(found, order=torch.stack([plain if weight.order is None else weight.order for weight in weights]))


def joined(weights: Sequence[Repacked]) -> Repacked:
    """One's rows after another's. They have one input, from which a quantizer finds the same order for each."""
    if len({None if weight.order is None else weight.order.numpy().tobytes() for weight in weights}) > 1:
        raise ValueError("its parts are in different activation orders")

    def join(name: str, parts: Sequence[Tensor]) -> Tensor:
        blocks = [weight.parts["codes"].shape[-2] // weight.parts[name].shape[-2] for weight in weights]
        return torch.cat([x.repeat_interleave(n // gcd(*blocks), -2) for x, n in zip(parts, blocks, strict=True)], -2)

    return _combined(weights, lambda name, parts: torch.cat(parts, -2) if name == "codes" else join(name, parts))


def _combined(weights: Sequence[Repacked], combine: Callable[[str, list[Tensor]], Tensor]) -> Repacked:
    first = weights[0]

    def form(weight: Repacked) -> object:
        return weight.kind, {
            name: (x.dtype, x.shape[-1]) if x.dim() > 1 else x.tolist() for name, x in weight.parts.items()
        }

    if any(form(weight) != form(first) for weight in weights):
        raise ValueError("its parts are quantized in different ways")
    parts = {name: combine(name, [w.parts[name] for w in weights]) for name, x in first.parts.items() if x.dim() > 1}
    return replace(first, parts={**first.parts, **parts})


def fields(packed: Tensor, bits: int, axis: int = -1) -> Tensor:
    """The numbers of this many bits in each byte, from the lowest up, along a new axis."""
    packed = packed.contiguous().view(torch.uint8)
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The numbers in words, from the lowest bits up."""
    return fields(words, bits).flatten(-2)


def as_nibbles(values: Tensor) -> Tensor:
    return values[..., ::2] | values[..., 1::2] << 4


def _signed(values: Tensor) -> Tensor:
    """Bytes, less 128."""
    return (values ^ 128).view(torch.int8)


def in_equal_blocks(part: Tensor, block: int, extent: int, axis: int = -1) -> Tensor:
    """`part` has an entry for each block of an axis, whose last block may be shorter. The result's are all equal."""
    if part.shape[axis] == 1 or extent % block == 0:
        return part
    unit = gcd(block, extent)
    return part.index_select(axis, torch.arange(0, extent, unit, device=part.device) // block)
