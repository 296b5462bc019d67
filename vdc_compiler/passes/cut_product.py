"""Cuts a stage of products into parts: by columns, and where the input would outweigh the weights also by depth."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from math import prod

from ..ir.expr import Expr, rewrite, substitute
from ..ir.index import Index, axes, flatten
from ..ir.routines import Loop
from ..ir.scalar import Buffer, Read, Scalar, folded
from ..ir.stages import Branch, ProductStage
from ..ir.target import Target
from .cut import cut_map
from .cut_narrow import NarrowCut
from .cut_wide import WideCut
from .product_cut import ProductCut
from .script import Script, guarded

_SUM_WORK = 512  # elements of the splits' sum that are worth an SM


def cut_product(stage: ProductStage, awaited: Collection[Buffer], target: Target) -> Iterator[list[Script]]:
    """The branches run side by side. If the depth is split, a second list of scripts adds up the splits."""
    cut = WideCut.best(stage, target) if stage.wide else NarrowCut.best(stage, target)
    branches = [_storing_sums(branch, cut) for branch in stage.branches] if cut.splits > 1 else stage.branches
    shares, awaited = cut.shares(branches), () if stage.wide else awaited  # the arena has no room to fetch early
    yield [
        _cut_branch(cut, branch, share, split, awaited)
        for split in range(cut.splits)
        for branch, share in zip(branches, shares, strict=True)
    ]
    if cut.splits > 1:
        sums = [_summing_splits(store, branch, cut) for branch in stage.branches for store in branch.stores]
        yield [cut_map(loop, (), target, _SUM_WORK) for loop in sums]


def _split_sums(sums: Buffer, splits: int) -> Buffer:
    return Buffer(f"{sums}_splits", sums.dtype, splits * sums.size)


def _storing_sums(branch: Branch, cut: ProductCut) -> Branch:
    shape = cut.stage.x.shape[0], branch.columns
    at = flatten(axes(shape), shape)
    stores = [
        Loop(_split_sums(sums, cut.splits), axes(shape), cut.step[0] * sums.size + at, Read(sums, at))
        for sums, _ in branch.weights
    ]
    return replace(branch, stores=tuple(stores))


def _summing_splits(store: Loop, branch: Branch, cut: ProductCut) -> Loop:
    def total(sums: Buffer, offset: Index) -> Scalar:
        splits = _split_sums(sums, cut.splits)
        return folded("add", [Read(splits, offset + split * sums.size) for split in range(cut.splits)])

    return replace(store, value=_with_sums(store.value, branch, total))


def _with_sums(value: Scalar, branch: Branch, found: Callable[[Buffer, Index], Scalar]) -> Scalar:
    def rule(expr: Expr) -> Scalar | None:
        if isinstance(expr, Read) and isinstance(expr.source, Buffer) and expr.source in dict(branch.weights):
            return found(expr.source, expr.offset)
        return None

    return rewrite(value, rule)


def _cut_branch(cut: ProductCut, branch: Branch, share: int, split: int, awaited: Collection[Buffer]) -> Script:
    script = Script.within(cut.target, prod(cut.grid(branch, share)), awaited)
    sums, pitch = cut.multiply(script, branch, share, split)
    (m, n), (first_row, first_column) = axes((cut.rows, share)), cut.corner(branch, share)
    row, column = first_row + m, first_column + n

    def own_share(store: Loop) -> Loop:
        point = dict(zip(store.axes, (row, column), strict=True))
        value = _with_sums(substitute(store.value, point), branch, lambda name, _: Read(sums[name], m * pitch + n))
        guards = guarded((row, cut.stage.x.shape[0]), (column, branch.columns))
        return Loop(store.target, (m, n), substitute(store.offset, point), value, guards)

    script.run_loops([own_share(store) for store in branch.stores], (split + 1) * cut.chunks - 1)
    return script
