"""Elementwise ops, copies and factories as primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from jitcore.ir import prims
from jitcore.ir.sizes import Expression, hint, hints
from jitcore.ir.values import leaves, map_leaves
from jitcore.passes.decompose.terms import RULES, PrimBuilder, TensorExpr, require, rounded, rule


def common_dtype(*operands: Any) -> torch.dtype:
    """Eager's promotion: tensors outrank zero-dimensional ones, and those numbers, within a category."""

    def category(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype is not torch.bool)

    of_number = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    tiers = (
        [x.dtype for x in operands if isinstance(x, TensorExpr) and x.ndim],
        [x.dtype for x in operands if isinstance(x, TensorExpr) and not x.ndim],
        [of_number[type(x)] for x in hints(operands) if type(x) in of_number],
    )
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=category)


def elementwise(formula: Callable[..., Any], *, floats: bool = False, wide: bool = True) -> Callable[..., Any]:
    """A rule that gives `formula` its tensors in the result's dtype; if `wide`, with half types as float32."""

    def apply(e: PrimBuilder, /, *args: Any, **kwargs: Any) -> Any:
        require(_accepts(formula, len(args), tuple(kwargs)))
        terms = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, TensorExpr)]
        dtype = common_dtype(*terms) if e.in_place else e.out.dtype
        require(dtype.is_floating_point if floats else dtype is not torch.bool)
        target = prims.compute_dtype(dtype) if wide else dtype
        args, kwargs = map_leaves(lambda x: x.to(dtype).to(target) if isinstance(x, TensorExpr) else x, (args, kwargs))
        return formula(*args, **kwargs)

    return apply


