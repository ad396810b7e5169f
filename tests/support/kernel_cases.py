"""Dtypes, values, ops and checks that the tests of several code generators share."""

import math

import oracle
import torch
from oracle import DEVICE

from jitcore import plan

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 1e-3, 30.0, -100.0, 1e4, math.inf, -math.inf, math.nan]
UNARY = [
    "abs", "neg", "sign", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "erf",
    "erfc", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor",
    "ceil", "trunc", "round", "frac", "sigmoid", "relu", "isnan", "isinf", "signbit", "nan_to_num", "logical_not",
]  # fmt: skip
BINARY = [
    "add", "sub", "mul", "div", "pow", "maximum", "minimum", "fmax", "fmin", "atan2", "hypot", "copysign", "xlogy",
    "logaddexp", "eq", "ne", "lt", "ge",
]  # fmt: skip


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def fused(fn, make_args, forward=None):
    """Check against eager, and that the forward is `forward` launches, none of them torch's."""
    (f,) = oracle.check(oracle.calling(fn, make_args, calls=2), "triton")
    steps = plan(f, *make_args()).forward
    assert {step.executor for step in steps} == {"triton"} and forward in (None, len(steps)), [s.name for s in steps]
    return steps
