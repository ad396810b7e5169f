"""Activations and their derivatives as primitives, in the forms that eager uses to stay stable."""

from __future__ import annotations

import math
from typing import Any

from jitcore.passes.decompose.pointwise import clamp, define
from jitcore.passes.decompose.terms import RULES, Emitter, Term, require, rounded, rule

_KAPPA, _BETA = 0.044715, math.sqrt(2 / math.pi)


def sigmoid(x: Term) -> Term:
    return 1 / (1 + (-x).exp())


def _gelu_inner(x: Term) -> Term:
    return (_BETA * (x + _KAPPA * (x * x * x))).tanh()


def _gelu(x: Term, *, approximate: str = "none") -> Term:
    return 0.5 * x * (1 + (_gelu_inner(x) if approximate == "tanh" else (x * math.sqrt(0.5)).erf()))


def _gelu_backward(grad: Term, x: Term, *, approximate: str = "none") -> Term:
    if approximate == "tanh":
        inner = _gelu_inner(x)
        return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * (_BETA * (1 + 3 * _KAPPA * (x * x))))
    density = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + (x * math.sqrt(0.5)).erf()) + x * density)


def _silu_backward(grad: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _mish_backward(grad: Term, x: Term) -> Term:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _softplus_backward(grad: Term, x: Term, beta: float, threshold: float) -> Term:
    z = (x * beta).exp()
    return (x * beta > threshold).where(grad, grad * z / (z + 1))


def _elu_backward(grad: Term, alpha: float, scale: float, input_scale: float, is_result: bool, x: Term) -> Term:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return (x <= 0).where(grad * input_scale * slope, grad * scale)


def _hardtanh(x: Term, low: Any = -1, high: Any = 1) -> Term:
    return clamp(x, low, high)


define({"relu": lambda x: x.maximum(0), "hardtanh": _hardtanh}, wide=False)
define(
    {
        "sigmoid": sigmoid,
        "silu": lambda x: x / (1 + (-x).exp()),
        "gelu": _gelu,
        "mish": lambda x: x * x.exp().log1p().tanh(),
        "softplus": lambda x, beta=1, threshold=20: (x * beta > threshold).where(x, (x * beta).exp().log1p() / beta),
        "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
        "elu": lambda x, alpha=1, scale=1, inner=1: (x <= 0).where((x * inner).expm1() * (alpha * scale), x * scale),
        "celu": lambda x, alpha=1.0: (x <= 0).where((x / alpha).expm1() * alpha, x),
        "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "tanh_backward": lambda grad, y: grad * (1 - y * y),
        "silu_backward": _silu_backward,
        "gelu_backward": _gelu_backward,
        "mish_backward": _mish_backward,
        "softplus_backward": _softplus_backward,
        "elu_backward": _elu_backward,
        "leaky_relu_backward": lambda grad, x, slope, is_result: (x > 0).where(grad, grad * slope),
        "hardsigmoid_backward": lambda grad, x: ((x > -3) & (x < 3)).where(grad / 6, 0),
    },
    floats=True,
)


def _exact(x: Term, *bounds: Any) -> None:
    # Whether eager rounds a bound to a half type before comparing depends on the device.
    require(x.dtype.is_floating_point and all(rounded(bound, x.dtype) == bound for bound in bounds))


@rule("threshold")
def _threshold(e: Emitter, x: Term, threshold: Any, value: Any) -> Term:
    _exact(x, threshold)
    return (x <= threshold).where(value, x)


@rule("threshold_backward")
def _threshold_backward(e: Emitter, grad: Term, x: Term, threshold: Any) -> Term:
    _exact(x, threshold)
    return (x <= threshold).where(0, grad)


@rule("hardtanh_backward")
def _hardtanh_backward(e: Emitter, grad: Term, x: Term, low: Any, high: Any) -> Term:
    _exact(x, low, high)
    return ((x <= low) | (x >= high)).where(0, grad)


@rule("native_dropout_backward")
def _dropout_backward(e: Emitter, grad: Term, mask: Term, scale: float) -> Term:
    return grad.wide() * mask.to(grad.wide().dtype) * scale


def _halves(x: Term, dim: int) -> tuple[Term, Term]:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half).wide(), x.narrow(dim, half, half).wide()


@rule("glu")
def _glu(e: Emitter, x: Term, dim: int = -1) -> Term:
    value, gate = _halves(x, dim % x.ndim)
    return value * sigmoid(gate)


@rule("glu_backward")
def _glu_backward(e: Emitter, grad: Term, x: Term, dim: int) -> Term:
    value, gate = _halves(x, dim % x.ndim)
    opened, grad = sigmoid(gate), grad.wide()
    return RULES["cat"](e, [opened * grad, (1 - opened) * opened * grad * value], dim)
