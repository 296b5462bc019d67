"""Divisions that round, and their remainders. What an integer divided by zero gives is not defined, as on CUDA."""

from typing import Any

from ...ir.expr.scalar import Const, Scalar, apply, math_type
from ...ir.expr.view import View
from .pointwise import pointwise
from .table import Context, Operand, aten, in_type, lowers


def _truncated(a: Scalar, b: Scalar) -> Scalar:
    """The quotient of integers, rounded towards zero."""
    if isinstance(b, Const) and abs(b.value) > 1:
        return a / b
    trivial = apply("le", b, 1) & apply("le", -1 if b.dtype.is_signed else 0, b)  # C traps on 0, may overflow on -1.
    return apply("where", trivial, a * b, a / apply("where", trivial, 1, b))


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    return apply("fmod", a, b) if a.dtype.is_floating_point else a - _truncated(a, b) * b


def _rounded_up(a: Scalar, b: Scalar) -> Scalar:
    """Whether truncating the quotient gives more than its floor."""
    rest = _fmod(a, b)
    return apply("ne", rest, 0) & apply("ne", apply("lt", rest, 0), apply("lt", b, 0))


def _shift_of(divisor: Scalar) -> int | None:
    """The exponent of an integer that is a constant power of two, such as a page's length."""
    if not isinstance(divisor, Const) or divisor.dtype.is_floating_point or divisor.value < 2:
        return None
    return int(divisor.value).bit_length() - 1 if int(divisor.value).bit_count() == 1 else None


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    if shift := _shift_of(b):
        return apply("bitwise_and", a, (1 << shift) - 1)
    return apply("where", _rounded_up(a, b), _fmod(a, b) + b, _fmod(a, b))


def floored(a: Scalar, b: Scalar) -> Scalar:
    """Floor division. Floats go through the exact `fmod`, since `a / b` may round up to the next whole number."""
    if shift := _shift_of(b):
        return apply("bitwise_right_shift", a, shift)
    excess = _rounded_up(a, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return _truncated(a, b) - excess
    nearly_whole = (a - _fmod(a, b)) / b - excess
    whole = apply("floor", nearly_whole)
    whole += apply("lt", 0.5, nearly_whole - whole).to(a.dtype)
    return apply("where", apply("eq", b, 0), a / b, apply("copysign", whole, a / b))


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(cx: Context, a: Operand, b: Operand, rounding_mode: str | None) -> View:
    rounding = cx.out.dtype if isinstance(b, View) else math_type(cx.out.dtype)  # eager's type for the quotient

    def truncated(a: Scalar, b: Scalar) -> Scalar:
        return apply("trunc", (a / b).to(rounding).to(a.dtype)) if a.dtype.is_floating_point else _truncated(a, b)

    formulas: dict[str | None, Any] = {None: Scalar.__truediv__, "trunc": truncated, "floor": floored}
    return pointwise(cx, formulas[rounding_mode], a, b)


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(cx: Context, a: Operand, b: Operand) -> View:
    return pointwise(cx, floored, a, b)


def _in_result_type(cx: Context, *operands: Operand) -> list[View]:
    """Eager rounds a Python number to the half type before taking a remainder, unlike in other arithmetic."""
    return [in_type(x, cx.out.dtype) for x in operands]


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(cx: Context, a: Operand, b: Operand) -> View:
    return pointwise(cx, _fmod, *_in_result_type(cx, a, b))


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(cx: Context, a: Operand, b: Operand) -> View:
    return pointwise(cx, _remainder, *_in_result_type(cx, a, b))
