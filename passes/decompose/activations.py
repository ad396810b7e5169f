"""Rules for activations and their derivatives, written in the numerically stable forms that eager uses."""

from __future__ import annotations

import math
from typing import Any

from jitcore.ir import prims
from jitcore.ir.sizes import Expression
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr, rounded
from jitcore.passes.decompose.indexing import concatenate
from jitcore.passes.decompose.pointwise import LOG2_E, clamp, define_elementwise, is_nan, may_approximate
from jitcore.passes.decompose.rules import require, rule

_KAPPA, _BETA = 0.044715, math.sqrt(2 / math.pi)  # the constants of GELU's tanh approximation
_ONE_SIXTH = 0.1666666716337204  # eager's kernels round it to float32, even for float64


def _exact_sigmoid(x: TensorExpr) -> TensorExpr:
    return 1 / (1 + (-x).exp())


def sigmoid(x: TensorExpr, *, cancels: bool = False) -> TensorExpr:
    return (x * LOG2_E).logistic2() if may_approximate(x, cancels=cancels) else _exact_sigmoid(x)


def _silu(x: TensorExpr) -> TensorExpr:
    return x * sigmoid(x) if may_approximate(x) else x / (1 + (-x).exp())


def _gelu_gate(x: TensorExpr) -> TensorExpr:
    """Return `(1 + _gelu_tanh(x)) / 2` as the logistic function that it equals."""
    exponent = x * (x * x).fma(2 * LOG2_E * _BETA * _KAPPA, 2 * LOG2_E * _BETA)
    return (exponent < -26).where(0, exponent.logistic2())  # there eager's tanh has reached -1


def _gelu_tanh(x: TensorExpr) -> TensorExpr:
    return (_BETA * (x + _KAPPA * (x * x * x))).tanh()


def _gelu(x: TensorExpr, *, approximate: str = "none") -> TensorExpr:
    if approximate == "tanh" and may_approximate(x):
        return x * _gelu_gate(x)
    return 0.5 * x * (1 + (_gelu_tanh(x) if approximate == "tanh" else (x * math.sqrt(0.5)).erf()))


def _gelu_backward(grad: TensorExpr, x: TensorExpr, *, approximate: str = "none") -> TensorExpr:
    if approximate == "tanh" and may_approximate(x, cancels=True):
        gate, slope = _gelu_gate(x), (x * x).fma(6 * _BETA * _KAPPA, 2 * _BETA)
        return grad * (x * (gate * (1 - gate))).fma(slope, gate)
    if approximate == "tanh":
        inner = _gelu_tanh(x)
        return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * (_BETA * (1 + 3 * _KAPPA * (x * x))))
    density = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + (x * math.sqrt(0.5)).erf()) + x * density)


def _silu_backward(grad: TensorExpr, x: TensorExpr) -> TensorExpr:
    gate = sigmoid(x, cancels=True)
    return grad * gate * x.fma(1 - gate, 1)


def _mish_backward(grad: TensorExpr, x: TensorExpr) -> TensorExpr:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * sigmoid(x, cancels=True) * (1 - gate * gate))


def _softplus_backward(grad: TensorExpr, x: TensorExpr, beta: float, threshold: float) -> TensorExpr:
    z = (x * beta).exp()
    return (x * beta > threshold).where(grad, grad * z / (z + 1))


def _sixth(x: TensorExpr) -> TensorExpr:
    return x * _ONE_SIXTH if x.builder.out.device.type == "cuda" else x / 6


def _require_finite_constant(number: Any) -> None:
    """Decline a parameter that changes, since eager refuses some values of it, or that is not finite."""
    require(not isinstance(number, Expression) and math.isfinite(number))


