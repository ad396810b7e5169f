"""Rules for division and remainders, which give the same bits as eager on each device.

The CPU divides. CUDA multiplies by the reciprocal of a divisor that is a number, which may round the other way.
A divisor that is a tensor on the host counts as a number there, but an op on two devices is never decomposed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from jitcore.ir import prims
from jitcore.ir.sizes import Expression, Formula
from jitcore.ir.values import Proxy
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.pointwise import as_tensor, common_dtype, elementwise, keeps_precision
from jitcore.passes.decompose.rules import require, rule


def takes_reciprocals(result: Proxy) -> bool:
    """Return whether eager, to compute this result, multiplies by the reciprocal of a divisor that is a number."""
    return result.device.type == "cuda" and result.dtype.is_floating_point


def _reciprocal(number: Any) -> Any:
    """Return the reciprocal in float64, as CUDA's true division takes it before rounding it to the op's type."""
    if isinstance(number, Expression):
        return Formula("(1.0 / {0} if {0} else math.copysign(math.inf, {0}))", (number,))
    return 1.0 / number if number else math.copysign(math.inf, number)


def _divide(a: Any, b: Any) -> TensorExpr:
    return (a if isinstance(a, TensorExpr) else b.builder.operand(a, b.dtype)) / b


def _is_power_of_two(number: Any) -> bool:
    """Return whether a number is a constant whose reciprocal is exact in float32."""
    return not isinstance(number, Expression) and abs(math.frexp(number)[0]) == 0.5 and 2**-64 < abs(number) < 2**64


def _is_safe_divisor(b: Any) -> bool:
    """Return whether an integer divisor is a number that is known to be neither 0 nor -1.

    Eager raises on division by zero, which a kernel cannot do, and dividing the least integer by -1 overflows.
    """
    return b > 0 if isinstance(b, Expression) else not isinstance(b, TensorExpr) and b not in (0, -1)


def _fmod(a: Any, b: Any) -> TensorExpr:
    require(isinstance(a, TensorExpr) and (a.dtype.is_floating_point or _is_safe_divisor(b)))
    return a.fmod(b)


def _signs_differ(rest: TensorExpr, b: Any) -> TensorExpr:
    """Return where the `fmod` of a division is non-zero and differs in sign from `b`, so that flooring must adjust."""
    return rest.ne(0) & (rest < 0).ne(as_tensor(b, rest) < 0)


def _remainder(a: Any, b: Any) -> TensorExpr:
    rest = _fmod(a, b)
    return _signs_differ(rest, b).where(rest + b, rest)


def _floor_divide(a: TensorExpr, b: Any) -> TensorExpr:
    """Return `a // b` by the steps of eager's kernel, which for floats are those of Python's own `//`."""
    rest = _fmod(a, b)
    if not a.dtype.is_floating_point:
        return a.quotient(b) - _signs_differ(rest, b).to(a.dtype)
    exact = (a - rest) / b - _signs_differ(rest, b).to(a.dtype)
    nearest = exact.floor() + (exact - exact.floor() > 0.5).to(a.dtype)
    return as_tensor(b, a).eq(0).where(a / b, exact.eq(0).where(a.full(0).copysign(a / b), nearest))


def _trunc_divide(a: TensorExpr, b: Any) -> TensorExpr:
    if a.dtype.is_floating_point:
        return (a / b).trunc()
    require(_is_safe_divisor(b))
    return a.quotient(b)


def _trunc_by_reciprocal(a: TensorExpr, b: Any) -> TensorExpr:
    """Return CUDA's truncated quotient by a number. Unlike true division, it takes the reciprocal in the op's type."""
    return (a * (1 / a.full(b))).trunc()


@rule("div")
@rule("floor_divide", rounding_mode="floor")
def _div(builder: PrimBuilder, a: Any, b: Any, *, rounding_mode: str | None = None, divides: bool = False) -> Any:
    """Decompose a division. `per_tensor` sets `divides` for the foreach kernels that divide by numbers on CUDA too."""
    multiplies = takes_reciprocals(builder.out) and not (isinstance(b, TensorExpr) or divides)
    if rounding_mode is None:
        if multiplies:
            return elementwise(operator.mul, floats=True, upcast=False)(builder, a, _reciprocal(b))
        if (dtype := common_dtype(a, b)) in prims.HALVES and isinstance(a, TensorExpr) and keeps_precision(builder, b):
            return (a.to(dtype).upcast() / b.to(torch.float32)).to(dtype)
        return elementwise(_divide, floats=True, upcast=False)(builder, a, b)
    if rounding_mode == "trunc":
        return _in_full_precision(builder, a, b, formula=_trunc_by_reciprocal if multiplies else _trunc_divide)
    # For other numbers, CUDA's bits depend on which steps its compiler has contracted into multiply-adds.
    require(not multiplies or _is_power_of_two(b))
    return _in_full_precision(builder, a, b, formula=_floor_divide)


@rule("remainder", formula=_remainder)
@rule("fmod", formula=_fmod)
def _in_full_precision(builder: PrimBuilder, a: Any, b: Any, *, formula: Callable[..., TensorExpr]) -> Any:
    """Apply a formula of several steps. Half types are declined, since where eager rounds them differs by device."""
    require(builder.out.dtype not in prims.HALVES)
    return elementwise(formula)(builder, a, b)
