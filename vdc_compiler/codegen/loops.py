"""A routine's loops as calls of the `map` and `reduce` templates.

To vectorise, each thread takes a few neighbouring points: the body is instantiated for each, and index arithmetic
shows which reads are then neighbours too, and which are the same.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from math import inf
from operator import floordiv
from typing import NamedTuple

from ..ir.expr.index import Checked, Index, Var, ceil_div, counted_out, fixed, unflatten
from ..ir.expr.scalar import Buffer, Read, Reduce, Scalar, buffers, folded, neutral, reads
from ..ir.expr.size import Extent, ample, bounds, capacity, typical, varies
from ..ir.expr.tree import substitute, walk
from ..ir.loop import Guard, Loop, has_common_terms, is_long
from ..ir.target import COMPUTE_WARPS
from .scalars import C_TYPES, Block, index_type, is_run, literal, operation, pointer, size

_WIDTHS = (1, 2, 4, 8)
_MAX_VECTOR_EXPRESSIONS = 2048  # in a body, over all of its lanes; with more, NVRTC takes too long

# Unrolling hides the latency of reads, but every layer has to fetch the code again: it pays only for global memory.
_UNROLLED_LINES, _UNROLLED_LINES_IN_ARENA, _MAX_UNROLL = 200, 64, 12
_LONG_LOOP_LINES = 3  # times as many
_WARP_PASS = 32 * _WIDTHS[-1] * _MAX_UNROLL  # the most elements that a warp has in flight


@dataclass(frozen=True)
class _Team:
    """The warps that run one loop."""

    first_warp: int
    warps: int

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def __str__(self) -> str:
        return f"Team<{self.first_warp}, {self.warps}>"


class _Count(NamedTuple):
    """Of a loop's items or terms."""

    code: str
    c_type: str
    least: int
    most: int


def emit_loops(loops: Sequence[Loop]) -> list[str]:
    copies = {loop: lines for loop in loops if loop.in_background and (lines := _copy(loop))}
    lines = _side_by_side([loop for loop in loops if loop not in copies])
    return [*chain(*copies.values()), *lines, "await_background_copies();"] if copies else lines


def _copy(loop: Loop) -> list[str] | None:
    """The loop as asynchronous copies of 16 bytes, if that is all it does."""
    width, read = 16 // loop.target.dtype.itemsize, loop.value
    if not (isinstance(read, Read) and isinstance(read.source, Buffer) and read.source.aligned) or loop.guards:
        return None
    if any(source.polled for source in buffers(read)) or not _can_vectorise(loop, width):
        return None
    lanes, block = _lanes(loop, width), Block()
    if not is_run([substitute(read.offset, lane) for lane in lanes]):
        return None
    to, at = block.emit(*(substitute(offset, lanes[0]) for offset in (loop.offset, read.offset)))
    copy = f"copy_vector({pointer(loop.target)} + ({to}), {pointer(read.source)} + ({at}));"
    return _call(f"for_vectors({loop.points // width}, [&](int item)", [*block.lines, copy])


def _side_by_side(loops: Sequence[Loop]) -> list[str]:
    """A long loop among many short ones gets all the warps first. Beside them, it would take many trips to memory."""
    most = _WARP_PASS * max(COMPUTE_WARPS + 1 - len(loops), 1) if 2 * len(loops) > COMPUTE_WARPS else inf
    lines = []
    for some in ([loop for loop in loops if loop.work > most], [loop for loop in loops if loop.work <= most]):
        for first in range(0, len(some), COMPUTE_WARPS):
            side_by_side = some[first : first + COMPUTE_WARPS]
            for loop, team in zip(side_by_side, _teams(side_by_side), strict=True):
                lines += _loop(loop, team)
    return lines


