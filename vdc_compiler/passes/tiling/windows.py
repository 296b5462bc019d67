"""Finds the runs of a buffer that a work item reads, so that it can copy them into the arena."""

from collections.abc import Sequence

from ...ir.expr.index import Index, affine, fixed
from ...ir.loop import WORK_ITEM
from .reductions import reduces


def windows(offsets: Sequence[Index]) -> list[tuple[Index, int, Sequence[Index]]]:
    """Runs of elements that cover a work item's offsets: each run's start and length, and the offsets in it."""

    def window(base: Index, inside: Sequence[Index]) -> tuple[Index, int, Sequence[Index]]:
        lows, highs = zip(*((offset - base).bounds for offset in inside), strict=True)
        if base.bounds[0] + min(lows) < 0:  # the bounds are too loose to place the run
            return fixed(0), max(offset.bounds[1] for offset in inside) + 1, inside
        return base + min(lows), max(highs) + 1 - min(lows), inside

    by_base: dict[Index, list[Index]] = {}
    for offset in offsets:
        base = affine((atom, factor) for atom, factor in offset.terms if factor > 0 and _is_fixed_in_work_item(atom))
        by_base.setdefault(base, []).append(offset)
    choices = [window(*group) for group in by_base.items()], [window(fixed(0), offsets)]
    return min(choices, key=lambda windows: sum(size for _, size, _ in windows))


def _is_fixed_in_work_item(index: Index) -> bool:
    return all(var.name == WORK_ITEM for var in index.free) and not reduces(index)
