"""Rules for elementwise arithmetic, comparisons and selections, and the helpers that other elementwise rules use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from jitcore._torch import settings
from jitcore.ir import prims
from jitcore.ir.sizes import Expression, hint, hints
from jitcore.ir.values import leaves, map_leaves
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.rules import RULES, Rule, require, require_signature, rule

LOG2_E = math.log2(math.e)


def common_dtype(*operands: Any) -> torch.dtype:
    """Return the dtype that eager promotes these tensors and numbers to. `torch.result_type` would need real tensors.

    The highest category wins: floating point, then integer, then bool. Within that category, tensors with dimensions
    outrank those without, which outrank Python numbers.
    """

    def category(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype is not torch.bool)

    of_number = {bool: torch.bool, int: torch.int64, float: settings.for_compiler().default_dtype}
    tiers = (
        [x.dtype for x in operands if isinstance(x, TensorExpr) and x.ndim],
        [x.dtype for x in operands if isinstance(x, TensorExpr) and not x.ndim],
        [of_number[type(x)] for x in hints(operands) if type(x) in of_number],
    )
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=category)


def elementwise(formula: Callable[..., Any], *, floats: bool = False, upcast: bool = True) -> Rule:
    """Return a rule that casts the op's tensors to the dtype of its result, and then calls `formula` on its arguments.

    With `floats`, the rule declines all but floating-point results, and without it only boolean ones. With `upcast`,
    half types reach the formula as float32, so that a formula of several primitives rounds once, as eager does.
    """

    def apply(builder: PrimBuilder, /, *args: Any, **kwargs: Any) -> Any:
        require_signature(formula, *args, **kwargs)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, TensorExpr)]
        dtype = common_dtype(*tensors) if builder.in_place else builder.out.dtype
        require(dtype.is_floating_point if floats else dtype is not torch.bool)
        target = prims.compute_dtype(dtype) if upcast else dtype
        args, kwargs = map_leaves(lambda x: x.to(dtype).to(target) if isinstance(x, TensorExpr) else x, (args, kwargs))
        return formula(*args, **kwargs)

    return apply


def define_elementwise(table: dict[str, Callable[..., Any]], **options: bool) -> None:
    """Register a rule for each op name and formula in the table. The options are those of `elementwise`."""
    RULES.update({name: elementwise(formula, **options) for name, formula in table.items()})


def may_approximate(x: TensorExpr, *, cancels: bool = False) -> bool:
    """Return whether an op may use a GPU's approximate instructions, because its result has a half type.

    Such a kernel moves so few bytes that an exact division and exponential would take longer than its loads. A
    formula that `cancels` near a root needs more spare digits than float32 has over float16.
    """
    return not x.builder.for_cpu and x.builder.out.dtype in ((torch.bfloat16,) if cancels else prims.HALVES)


def as_tensor(x: Any, like: Any) -> TensorExpr:
    """Return `x` if it is a tensor, and otherwise a constant with the dtype of the tensor `like`."""
    return x if isinstance(x, TensorExpr) else like.full(x)


def is_nan(x: TensorExpr) -> TensorExpr:
    return x.ne(x)


def sign(x: TensorExpr) -> TensorExpr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def clamp(x: TensorExpr, min: Any = None, max: Any = None) -> TensorExpr:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def scaled(x: Any, factor: Any) -> Any:
    """Return `x * factor`, without a primitive if the factor is 1."""
    return x if factor == 1 else x * factor


def add_product(x: Any, a: TensorExpr, b: Any) -> TensorExpr:
    """Return `x + a * b` inside one op. Eager's kernels do not round that product, so it cannot overflow either."""
    return a.fma(b, x) if a.dtype.is_floating_point else x + a * b


def _upcast(x: Any) -> Any:
    """Return a tensor as float32 if it has a half type. A number is returned as it is."""
    return x.upcast() if isinstance(x, TensorExpr) else x


