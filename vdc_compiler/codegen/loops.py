"""A routine's loops as calls of the `map` and `reduce` templates.

To vectorise, each thread takes a few neighbouring points: the body is instantiated for each, and index arithmetic
shows which reads are then neighbours too, and which are the same.
"""

from collections.abc import Sequence

from ..ir.expr import substitute
from ..ir.index import Index, Var, ceil_div, round_up, unflatten
from ..ir.routines import Loop, Loops
from ..ir.scalar import Reduce, Scalar, folded, neutral
from ..ir.target import COMPUTE_THREADS
from .scalars import C_TYPES, Block, index_type, is_run, literal, operation, pointer

_WIDTHS = (1, 2, 4, 8)
_UNROLLED_LINES = 320  # code that every layer runs should stay in the instruction cache


def emit_loops(routine: Loops) -> list[str]:
    """Maps are as narrow as still lets all of them run at once: width adds latency, a second pass adds more."""
    maps = [loop for loop in routine.loops if not isinstance(loop.value, Reduce)]

    def fits(width: int) -> bool:
        return sum(round_up(ceil_div(loop.points, width), 32) for loop in maps) <= COMPUTE_THREADS

    widest = next(filter(fits, _WIDTHS), _WIDTHS[-1])
    lines, first = [], 0
    for loop in routine.loops:
        code, threads = (
            _reduce(loop, loop.value, first) if isinstance(loop.value, Reduce) else _map(loop, widest, first)
        )
        lines += code
        first = round_up(first + threads, 32) % COMPUTE_THREADS
    return lines


def _at(loop: Loop, point: Index) -> dict[Var, Index]:
    return dict(zip(loop.axes, unflatten(point, [axis.extent for axis in loop.axes]), strict=True))


def _lanes(loop: Loop, width: int) -> list[dict[Var, Index]]:
    return [_at(loop, Var("item", loop.points // width) * width + lane) for lane in range(width)]


def _can_widen(loop: Loop, width: int) -> bool:
    if loop.points % width or not loop.target.aligned:
        return False
    lanes = _lanes(loop, width)
    for guard in loop.guards:
        indices = [substitute(guard.index, lane) for lane in lanes]
        if len(set(indices)) > 1 and not (is_run(indices) and guard.limit % width == 0):
            return False
    return is_run([substitute(loop.offset, lane) for lane in lanes])


def _map(loop: Loop, widest: int, first: int) -> tuple[list[str], int]:
    width = max(width for width in _WIDTHS if width == 1 or (width <= widest and _can_widen(loop, width)))
    lanes, items = _lanes(loop, width), loop.points // width
    body = _body(loop, lanes[0], [substitute(loop.value, lane) for lane in lanes])
    count, item_type = _counter(items)
    unroll = _unroll(ceil_div(items, COMPUTE_THREADS), body)
    call = f"map<{count}, {first}, {unroll}>(engine, {_target(loop)}, [&]({item_type} item, bool& early)"
    return _call(call, loop, width, body), items


def _reduce(loop: Loop, reduce: Reduce, first: int) -> tuple[list[str], int]:
    extent = reduce.var.extent
    width = max(width for width in _WIDTHS if width == 1 or (extent % width == 0 and extent // width >= 32))
    term, point = Var("term", extent // width), _lanes(loop, 1)[0]
    values = [substitute(reduce.body, point | {reduce.var: term * width + lane}) for lane in range(width)]
    body = _body(loop, point, [folded(reduce.op, values)])
    lanes = min(1 << term.extent.bit_length() - 1, 32)
    (count, item_type), c_type = _counter(loop.points), C_TYPES[reduce.dtype]
    shape = f"{count}, {term.extent}, {lanes}, {first}, {_unroll(ceil_div(term.extent, lanes), body)}"
    fold = f"[]({c_type} a, {c_type} b) -> {c_type} {{ return {operation(reduce.op, 'a', 'b')}; }}"
    start = literal(neutral(reduce.op, reduce.dtype))
    call = f"reduce<{shape}>(engine, {_target(loop)}, {start}, {fold}, [&]({item_type} item, int term, bool& early)"
    return _call(call, loop, 1, body), loop.points * lanes


def _target(loop: Loop) -> str:
    return (
        f"Polled<{C_TYPES[loop.target.dtype]}>{{{pointer(loop.target)}}}"
        if loop.target.polled
        else pointer(loop.target)
    )


def _counter(items: int) -> tuple[str, str]:
    c_type = index_type(Var("item", items))
    return f"{items}{'ll' if c_type == 'i64' else ''}", c_type


def _unroll(rounds: int, body: Sequence[str]) -> int:
    most = min(max(_UNROLLED_LINES // len(body), 1), 8)
    return ceil_div(rounds, ceil_div(rounds, most))


def _body(loop: Loop, point: dict[Var, Index], values: Sequence[Scalar]) -> list[str]:
    block = Block()
    for guard in loop.guards:
        (index,) = block.emit(substitute(guard.index, point))
        block.lines.append(f"if ({index} >= {guard.limit}) return {{}};")
    offset, *names = block.emit(substitute(loop.offset, point), *values)
    return [*block.lines, f"return {{true, {offset}, {{{{{', '.join(names)}}}}}}};"]


def _call(opening: str, loop: Loop, width: int, body: Sequence[str]) -> list[str]:
    return [f"{opening} -> Point<{C_TYPES[loop.target.dtype]}, {width}> {{", *(f"  {line}" for line in body), "});"]