def _loop(loop: Loop, team: _Team) -> list[str]:
    """A guard on rows shortens the loop where it can. As a branch, it would make each point wait for its own reads."""
    outer = next((axis for axis in loop.axes if axis.extent != 1), Var("", 1))
    length_varies = varies(*(axis.extent for axis in loop.axes if axis is not outer))  # of a row
    # One that reads data stays behind the others, which may be what makes that data valid.
    on_rows = [guard for guard in loop.guards if (length_varies or varies(guard.limit)) and not buffers(guard.index)]
    uniform = [guard for guard in on_rows if guard.index.free.isdisjoint(loop.axes)]
    cutting = [guard for guard in on_rows if (guard.index - outer).free.isdisjoint(loop.axes) and guard not in uniform]

    block, width = Block(), 1 if isinstance(loop.value, Reduce) else _width(loop, team)
    items = _count_within(cutting, outer, loop.points, width, block) if cutting else _count(loop.points // width)
    conditions = [f"{block.emit(guard.index)[0]} < {size(guard.limit)}" for guard in uniform]
    rest = replace(loop, guards=tuple(guard for guard in loop.guards if guard not in (*uniform, *cutting)))
    call = _reduce(rest, loop.value, team, items) if isinstance(loop.value, Reduce) else _map(rest, width, team, items)
    if conditions:
        call[0] = f"if ({' && '.join(conditions)}) {call[0]}"
    return ["{", *(f"  {line}" for line in (*block.lines, *call)), "}"] if block.lines else call


def _teams(loops: Sequence[Loop]) -> list[_Team]:
    """Each loop has a warp, and each further warp goes to the loop whose warps have the most to do."""
    warps = [1] * len(loops)

    def burden(number: int) -> float:
        loop = loops[number]
        return loop.work / warps[number] if min(typical(loop.points), loop.work / 32) > warps[number] else 0

    while sum(warps) < COMPUTE_WARPS and burden(busiest := max(range(len(loops)), key=burden)):
        warps[busiest] += 1
    return list(map(_Team, accumulate(warps, initial=0), warps))


def _at(loop: Loop, point: Index) -> dict[Var, Index]:
    shape = [axis.extent for axis in loop.axes]
    if not varies(*shape):
        return dict(zip(loop.axes, unflatten(point, shape), strict=True))
    outer = next(number for number, extent in enumerate(shape) if extent != 1)  # it needs no remainder
    inner = shape[outer + 1 :]
    # One extent at a time, so that the lanes of a vector are seen to share the quotient by one that varies.
    quotient = functools.reduce(floordiv, reversed(inner), point)
    coordinates = *[fixed(0)] * outer, quotient, *counted_out(point, inner)
    return dict(zip(loop.axes, coordinates, strict=True))


def _lanes(loop: Loop, width: int) -> list[dict[Var, Index]]:
    return [_at(loop, Var("item", loop.points // width) * width + lane) for lane in range(width)]


def _can_vectorise(loop: Loop, width: int) -> bool:
    if loop.points % width != 0 or not loop.target.aligned:
        return False
    lanes = _lanes(loop, width)
    for guard in loop.guards:
        indices = [substitute(guard.index, lane) for lane in lanes]
        if len(set(indices)) > 1 and not (is_run(indices) and guard.limit % width == 0):
            return False
    return is_run([substitute(loop.offset, lane) for lane in lanes])


def _width(loop: Loop, team: _Team) -> int:
    """The narrowest vectors with which one pass is enough. Width adds latency, but a second pass adds more."""
    most = _MAX_VECTOR_EXPRESSIONS // len(list(walk(loop.value)))
    enough = [width for width in _WIDTHS if typical(loop.points) <= width * team.threads]
    # Where no trip to memory is saved, a vector of more than 16 bytes only meets in the banks with its neighbours'.
    widest = _WIDTHS[-1] if buffers(*loop.exprs) else 16 // loop.target.dtype.itemsize
    preferred = *enough, *reversed([width for width in _WIDTHS if width not in enough and width <= widest])
    return next(width for width in preferred if width == 1 or (width <= most and _can_vectorise(loop, width)))


def _map(loop: Loop, width: int, team: _Team, items: _Count) -> list[str]:
    lanes = _lanes(loop, width)
    body = _body(loop, lanes[0], [substitute(loop.value, lane) for lane in lanes], width)
    rounds = _rounds(loop, items, team.threads, _unroll(loop, loop.points // width, team.threads, width, body))
    call = f"map<{team}, {rounds}>(engine, {_target(loop)}, {items.code}, [&]({items.c_type} item, bool exists)"
    return _call(call, body)


def _reduce(loop: Loop, reduce: Reduce, team: _Team, items: _Count) -> list[str]:
    extent = reduce.var.extent
    # With fewer lanes for each result, a warp takes fewer turns. Only common terms are then free of bank conflicts.
    most = min(max(team.threads // typical(loop.points), 1), 32) if has_common_terms(reduce) else 32
    width = max(width for width in _WIDTHS if width == 1 or (extent % width == 0 and typical(extent) // width >= most))
    term, point = Var("term", extent // width), _lanes(loop, 1)[0]
    values = [substitute(reduce.body, point | {reduce.var: term * width + lane}) for lane in range(width)]
    body = _body(loop, point, [folded(reduce.op, values)], 1)
    lanes = 1 << min(typical(term.extent), most).bit_length() - 1
    terms, c_type = _count(term.extent), C_TYPES[reduce.dtype]
    shape = f"{lanes}, {team}, {_rounds(loop, terms, lanes, _unroll(loop, term.extent, lanes, width, body))}"
    fold = f"[]({c_type} a, {c_type} b) -> {c_type} {{ return {operation(reduce.op, 'a', 'b')}; }}"
    start = literal(neutral(reduce.op, reduce.dtype))
    call = f"reduce<{shape}>(engine, {_target(loop)}, {items.code}, {terms.code}, {start}, {fold}"
    return _call(f"{call}, [&]({items.c_type} item, {terms.c_type} term, bool exists)", body)


def _target(loop: Loop) -> str:
    return (
        f"Polled<{C_TYPES[loop.target.dtype]}>{{{pointer(loop.target)}}}"
        if loop.target.polled
        else pointer(loop.target)
    )


def _count(items: Extent) -> _Count:
    c_type = index_type(Var("item", items))
    return _Count(f"{c_type}({size(items)})", c_type, *bounds(items))


def _count_within(guards: Sequence[Guard], outer: Var, points: Extent, width: int, block: Block) -> _Count:
    """The items up to where the first of these guards ends the outermost axis."""
    row, ends = points // outer.extent, [outer - guard.index + guard.limit for guard in guards]
    if all(end.bounds[1] > bounds(outer.extent)[0] for end in ends):
        ends.append(fixed(outer.extent))
    wide = "i64" if any(index_type(end * capacity(row)) == "i64" for end in ends) else "int"
    rows = functools.reduce("min({}, {})".format, (f"{wide}({name})" for name in block.emit(*ends)))
    least, most = (min(end.bounds[side] for end in ends) * bounds(row)[side] // width for side in (0, 1))
    c_type = index_type(Var("item", points // width))
    return _Count(f"{c_type}(max({rows}, {wide}(0)) * {size(row)} / {width})", c_type, max(least, 0), most)


def _rounds(loop: Loop, count: _Count, threads: int, unroll: int) -> str:
    polls = "true" if any(source.polled for source in buffers(*loop.exprs)) else "false"
    if count.most <= unroll * threads:
        return f"Rounds<{unroll}, {count.least // threads}, true, {polls}>"
    is_even = count.least == count.most and count.most % (unroll * threads) == 0
    return f"Rounds<{unroll}, {unroll * is_even}, false, {polls}>"


def _unroll(loop: Loop, count: Extent, threads: int, width: int, body: Sequence[str]) -> int:
    """A scalar loop assumes a large size where one varies. For a vector loop, that would waste work on short ones."""
    rounds = ceil_div(typical(count) if width > 1 else ample(count), threads)
    lines = _UNROLLED_LINES if buffers(*loop.exprs) else _UNROLLED_LINES_IN_ARENA
    lines *= _LONG_LOOP_LINES if is_long(loop.terms) and isinstance(loop.target, Buffer) and width > 1 else 1
    statements = 1 + sum(line.lstrip().startswith(("const", "if")) for line in body)
    most = min(max(lines // statements, 1), _MAX_UNROLL)
    return ceil_div(rounds, ceil_div(rounds, most))


def _body(loop: Loop, point: dict[Var, Index], values: Sequence[Scalar], width: int) -> list[str]:
    """It reads global memory, and returns a function for the rest. Behind a guard, that function reads too."""
    offset = substitute(loop.offset, point)
    indices = (expr for expr in walk(offset, *values) if isinstance(expr, Checked))
    polls_indices = any(source.polled for source in buffers(*indices))  # made from zeros, those might be out of range
    block = Block("true" if polls_indices else "exists")
    if not loop.guards:
        block.emit(*(read for read in reads(offset, *values) if isinstance(read.source, Buffer)))
    fetching = len(block.lines)
    for guard in loop.guards:
        (index,) = block.emit(substitute(guard.index, point))
        block.lines.append(f"if ({index} >= {size(guard.limit)}) return {{}};")
    place, *names = block.emit(offset, *values)

    rest = [*block.lines[fetching:], *(f"unwritten |= is_unwritten({name});" for name in block.polls)]
    rest.append(f"return {{true, {place}, {{{{{', '.join(names)}}}}}}};")
    opening = f"return [=, &engine](bool& unwritten) -> Point<{C_TYPES[loop.target.dtype]}, {width}> {{"
    return [*block.lines[:fetching], opening, *(f"  {line}" for line in rest), "};"]


def _call(opening: str, body: Sequence[str]) -> list[str]:
    return [f"{opening} {{", *(f"  {line}" for line in body), "});"]