def keeps_precision(builder: PrimBuilder, b: Any) -> bool:
    """Return whether eager multiplies or divides a half type by the tensor `b` without first rounding `b` to that type.

    The CPU's kernels treat a second operand with one element as they treat a Python number.
    """
    return builder.for_cpu and isinstance(b, TensorExpr) and b.proxy.numel == 1


def _with_rounded_numbers(builder: PrimBuilder, a: Any, b: Any, *, formula: Callable[..., TensorExpr]) -> TensorExpr:
    """Apply a formula for floats to two operands, of which eager first rounds a number to the result's dtype."""
    a, b = (builder.operand(x, builder.out.dtype) if not isinstance(x, TensorExpr) else x for x in (a, b))
    return elementwise(formula, floats=True)(builder, a, b)


@rule("pow")
def _power(builder: PrimBuilder, base: Any, exponent: Any) -> TensorExpr:
    require(not isinstance(exponent, Expression))  # eager has special formulas for the exponents in `_POWERS`
    require(exponent != 0)  # a constant would drop the base, and with it the check of any index that the base reads by
    dtype = builder.out.dtype
    # For float16 the CPU takes no square root, which would differ from a power at -inf and at -0.
    takes_root = exponent in (0.5, -0.5) and not (builder.for_cpu and dtype is torch.float16)
    if exponent in (1, 2, 3) or (dtype.is_floating_point and (takes_root or exponent in (-1, -2))):
        return elementwise(_POWERS[exponent])(builder, base)
    return _with_rounded_numbers(builder, base, exponent, formula=_primitive("pow", 2))


