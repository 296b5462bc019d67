"""Expressions as straight-line C: one constant for each distinct subexpression, and neighbouring reads as one."""

import struct
from collections.abc import Sequence
from math import isfinite

import torch

from ..ir.expr.argument import Argument
from ..ir.expr.index import Affine, Checked, Division, Given, Index, Quotient, Times, Var, fixed
from ..ir.expr.scalar import FLOAT_FUNCTIONS, HALF_TYPES, Apply, Buffer, Cast, Const, Local, Position, Read
from ..ir.expr.size import Extent, spelled, tree
from ..ir.expr.tree import Expr, walk

C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_CALLS = {name: name for name in (*FLOAT_FUNCTIONS, "pow", "maximum", "minimum", "ordinal")}
_CALLS |= {"round": "rint", "abs": "absolute", "bitwise_not": "complement", "neg": "-"}
_CALLS |= {"bitwise_left_shift": "shifted_left", "bitwise_right_shift": "shifted_right"}
_SIZES = {"symbol": "engine.size({})", "add": "({} + {})", "mul": "({} * {})", "floordiv": "floor_div({}, {})"}
_SIZES |= {"max": "max({}, {})", "min": "min({}, {})"}


def size(extent: Extent) -> str:
    return str(extent) if isinstance(extent, int) else spelled(tree(extent), _SIZES, "{}ll")


def operation(op: str, *args: str) -> str:
    if op == "where":
        return "{} ? {} : {}".format(*args)
    return f" {_INFIX[op]} ".join(args) if op in _INFIX else f"{_CALLS[op]}({', '.join(args)})"


def literal(value: Const) -> str:
    number, c_type = value.value, C_TYPES[value.dtype]
    if value.dtype in HALF_TYPES:
        return f"cast<{c_type}>({literal(Const(number, torch.float32))})"
    if not value.dtype.is_floating_point:
        return f"({c_type})({int(number)}{'ll' if number >= -(1 << 62) else 'ull'})"
    if not isfinite(number):
        return f"({c_type})(__longlong_as_double({struct.unpack('Q', struct.pack('d', number))[0]:#x}ull))"
    return f"({number!r}{'f' if value.dtype == torch.float32 else ''})"


def pointer(memory: Buffer | Local) -> str:
    """After encoding, a buffer's name is its operand's number."""
    return f"arena<{C_TYPES[memory.dtype]}>({memory.start_bytes})" if isinstance(memory, Local) else f"p{memory.name}"


def index_type(index: Index) -> str:
    reach = abs(index.constant) + sum(abs(factor) * max(map(abs, atom.bounds)) for atom, factor in index.terms)
    return "int" if reach < 1 << 30 else "i64"


class Block:
    """A run of C statements, in which equal subexpressions are computed once."""

    def __init__(self, wants_polls: str = "true") -> None:
        """Where the condition `wants_polls` is false, polled buffers read as zeros."""
        self._wants_polls = wants_polls
        self.lines: list[str] = []
        self._names: dict[Expr, str] = {}
        self._packs: dict[Read, str] = {}  # by their first element

    def emit(self, *roots: Expr) -> list[str]:
        """Append the code for these expressions, and return their names."""
        exprs = list(walk(*roots))
        present = {expr for expr in exprs if isinstance(expr, Read)}
        for expr in exprs:
            if expr not in self._names and not isinstance(expr, Affine):  # a sum is written where it is used
                self._names[expr] = self._read(expr, present) if isinstance(expr, Read) else self._value(expr)
        return [self._name(root) for root in roots]

    @property
    def polls(self) -> list[str]:
        """The names of what it has read from polled buffers."""
        return [name for first, name in self._packs.items() if first.source.polled]

    def _define(self, c_type: str, code: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {c_type} {name} = {code};")
        return name

    def _name(self, expr: Expr) -> str:
        if not isinstance(expr, Affine):
            return self._names[expr]
        suffix = "ll" if index_type(expr) == "i64" else ""
        terms = [
            self._names[atom] + (f" * {factor}{suffix}" if suffix or factor != 1 else "") for atom, factor in expr.terms
        ]
        return " + ".join([*terms, f"{expr.constant}{suffix}"] if expr.constant or not terms else terms)

    def _value(self, expr: Expr) -> str:
        args = [self._name(child) for child in expr.children]
        match expr:
            case Var(name):
                return name
            case Argument():
                return "x"
            case Const():
                return literal(expr)
            case Given():
                return self._define(index_type(expr), size(expr.size))
            case Times():
                return self._define(index_type(expr), f"{args[0]} * {size(expr.size)}")
            case Division(dividend, divisor):
                unsigned = "u32" if index_type(dividend) == "int" else "u64"
                sign = "/" if isinstance(expr, Quotient) else "%"
                return self._define(index_type(expr), f"{unsigned}({args[0]}) {sign} {size(divisor)}")
            case Checked(extent=extent):
                return self._define(index_type(expr), f"engine.checked({args[0]}, {size(extent)})")
            case Position():
                return self._define("i64", args[0])
            case Cast(dtype=dtype):
                return self._define(C_TYPES[dtype], f"cast<{C_TYPES[dtype]}>({args[0]})")
            case Apply(op=op, dtype=dtype):
                return self._define(C_TYPES[dtype], operation(op, *args))
        raise AssertionError(f"`decompose` has left {expr} inside a loop")

    def _read(self, read: Read, present: set[Read]) -> str:
        """Reads the widest aligned vector that holds this element and only others that are `present`."""
        source, offset = read.source, read.offset
        for width in (8, 4, 2, 1) if source.aligned else (1,):
            lane = offset.constant % width
            pack = (Read(source, offset + (other - lane)) for other in range(width))
            if is_multiple(offset - lane, width) and present.issuperset(pack):
                break
        first = Read(source, offset - lane)
        if first not in self._packs:
            address = f"{pointer(source)} + ({self._name(first.offset)})"
            call = f"poll<{width}>({address}, {self._wants_polls})" if source.polled else f"read<{width}>({address})"
            self._packs[first] = self._define("auto", call)
        return f"{self._packs[first]}.at[{lane}]"


def is_multiple(index: Index, unit: int) -> bool:
    return index % unit is fixed(0)


def is_run(indices: Sequence[Index]) -> bool:
    """Whether the indices are consecutive and start at a multiple of their count, so that they form one vector."""
    return is_multiple(indices[0], len(indices)) and all(index is indices[0] + n for n, index in enumerate(indices))