def _elu(x: TensorExpr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> TensorExpr:
    _require_finite_constant(alpha)
    return (x <= 0).where((x * input_scale).expm1() * (alpha * scale), x * scale)


def _celu(x: TensorExpr, alpha: Any = 1.0) -> TensorExpr:
    _require_finite_constant(alpha)
    return (x <= 0).where((x / alpha).expm1() * alpha, x)


def _leaky_relu_backward(grad: TensorExpr, x: TensorExpr, slope: Any, is_result: bool) -> TensorExpr:
    if is_result:
        _require_finite_constant(slope)
    return (x > 0).where(grad, grad * slope)


def _elu_backward(
    grad: TensorExpr, alpha: float, scale: float, input_scale: float, is_result: bool, x: TensorExpr
) -> TensorExpr:
    _require_finite_constant(alpha)
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return (x <= 0).where(grad * input_scale * slope, grad * scale)


def is_on_cpu(x: TensorExpr) -> bool:
    return x.builder.out.device.type == "cpu"


def _hardswish_backward(grad: TensorExpr, x: TensorExpr) -> TensorExpr:
    require(not is_on_cpu(x))  # there the result for NaN depends on whether the element is in a whole vector
    return (x <= -3).where(0, (x < 3).where(grad * (x / 3 + 0.5), grad))


def _prelu_backward(grad: TensorExpr, x: TensorExpr, slope: TensorExpr) -> tuple[TensorExpr, TensorExpr]:
    return (x > 0).where(grad, slope * grad), (x > 0).where(0, x * grad)


def _hardtanh(x: TensorExpr, low: Any = -1, high: Any = 1) -> TensorExpr:
    return clamp(x, low, high)


define_elementwise({"relu": lambda x: x.maximum(0), "hardtanh": _hardtanh}, upcast=False)
define_elementwise(
    {
        "sigmoid": sigmoid,
        "silu": _silu,
        "gelu": _gelu,
        "mish": lambda x: x * x.exp().log1p().tanh(),
        "softplus": lambda x, beta=1, threshold=20: (x * beta > threshold).where(x, (x * beta).exp().log1p() / beta),
        "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
        "_prelu_kernel": lambda x, slope: (x > 0).where(x, slope * x),
        "elu": _elu,
        "celu": _celu,
        "hardsigmoid": lambda x: _sixth(clamp(x + 3, 0, 6)),
        "hardswish": lambda x: _sixth(x * clamp(x + 3, 0, 6)),
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "tanh_backward": lambda grad, y: grad * (1 - y * y),
        "silu_backward": _silu_backward,
        "gelu_backward": _gelu_backward,
        "mish_backward": _mish_backward,
        "softplus_backward": _softplus_backward,
        "hardswish_backward": _hardswish_backward,
        "_prelu_kernel_backward": _prelu_backward,
        "elu_backward": _elu_backward,
        "leaky_relu_backward": _leaky_relu_backward,
        "hardsigmoid_backward": lambda grad, x: ((x > -3) & (x < 3)).where(grad * _ONE_SIXTH, 0),
    },
    floats=True,
)


def _require_exact(x: TensorExpr, *bounds: Any) -> None:
    """Decline unless `x` has a floating-point dtype that holds each bound exactly.

    Whether eager rounds a bound to a half type before comparing depends on the device.
    """
    require(x.dtype.is_floating_point and all(rounded(bound, x.dtype) == bound for bound in bounds))


@rule("threshold")
def _threshold(builder: PrimBuilder, x: TensorExpr, threshold: Any, value: Any) -> TensorExpr:
    _require_exact(x, threshold)
    return (x <= threshold).where(value, x)


@rule("threshold_backward")
def _threshold_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, threshold: Any) -> TensorExpr:
    _require_exact(x, threshold)
    return (x <= threshold).where(0, grad)


@rule("hardtanh_backward")
def _hardtanh_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, low: Any, high: Any) -> TensorExpr:
    _require_exact(x, low, high)
    return ((x <= low) | (x >= high)).where(0, grad)


@rule("hardshrink")
def _hardshrink(builder: PrimBuilder, x: TensorExpr, limit: Any = 0.5) -> TensorExpr:
    return _shrink_backward(builder, x, x, limit)


@rule("softshrink")
def _softshrink(builder: PrimBuilder, x: TensorExpr, limit: Any = 0.5) -> TensorExpr:
    _require_finite_constant(limit)
    _require_exact(x, limit)
    # The CPU multiplies by zero, which keeps the sign. Both keep a NaN.
    between = x * 0 if is_on_cpu(x) else is_nan(x).where(x, 0)
    return (x > limit).where(x - limit, (x < -limit).where(x + limit, between))


@rule("hardshrink_backward", "softshrink_backward")
def _shrink_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, limit: Any) -> TensorExpr:
    _require_exact(x, limit)
    return (x.abs() <= limit).where(0, grad)


@rule("log_sigmoid_forward")
def _log_sigmoid(builder: PrimBuilder, x: TensorExpr) -> tuple[TensorExpr, TensorExpr]:
    """Decompose `log_sigmoid`. Its second result is for the CPU's backward, and is empty on a GPU."""
    x = x.upcast()
    tail = (-x.abs()).exp()
    return x.minimum(0) - tail.log1p(), tail


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, buffer: Any) -> TensorExpr:
    x = x.upcast()
    tail = (-x.abs()).exp()
    share = tail / (1 + tail)
    return grad.upcast() * (x < 0).where(1 - share, share)


@rule("logit_backward")
def _logit_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, eps: Any = None) -> TensorExpr:
    require(x.dtype is grad.dtype and x.dtype not in prims.HALVES and not isinstance(eps, Expression))
    slope = grad / (x * (1 - x))
    if eps is None or eps < 0:
        return ((x < 0) | (x > 1)).where(math.nan, slope)
    require(not is_on_cpu(x))  # there the result for NaN depends on whether the element is in a whole vector
    return ((x < eps) | (x > 1 - x.full(eps))).where(0, slope)


@rule("native_dropout_backward")
def _dropout_backward(builder: PrimBuilder, grad: TensorExpr, mask: TensorExpr, scale: float) -> TensorExpr:
    return grad.upcast() * mask.to(grad.upcast().dtype) * scale


def _value_and_gate(x: TensorExpr, dim: int) -> tuple[TensorExpr, TensorExpr]:
    """Return the two halves of a gated linear unit's input along `dim`."""
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half).upcast(), x.narrow(dim, half, half).upcast()


@rule("glu")
def _glu(builder: PrimBuilder, x: TensorExpr, dim: int = -1) -> TensorExpr:
    value, gate = _value_and_gate(x, dim % x.ndim)
    return value * sigmoid(gate)


@rule("glu_backward")
def _glu_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, dim: int) -> TensorExpr:
    value, gate = _value_and_gate(x, dim % x.ndim)
    activated, grad = _exact_sigmoid(gate), grad.upcast()
    return concatenate(builder, [activated * grad, (1 - activated) * activated * grad * value], dim)