_POWERS: dict[Any, Callable[[TensorExpr], TensorExpr]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _lerp(a: TensorExpr, b: TensorExpr, weight: Any) -> TensorExpr:
    if not isinstance(weight, TensorExpr):
        return add_product(a, b - a, weight) if abs(weight) < 0.5 else add_product(b, b - a, weight - 1)
    is_nearer_a = weight.abs() < 0.5
    return add_product(is_nearer_a.where(a, b), b - a, is_nearer_a.where(weight, weight - 1))


def _times_log(x: Any, y: Any, logarithm: Callable[[TensorExpr], TensorExpr]) -> TensorExpr:
    """Return `x * logarithm(y)`, but 0 where `x` is 0 and `y` is not NaN."""
    x, y = as_tensor(x, y), as_tensor(y, x)
    return (x.eq(0) & ~is_nan(y)).where(0.0, x * logarithm(y))


def _log_add_exp(a: TensorExpr, b: TensorExpr) -> TensorExpr:
    return (a.abs().eq(math.inf) & a.eq(b)).where(a, a.maximum(b) + (-(a - b).abs()).exp().log1p())


@rule("logit")
def _logit(builder: PrimBuilder, x: TensorExpr, eps: float | None = None) -> TensorExpr:
    x = x.to(builder.out.dtype).upcast()
    if eps is not None and eps >= 0:
        # The CPU rounds both bounds to a half type, in which the upper one is 1 for a small `eps`.
        dtype = builder.out.dtype if builder.for_cpu else x.dtype
        low = builder.operand(eps, dtype)
        high = builder.operand(1 - low, dtype)
        x = (x < low).where(low, (x > high).where(high, x))
    return (x / (1 - x)).log()


def _primitive(name: str, arity: int = 1) -> Callable[..., TensorExpr]:
    """Return a formula that applies the primitive `name` to one or two operands."""
    if arity == 1:
        return lambda x: getattr(x, name)()
    return lambda a, b: getattr(as_tensor(a, b), name)(b)


def _rounding(name: str) -> Callable[[TensorExpr], TensorExpr]:
    """Return a formula that rounds floats with the primitive `name`, and leaves integers as they are."""
    return lambda x: getattr(x, name)() if x.dtype.is_floating_point else x


# These ops are a single primitive of the same name.
_ARITIES = {name: 1 for name in (*prims.TRANSCENDENTAL, "sqrt") if name != "pow"}
_ARITIES |= {"atan2": 2, "hypot": 2, "copysign": 2}
define_elementwise({name: _primitive(name, arity) for name, arity in _ARITIES.items()}, floats=True, upcast=False)
define_elementwise({name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")}, upcast=False)
define_elementwise(
    {"neg": _primitive("neg"), "abs": _primitive("abs"), "sign": sign, "sgn": sign, "clamp": clamp}, upcast=False
)
define_elementwise(
    {"clamp_min": lambda x, min: clamp(x, min), "clamp_max": lambda x, max: clamp(x, None, max)}, upcast=False
)
define_elementwise(
    {
        "addcmul": lambda x, a, b, *, value=1: add_product(x, scaled(a, value), b),
        "fmax": lambda a, b: is_nan(a).where(b, is_nan(b).where(a, a.maximum(b))),
        "fmin": lambda a, b: is_nan(a).where(b, is_nan(b).where(a, a.minimum(b))),
    }
)
define_elementwise(
    {
        "reciprocal": lambda x: 1 / x,
        "frac": lambda x: x - x.trunc(),
        "addcdiv": lambda x, a, b, *, value=1: x + scaled(a, value) / b,
        "lerp": _lerp,
        "deg2rad": lambda x: x * (math.pi / 180),
        "rad2deg": lambda x: x * (180 / math.pi),
        "logaddexp": _log_add_exp,
    },
    floats=True,
)
rule("xlogy", formula=lambda x, y: _times_log(x, y, lambda t: t.log()))(_with_rounded_numbers)
rule("special_xlog1py", formula=lambda x, y: _times_log(x, y, lambda t: t.log1p()))(_with_rounded_numbers)

# The primitive that each arithmetic op means on booleans.
_ON_BOOLEANS = {"add": "bitwise_or", "mul": "bitwise_and", "maximum": "bitwise_or", "minimum": "bitwise_and"}


def _binary(builder: PrimBuilder, a: Any, b: Any, alpha: Any = 1, *, primitive: str) -> TensorExpr:
    """Decompose an op that applies `primitive` to `a` and `b * alpha`, either of which may be a number."""
    dtype = common_dtype(a, b)
    require(builder.in_place or dtype is builder.out.dtype)
    if primitive == "mul" and dtype in prims.HALVES and isinstance(a, TensorExpr) and keeps_precision(builder, b):
        return (a.to(dtype).upcast() * b.to(torch.float32)).to(dtype)
    # To add or subtract, the CPU rounds numbers to a half type. CUDA keeps them in float32, as both do to multiply.
    rounds = builder.for_cpu and primitive in ("add", "sub")
    a, b, alpha = (builder.operand(x, dtype) if rounds or isinstance(x, TensorExpr) else x for x in (a, b, alpha))
    if dtype is torch.bool:
        require(alpha == 1 and primitive != "sub")
        primitive = _ON_BOOLEANS.get(primitive, primitive)
    elif alpha != 1:
        a, b, alpha = map(_upcast, (a, b, alpha))
        if isinstance(b, TensorExpr) and dtype.is_floating_point:
            return add_product(a, b, alpha if primitive == "add" else alpha * -1)
        b = b * alpha
    return builder.pointwise(primitive, a, b)


def _comparison(builder: PrimBuilder, a: TensorExpr, b: Any, *, primitive: str) -> TensorExpr:
    dtype = common_dtype(a, b)
    dtype = torch.uint8 if dtype is torch.bool else dtype
    require(isinstance(b, TensorExpr) or type(hint(b)) in (bool, int, float))
    return builder.pointwise(primitive, a.to(dtype), builder.operand(b, dtype))


for _name in ("add", "sub", "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"):
    rule(_name, primitive=_name)(_binary)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(_name, primitive=_name)(_comparison)


@rule("bitwise_left_shift", "__lshift__", primitive="bitwise_left_shift")
@rule("bitwise_right_shift", "__rshift__", primitive="bitwise_right_shift")
def _shift(builder: PrimBuilder, a: Any, b: Any, *, primitive: str) -> TensorExpr:
    """Decompose a shift. In eager, one by a negative count or by the whole width shifts every bit out."""
    dtype = common_dtype(a, b)
    require(dtype in prims.INTEGERS and (builder.in_place or dtype is builder.out.dtype))
    last = dtype.itemsize * 8 - 1
    if type(b) is int and 0 <= b <= last:
        return builder.pointwise(primitive, a.to(dtype), b)
    a, b = (x.to(dtype) if isinstance(x, TensorExpr) else builder.full(x, dtype) for x in (a, b))
    is_within = (b >= 0) & (b <= last)
    shifted = builder.pointwise(primitive, a, is_within.where(b, last))
    return shifted if primitive == "bitwise_right_shift" and dtype.is_signed else is_within.where(shifted, 0)


@rule("rsub")
def _reversed_sub(builder: PrimBuilder, a: Any, b: Any, alpha: Any = 1) -> TensorExpr:
    return _binary(builder, b, a, alpha, primitive="sub")


@rule("logical_and", primitive="bitwise_and")
@rule("logical_or", primitive="bitwise_or")
@rule("logical_xor", primitive="bitwise_xor")
def _logical(builder: PrimBuilder, a: TensorExpr, b: TensorExpr, *, primitive: str) -> TensorExpr:
    return builder.pointwise(primitive, a.to(torch.bool), b.to(torch.bool))


def _float_predicate(formula: Callable[[TensorExpr], TensorExpr]) -> Rule:
    """Return a rule that applies a test for floats, such as `is_nan`, to a tensor of any dtype."""
    return lambda builder, x: formula(x if x.dtype.is_floating_point else x.to(torch.float32))


@rule("where")
def _where(builder: PrimBuilder, test: TensorExpr, a: Any, b: Any) -> TensorExpr:
    a, b = (x.to(builder.out.dtype) if isinstance(x, TensorExpr) else x for x in (a, b))
    require(isinstance(a, TensorExpr) or isinstance(b, TensorExpr))
    return test.to(torch.bool).where(a, b)


@rule("masked_fill")
def _masked_fill(builder: PrimBuilder, x: TensorExpr, mask: TensorExpr, value: Any) -> TensorExpr:
    # Eager reads a tensor `value` on the host, and raises if it overflows the dtype of `x`.
    require(not isinstance(value, TensorExpr) or _holds(x.dtype, value.dtype))
    return _where(builder, mask, value, x)


def _holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Return whether no value of the dtype `other` overflows `dtype`."""
    return other is dtype or (dtype is not torch.float16 and torch.promote_types(dtype, other) is dtype)


@rule("tril", lower=True)
@rule("triu", lower=False)
def _triangle(builder: PrimBuilder, x: TensorExpr, diagonal: int = 0, *, lower: bool) -> TensorExpr:
    distance = builder.iota(x.shape, x.ndim - 1) - builder.iota(x.shape, x.ndim - 2)
    return (distance <= diagonal if lower else distance >= diagonal).where(x, 0)


@rule("nan_to_num")
def _nan_to_num(
    builder: PrimBuilder, x: TensorExpr, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> TensorExpr:
    require(x.dtype.is_floating_point)
    largest = torch.finfo(x.dtype).max
    rest = x.eq(-math.inf).where(-largest if neginf is None else neginf, x)
    return is_nan(x).where(nan or 0.0, x.eq(math.inf).where(largest if posinf is None else posinf, rest))


RULES.update(
    {
        "bitwise_not": lambda builder, x: ~x,
        "logical_not": lambda builder, x: ~x.to(torch.bool),
        "isnan": _float_predicate(is_nan),
        "isinf": _float_predicate(lambda x: x.abs().eq(math.inf)),
        "isposinf": _float_predicate(lambda x: x.eq(math.inf)),
        "isneginf": _float_predicate(lambda x: x.eq(-math.inf)),
        "signbit": _float_predicate(lambda x: x.signbit()),
    }
)