def _accepts(formula: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    code = formula.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_argcount - len(formula.__defaults__ or ()) <= count <= code.co_argcount and set(keywords) <= set(
        names
    )


def define(table: dict[str, Callable[..., Any]], **options: bool) -> None:
    RULES.update({name: elementwise(formula, **options) for name, formula in table.items()})


def term(x: Any, like: Any) -> TensorExpr:
    return x if isinstance(x, TensorExpr) else like.full(x)


def is_nan(x: TensorExpr) -> TensorExpr:
    return x.ne(x)


def sign(x: TensorExpr) -> TensorExpr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def clamp(x: TensorExpr, min: Any = None, max: Any = None) -> TensorExpr:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _power(base: Any, exponent: Any) -> TensorExpr:
    require(not isinstance(exponent, Expression))  # eager has other formulas for some
    if exponent in _POWERS and (base.dtype.is_floating_point or exponent in (0, 1, 2, 3)):
        return _POWERS[exponent](base)
    require((base if isinstance(base, TensorExpr) else exponent).dtype.is_floating_point)
    return term(base, exponent).pow(exponent)


_POWERS: dict[Any, Callable[[TensorExpr], TensorExpr]] = {
    0: lambda x: x.full(1),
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
        return a + (b - a) * weight if abs(weight) < 0.5 else b - (b - a) * (1 - weight)
    return (weight.abs() < 0.5).where(a + (b - a) * weight, b - (b - a) * (1 - weight))


def _times_log(x: Any, y: Any, logarithm: Callable[[TensorExpr], TensorExpr]) -> TensorExpr:
    x, y = term(x, y), term(y, x)
    return (x.eq(0) & ~is_nan(y)).where(0.0, x * logarithm(y))


def _log_add_exp(a: TensorExpr, b: TensorExpr) -> TensorExpr:
    return (a.abs().eq(math.inf) & a.eq(b)).where(a, a.maximum(b) + (-(a - b).abs()).exp().log1p())


def _logit(x: TensorExpr, eps: float | None = None) -> TensorExpr:
    x = x if eps is None or eps < 0 else (x < eps).where(eps, (x > 1 - eps).where(1 - eps, x))
    return (x / (1 - x)).log()


def _method(name: str, arity: int = 1) -> Callable[..., TensorExpr]:
    if arity == 1:
        return lambda x: getattr(x, name)()
    return lambda a, b: getattr(term(a, b), name)(b)


def _rounding(name: str) -> Callable[[TensorExpr], TensorExpr]:
    return lambda x: getattr(x, name)() if x.dtype.is_floating_point else x


_BINARY = ("atan2", "hypot", "copysign")
define(
    {n: _method(n, 1 + (n in _BINARY)) for n in (*prims.TRANSCENDENTAL, "sqrt", "copysign") if n != "pow"},
    floats=True,
    wide=False,
)
define({name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")}, wide=False)
define({"neg": _method("neg"), "abs": _method("abs"), "sign": sign, "sgn": sign, "clamp": clamp}, wide=False)
define({"clamp_min": lambda x, min: clamp(x, min), "clamp_max": lambda x, max: clamp(x, None, max)}, wide=False)
define(
    {
        "pow": _power,
        "addcmul": lambda x, a, b, *, value=1: x + _scaled(a, value) * b,
        "fmax": lambda a, b: is_nan(a).where(b, is_nan(b).where(a, a.maximum(b))),
        "fmin": lambda a, b: is_nan(a).where(b, is_nan(b).where(a, a.minimum(b))),
    }
)
define(
    {
        "reciprocal": lambda x: 1 / x,
        "frac": lambda x: x - x.trunc(),
        "addcdiv": lambda x, a, b, *, value=1: x + _scaled(a, value) / b,
        "lerp": _lerp,
        "deg2rad": lambda x: x * (math.pi / 180),
        "rad2deg": lambda x: x * (180 / math.pi),
        "xlogy": lambda x, y: _times_log(x, y, lambda t: t.log()),
        "special_xlog1py": lambda x, y: _times_log(x, y, lambda t: t.log1p()),
        "logaddexp": _log_add_exp,
        "logit": _logit,
    },
    floats=True,
)

# What arithmetic means on booleans.
_LOGICAL = {"add": "bitwise_or", "mul": "bitwise_and", "maximum": "bitwise_or", "minimum": "bitwise_and"}


@rule("add", "sub", "rsub", "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
def _binary(e: PrimBuilder, a: Any, b: Any, alpha: Any = 1) -> TensorExpr:
    name, dtype = e.name.rstrip("_"), common_dtype(a, b)
    require(e.in_place or dtype is e.out.dtype)
    a, b = (x.to(dtype) if isinstance(x, TensorExpr) else x for x in ((b, a) if name == "rsub" else (a, b)))
    if dtype is torch.bool:
        require(alpha == 1 and "sub" not in name)
        name = _LOGICAL.get(name, name)
    elif alpha != 1:
        a, b = (x.wide() if isinstance(x, TensorExpr) else x for x in (a, b))
        b = b * alpha
    return e.pointwise("sub" if name == "rsub" else name, a, b)


@rule("eq", "ne", "lt", "le", "gt", "ge")
def _comparison(e: PrimBuilder, a: TensorExpr, b: Any) -> TensorExpr:
    dtype = common_dtype(a, b)
    dtype = torch.uint8 if dtype is torch.bool else dtype
    require(isinstance(b, TensorExpr) or type(hint(b)) in (bool, int, float))
    return e.pointwise(e.name.rstrip("_"), a.to(dtype), b.to(dtype) if isinstance(b, TensorExpr) else rounded(b, dtype))


@rule("logical_and", "logical_or", "logical_xor")
def _logical(e: PrimBuilder, a: TensorExpr, b: TensorExpr) -> TensorExpr:
    return e.pointwise(e.name.rstrip("_").replace("logical", "bitwise"), a.to(torch.bool), b.to(torch.bool))


def _test(formula: Callable[[TensorExpr], TensorExpr]) -> Callable[..., TensorExpr]:
    return lambda e, x: formula(x if x.dtype.is_floating_point else x.to(torch.float32))


def _fill(e: PrimBuilder, value: Any) -> TensorExpr:
    return value if isinstance(value, TensorExpr) else e.full(value, e.out.dtype, e.out.shape)


def _select(e: PrimBuilder, test: TensorExpr, a: Any, b: Any) -> TensorExpr:
    a, b = (x.to(e.out.dtype) if isinstance(x, TensorExpr) else x for x in (a, b))
    require(isinstance(a, TensorExpr) or isinstance(b, TensorExpr))
    return test.to(torch.bool).where(a, b)


def _arange(e: PrimBuilder, *bounds: Any, **options: Any) -> TensorExpr:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    require(type(hint(start)) is int is type(hint(step)))
    counted = _scaled(e.iota(e.out.shape, 0), step)
    return counted + start if start != 0 else counted


def _triangle(e: PrimBuilder, x: TensorExpr, diagonal: int = 0) -> TensorExpr:
    distance = e.iota(x.shape, x.ndim - 1) - e.iota(x.shape, x.ndim - 2)
    return (distance <= diagonal if e.name.startswith("tril") else distance >= diagonal).where(x, 0)


def _nan_to_num(e: PrimBuilder, x: TensorExpr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> TensorExpr:
    require(x.dtype.is_floating_point)
    largest = torch.finfo(x.dtype).max
    rest = x.eq(-math.inf).where(-largest if neginf is None else neginf, x)
    return is_nan(x).where(nan or 0.0, x.eq(math.inf).where(largest if posinf is None else posinf, rest))


RULES.update(
    {
        "bitwise_not": lambda e, x: ~x,
        "logical_not": lambda e, x: ~x.to(torch.bool),
        "isnan": _test(is_nan),
        "isinf": _test(lambda x: x.abs().eq(math.inf)),
        "isposinf": _test(lambda x: x.eq(math.inf)),
        "isneginf": _test(lambda x: x.eq(-math.inf)),
        "signbit": _test(lambda x: x.signbit()),
        "nan_to_num": _nan_to_num,
        "where": _select,
        "masked_fill": lambda e, x, mask, value: _select(e, mask, value, x),
        "tril": _triangle,
        "triu": _triangle,
        "arange": _arange,
        "copy": lambda e, destination, source, non_blocking=False: _fill(e, source),
        "fill": lambda e, x, value: _fill(e, value),
        "zero": lambda e, x: _fill(e, 0),
        "scalar_tensor": lambda e, value, **options: _fill(e, value),
        "new_full": lambda e, x, size, value, **options: _fill(e, value),
        **dict.fromkeys(("clone", "_to_copy"), lambda e, x, **options: x),
        **dict.fromkeys(("full", "full_like"), lambda e, like, value, **options: _fill(e, value)),
        **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda e, *like, **options: _fill(e, 0)),
        **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda e, *like, **options: _fill(e, 1)),
    }
)
