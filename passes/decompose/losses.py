"""Elementwise losses and their derivatives as primitives."""

from __future__ import annotations

from typing import Any

from jitcore.ir import prims
from jitcore.passes.decompose.terms import PrimBuilder, TensorExpr, require, rule

NONE, MEAN = 0, 1


def _reduced(loss: TensorExpr, reduction: int) -> TensorExpr:
    loss = loss.wide()
    return loss if reduction == NONE else (loss.mean if reduction == MEAN else loss.sum)(loss.dims(None))


@rule("mse_loss")
def _mse_loss(e: PrimBuilder, x: TensorExpr, target: TensorExpr, reduction: int = MEAN) -> TensorExpr:
    difference = x.to(e.out.dtype).wide() - target.to(e.out.dtype).wide()
    return _reduced((difference * difference).to(e.out.dtype), reduction)


@rule("mse_loss_backward")
def _mse_loss_backward(
    e: PrimBuilder, grad: TensorExpr, x: TensorExpr, target: TensorExpr, reduction: int
) -> TensorExpr:
    grad, x, target = (t.to(e.out.dtype).wide() for t in (grad, x, target))
    return (x - target) * (2 / x.proxy.numel if reduction == MEAN else 2) * grad


def _require_plain(x: TensorExpr, target: TensorExpr, *others: TensorExpr | None) -> None:
    """How eager promotes these, and where it rounds half types, depends on the device."""
    require(x.dtype.is_floating_point and x.dtype not in prims.HALVES and x.shape == target.shape)
    require(all(other is None or other.dtype is x.dtype for other in (target, *others)))


@rule("binary_cross_entropy_with_logits")
def _with_logits(
    e: PrimBuilder, x: TensorExpr, target: TensorExpr, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN
) -> TensorExpr:
    _require_plain(x, target, weight, pos_weight)
    log_sigmoid = x.minimum(0) - (-x.abs()).exp().log1p()
    if pos_weight is not None:
        log_sigmoid = log_sigmoid * ((pos_weight - 1) * target + 1)
    loss = (1 - target) * x - log_sigmoid
    return _reduced(loss if weight is None else loss * weight, reduction)


@rule("smooth_l1_loss", "huber_loss")
def _huber(e: PrimBuilder, x: TensorExpr, target: TensorExpr, reduction: int = MEAN, knee: Any = 1.0) -> TensorExpr:
    _require_plain(x, target)
    require(type(knee) in (int, float) and knee > 0)
    distance = (x - target).abs()
    near, far = 0.5 * distance * distance, distance - 0.5 * knee
    near, far = (near, knee * far) if e.name == "huber_loss" else (near / knee, far)
    return _reduced((distance < knee).where(near, far), reduction)


@rule("smooth_l1_loss_backward", "huber_loss_backward")
def _huber_backward(
    e: PrimBuilder, grad: TensorExpr, x: TensorExpr, target: TensorExpr, reduction: int, knee: Any
) -> TensorExpr:
    _require_plain(x, target, grad)
    require(type(knee) in (int, float) and knee > 0)
    slope = (x - target).maximum(-knee).minimum(knee)
    slope = slope if e.name == "huber_loss_backward" else slope / knee
    return slope * (1 / x.proxy.numel if reduction == MEAN else 1) * grad
