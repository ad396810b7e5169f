"""Division and remainders as primitives, with the bits that eager gives on each device.

The CPU divides. CUDA multiplies by the reciprocal of a divisor that is a number, which may round the other way.
A divisor that is a tensor on the host counts as a number there, but an op on two devices is never decomposed.
"""

from __future__ import annotations

import math
from typing import Any

from jitcore.ir import prims
from jitcore.ir.sizes import Expression, Formula
from jitcore.ir.values import Proxy
from jitcore.passes.decompose.pointwise import elementwise, term
from jitcore.passes.decompose.terms import PrimBuilder, TensorExpr, require, rounded, rule


def takes_reciprocals(result: Proxy) -> bool:
    return result.device.type == "cuda" and result.dtype.is_floating_point


def _reciprocal(number: Any) -> Any:
    """Return the reciprocal in float64, as CUDA's true division takes it before rounding it to the op's type."""
    if isinstance(number, Expression):
        return Formula("(1.0 / {0} if {0} else math.copysign(math.inf, {0}))", (number,))
    return 1.0 / number if number else math.copysign(math.inf, number)


def _divide(a: Any, b: Any) -> TensorExpr:
    return (a if isinstance(a, TensorExpr) else rounded(a, b.dtype)) / b


def _is_power_of_two(number: Any) -> bool:
    """Return whether a number is a constant whose reciprocal is exact in float32."""
    return not isinstance(number, Expression) and abs(math.frexp(number)[0]) == 0.5 and 2**-64 < abs(number) < 2**64


def _is_safe_divisor(b: Any) -> bool:
    """Eager raises on integer division by zero, and a kernel could not."""
    return b > 0 if isinstance(b, Expression) else not isinstance(b, TensorExpr) and b not in (0, -1)


def _fmod(a: Any, b: Any) -> TensorExpr:
    require(isinstance(a, TensorExpr) and (a.dtype.is_floating_point or _is_safe_divisor(b)))
    return a.fmod(b)


def _signs_differ(rest: TensorExpr, b: Any) -> TensorExpr:
    return rest.ne(0) & (rest < 0).ne(term(b, rest) < 0)


def _remainder(a: Any, b: Any) -> TensorExpr:
    rest = _fmod(a, b)
    return _signs_differ(rest, b).where(rest + b, rest)


def _floor_divide(a: TensorExpr, b: Any) -> TensorExpr:
    rest = _fmod(a, b)
    if not a.dtype.is_floating_point:
        return a.quotient(b) - _signs_differ(rest, b).to(a.dtype)
    exact = (a - rest) / b - _signs_differ(rest, b).to(a.dtype)
    nearest = exact.floor() + (exact - exact.floor() > 0.5).to(a.dtype)
    return term(b, a).eq(0).where(a / b, exact.eq(0).where(a.full(0).copysign(a / b), nearest))


@rule("div", "floor_divide", "remainder", "fmod")
def _division(e: PrimBuilder, a: Any, b: Any, *, rounding_mode: str | None = None, divides: bool = False) -> Any:
    """`divides` is set for the foreach kernels that divide by numbers on CUDA too."""
    name = e.name.rstrip("_")
    multiplies = takes_reciprocals(e.out) and not (isinstance(b, TensorExpr) or divides)
    if name == "div" and rounding_mode is None:
        if multiplies:
            return elementwise(lambda a, b: a * b, floats=True, wide=False)(e, a, _reciprocal(b))
        return elementwise(_divide, floats=True, wide=False)(e, a, b)
    require(e.out.dtype not in prims.HALVES)  # where eager rounds on the way differs by device
    if multiplies and rounding_mode == "trunc":  # this reciprocal is taken in the op's own type
        return elementwise(lambda a, b: (a * (1 / a.full(b))).trunc())(e, a, b)
    if multiplies and (rounding_mode == "floor" or name == "floor_divide"):
        require(_is_power_of_two(b))  # for other numbers, the bits depend on what torch's compiler contracted
    formula = {
        "floor": _floor_divide,
        "trunc": _truncating,
        "floor_divide": _floor_divide,
        "remainder": _remainder,
        "fmod": _fmod,
    }
    return elementwise(formula[rounding_mode or name])(e, a, b)


def _truncating(a: TensorExpr, b: Any) -> TensorExpr:
    if a.dtype.is_floating_point:
        return (a / b).trunc()
    require(_is_safe_divisor(b))
    return a.quotient(b)
