"""Who computes a reduction, and how: unrolled for one thread, folded in bands of rows, or divided among warps."""

from collections.abc import Collection, Sequence
from math import prod

from ...ir.expr.index import Index, Quotient, Var, ceil_div, fixed
from ...ir.expr.scalar import Read, Reduce, Scalar, apply, below, folded, neutral, reads, uncast
from ...ir.expr.size import capacity, varies
from ...ir.expr.tree import E, Expr, rewrite, substitute, walk
from ...ir.loop import STEP, WORK_ITEM, Guard, has_common_terms
from ...ir.target import COMPUTE_THREADS

FEW_READS = 8
_SHORT_TERMS, _SHORT_EXPRESSIONS = 64, 2048
_LIGHT_EXPRESSIONS = 12  # in a term, such as a product of two casts
_BAND_ROWS = 8
_THREAD_POINTS = 64  # a short reduction with at least this many results is left to one thread for each


def warp_reductions(value: Scalar) -> list[Reduce]:
    return [expr for expr in walk(value) if isinstance(expr, Reduce) and needs_a_warp(expr)]


def reduces(expr: Expr) -> bool:
    return any(isinstance(inner, Reduce) for inner in walk(expr))


def needs_a_warp(reduce: Reduce) -> bool:
    if points_of(reduce) < _THREAD_POINTS or not is_short(reduce):
        return True
    # Unrolling common terms would save no reads, and its code would take longer to fetch than to run.
    return has_common_terms(reduce) and capacity(reduce.var.extent) > FEW_READS and points_of(reduce) < COMPUTE_THREADS


def loop_vars(variables: Collection[Var]) -> list[Var]:
    return sorted((var for var in variables if var.name not in (WORK_ITEM, STEP)), key=lambda var: var.name)


def points_of(value: Expr) -> int:
    """How many distinct values it may have within one work item."""
    return prod(capacity(var.extent) for var in loop_vars(value.free))


def unrolled(reduce: Reduce) -> Scalar:
    terms = range(int(reduce.var.extent))
    return folded(reduce.op, [substitute(reduce.body, {reduce.var: fixed(term)}) for term in terms])


def with_few_reads_unrolled(value: Scalar) -> Scalar:
    def rule(expr: Expr) -> Scalar | None:
        if not (isinstance(expr, Reduce) and isinstance(expr.var.extent, int) and expr.var.extent <= FEW_READS):
            return None
        if expr.var.extent == 1:
            return rewrite(unrolled(expr), rule)
        body = [inner for inner in walk(expr.body) if isinstance(inner, Scalar)]
        is_light = len(body) <= _LIGHT_EXPRESSIONS and not any(isinstance(inner, Reduce) for inner in body)
        return unrolled(expr) if is_light or isinstance(uncast(expr.body), Read) else None

    return rewrite(value, rule)


def is_short(reduce: Reduce) -> bool:
    """Whether one thread does it better than a warp: with all its terms in flight at once, and with vector reads."""
    terms, repeated = reduce.var.extent, [expr for expr in walk(reduce.body) if reduce.var in expr.free]
    return isinstance(terms, int) and terms <= _SHORT_TERMS and terms * len(repeated) <= _SHORT_EXPRESSIONS


def runs_down_columns(reduce: Reduce) -> bool:
    """Whether it reads a matrix in which neighbouring results are adjacent, and neighbouring terms are rows apart."""

    def is_columns(offset: Index) -> bool:
        strides = dict(offset.terms)
        across = any(isinstance(atom, Var) and atom.name.startswith("i") and n == 1 for atom, n in offset.terms)
        return across and strides.get(reduce.var, 0) > 1

    long = isinstance(reduce.var.extent, int) and reduce.var.extent > _SHORT_TERMS
    return long and reduce.var.extent % _BAND_ROWS == 0 and any(is_columns(read.offset) for read in reads(reduce))


def by_group(value: E, limits: Sequence[Guard] = ()) -> tuple[E, dict[Var, Index]]:
    """Replaces a variable that only a quotient uses with one for that quotient. Also gives what the new one stands for.

    So a norm of each head is computed once for the head, though its reader counts through all heads' elements.
    """
    free = value.free.difference(*(guard.index.free for guard in limits))
    for quotient in (expr for expr in walk(value) if isinstance(expr, Quotient)):
        var = quotient.dividend
        if isinstance(var, Var) and var in free and var.name.startswith("i") and not varies(var.extent):
            group = Var(var.name, quotient.bounds[1] + 1)
            if var not in (grouped := rewrite(value, {quotient: group}.get)).free:
                return grouped, {group: quotient}
    return value, {}


def in_bands(reduce: Reduce) -> tuple[Var, Scalar]:
    """A variable that counts bands of a few terms, and the fold of one band."""
    band, term = Var("band", reduce.var.extent // _BAND_ROWS), Var(reduce.var.name, _BAND_ROWS)
    return band, unrolled(Reduce(reduce.op, term, substitute(reduce.body, {reduce.var: term * band.extent + band})))


def one_warps_terms(reduce: Reduce, warp: Var) -> Reduce:
    """One of `warp.extent` equal runs of the terms. Where they do not come out even, neutral ones fill the last."""
    extent, warps = reduce.var.extent, int(warp.extent)
    even = extent % warps == 0
    var = Var(reduce.var.name, extent // warps if even else ceil_div(extent, warps))
    term = warp * var.extent + var
    if even:
        return Reduce(reduce.op, var, substitute(reduce.body, {reduce.var: term}))
    body = substitute(reduce.body, {reduce.var: term % extent})
    return Reduce(reduce.op, var, apply("where", below(term, extent), body, neutral(reduce.op, reduce.dtype)))
