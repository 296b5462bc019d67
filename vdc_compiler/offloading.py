"""`offload`: which of a model's weights leave the GPU's memory, and their move."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain

import torch
from torch import Tensor, nn

from .ir.target import POOLS, staging_bytes
from .runtime.pools import in_pool, pool_of

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fall evenly, however many of them are taken

log = logging.getLogger("vdc_compiler")


def offload(
    model: nn.Module,
    names: str | Iterable[str] = (),
    *,
    budget: float | None = None,
    pool: str = "host",
    device: torch.device | str | int | None = None,
) -> list[str]:
    """Move some of a model's weights to pinned host memory, in place, and return their names.

    A compiled model streams them from there, in the same launch. To PyTorch they are still tensors on the GPU.

    Args:
        names: of parameters or modules, in which `*` matches anything.
        budget: bytes of the GPU's memory for the model's parameters and buffers, and for staging. As many more weights
            move as it takes.
        pool: what the cost model takes the memory for: "host" or "cxl".
        device: where the rest of the model goes, for one that is still on the CPU.
    """
    patterns = [names] if isinstance(names, str) else list(names)
    if pool not in POOLS:
        raise ValueError(f"{pool!r} is not a pool. Choose from {', '.join(map(repr, POOLS))}.")
    if not patterns and budget is None:
        raise ValueError("Name the weights to offload, or give a `budget`.")
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise ValueError(f"`budget` is a number of bytes, such as 12e9, not {budget!r}.")
    chosen = {weight for pattern in patterns for weight in _matching(model, pattern)}
    if budget is not None:
        chosen = _within(budget, model, chosen)

    if device is None and torch.cuda.is_available() and any(weight.is_cpu for weight in chosen):
        log.warning('vdcores: this model is on the CPU, and `.cuda()` would undo `offload`. Pass it device="cuda".')
    for weight in chosen:
        weight.data = in_pool(weight.detach(), pool, weight.device if device is None else torch.device(device))
    if device is not None:
        model.to(device)
    return [name for name, weight in model.named_parameters() if weight in chosen]


def _can_move(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.layout == torch.strided and weight.numel() > 0


def _matching(model: nn.Module, pattern: str) -> Iterator[Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    found = {name: own for name, own in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
    if not found:
        raise ValueError(f"No parameter or module with parameters matches {pattern!r}. See `model.named_parameters()`.")
    for name, weight in found.items():
        if not _can_move(weight):
            raise ValueError(f"{name} cannot be offloaded: it is empty, sparse, or a subclass of tensors.")
        yield weight


def _within(budget: float, model: nn.Module, chosen: set[Tensor]) -> set[Tensor]:
    pooled = chosen | {own for own in model.parameters() if _can_move(own) and pool_of(own)}
    total_bytes = sum(own.nbytes for own in chain(model.parameters(), model.buffers()))
    pooled_bytes, chosen, left = sum(own.nbytes for own in pooled), set(chosen), iter(cheapest_first(model))
    while (needed := total_bytes - pooled_bytes + staging_bytes(pooled_bytes)) > budget:
        if (weight := next((own for own in left if own not in pooled), None)) is None:
            raise ValueError(f"This model needs a budget of at least {needed:,} bytes. Nothing was moved.")
        chosen.add(weight)
        pooled_bytes += weight.nbytes
    return chosen


def tables_of(model: nn.Module) -> set[Tensor]:
    """The weights of which a step only looks up a few rows."""
    uses: list[tuple[Tensor, nn.Module]] = [
        (weight, module) for module in model.modules() for weight in module.parameters(recurse=False)
    ]
    return {own for own, _ in uses} - {own for own, module in uses if not isinstance(module, nn.Embedding)}


def cheapest_first(model: nn.Module) -> list[Tensor]:
    """Tables, then stacks of experts, which a step reads little of. Then matrices, from the smallest.

    Those of one size are taken from all over the model. Then a small buffer is enough to keep the link busy.
    """
    tables, kinds = tables_of(model), defaultdict[tuple[bool, bool, int], list[Tensor]](list)
    for weight in model.parameters():
        if _can_move(weight) and weight.dim() > 1:
            kinds[weight not in tables, weight.dim() != 3, weight.nbytes].append(weight)
    spread = (
        sorted(enumerate(kinds[kind]), key=lambda own: (own[0] + 1) * _GOLDEN_RATIO % 1) for kind in sorted(kinds)
    )
    return [weight for _, weight in chain.from_iterable(spread)]
