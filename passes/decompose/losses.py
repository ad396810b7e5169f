"""Rules for losses and their derivatives."""

from __future__ import annotations

from typing import Any

import torch

from jitcore.ir import prims
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.indexing import checked, take
from jitcore.passes.decompose.rules import require, rule

NO_REDUCTION, MEAN = 0, 1  # values of ATen's `reduction` argument; 2 is the sum


def _reduced(loss: TensorExpr, reduction: int) -> TensorExpr:
    """Return the elementwise loss itself, its mean or its sum, as `reduction` asks."""
    loss = loss.upcast()
    return loss if reduction == NO_REDUCTION else (loss.mean if reduction == MEAN else loss.sum)(loss.dims(None))


@rule("mse_loss")
def _mse_loss(builder: PrimBuilder, x: TensorExpr, target: TensorExpr, reduction: int = MEAN) -> TensorExpr:
    difference = x.to(builder.out.dtype).upcast() - target.to(builder.out.dtype).upcast()
    return _reduced((difference * difference).to(builder.out.dtype), reduction)


@rule("mse_loss_backward")
def _mse_loss_backward(
    builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, target: TensorExpr, reduction: int
) -> TensorExpr:
    grad, x, target = (t.to(builder.out.dtype).upcast() for t in (grad, x, target))
    return (x - target) * (2 / x.proxy.numel if reduction == MEAN else 2) * grad


def _require_same_precision(x: TensorExpr, target: TensorExpr, *others: TensorExpr | None) -> None:
    """Decline unless the tensors are all float32 or all float64, and the target has the shape of `x`.

    How eager promotes mixed dtypes, and where it rounds half types, depends on the device.
    """
    require(x.dtype.is_floating_point and x.dtype not in prims.HALVES and x.shape == target.shape)
    require(all(other is None or other.dtype is x.dtype for other in (target, *others)))


@rule("binary_cross_entropy_with_logits")
def _with_logits(
    builder: PrimBuilder,
    x: TensorExpr,
    target: TensorExpr,
    weight: Any = None,
    pos_weight: Any = None,
    reduction: int = MEAN,
) -> TensorExpr:
    _require_same_precision(x, target, weight, pos_weight)
    log_sigmoid = x.minimum(0) - (-x.abs()).exp().log1p()
    if pos_weight is not None:
        log_sigmoid = log_sigmoid * ((pos_weight - 1) * target + 1)
    loss = (1 - target) * x - log_sigmoid
    return _reduced(loss if weight is None else loss * weight, reduction)


@rule("smooth_l1_loss", huber=False)
@rule("huber_loss", huber=True)
def _smooth_l1(
    builder: PrimBuilder, x: TensorExpr, target: TensorExpr, reduction: int = MEAN, knee: Any = 1.0, *, huber: bool
) -> TensorExpr:
    """Decompose a loss that is quadratic up to a distance `knee`, and linear beyond. Huber's is `knee` times larger."""
    _require_same_precision(x, target)
    require(type(knee) in (int, float) and knee > 0)
    distance = (x - target).abs()
    near, far = 0.5 * distance * distance, distance - 0.5 * knee
    near, far = (near, knee * far) if huber else (near / knee, far)
    return _reduced((distance < knee).where(near, far), reduction)


@rule("smooth_l1_loss_backward", huber=False)
@rule("huber_loss_backward", huber=True)
def _smooth_l1_backward(
    builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, target: TensorExpr, reduction: int, knee: Any, *, huber: bool
) -> TensorExpr:
    _require_same_precision(x, target, grad)
    require(type(knee) in (int, float) and knee > 0)
    slope = (x - target).maximum(-knee).minimum(knee)
    slope = slope if huber else slope / knee
    return slope * (1 / x.proxy.numel if reduction == MEAN else 1) * grad


@rule("soft_margin_loss")
def _soft_margin(builder: PrimBuilder, x: TensorExpr, target: TensorExpr, reduction: int = MEAN) -> TensorExpr:
    _require_same_precision(x, target)
    return _reduced((-x * target).exp().log1p(), reduction)


@rule("soft_margin_loss_backward")
def _soft_margin_backward(
    builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, target: TensorExpr, reduction: int
) -> TensorExpr:
    _require_same_precision(x, target, grad)
    z = (-target * x).exp()
    return target * z * (-1 / x.proxy.numel if reduction == MEAN else -1) / (z + 1) * grad


def _targets(x: TensorExpr, target: TensorExpr, ignored: int) -> tuple[TensorExpr, TensorExpr]:
    """Return the target classes of a negative log likelihood loss, and which of them are not ignored.

    Both have the shape of `x` with one class. The classes lie along the second dimension.
    """
    require(x.ndim in (2, 4))
    target = target.to(torch.int64).reshape(x.reduced_shape([1]))
    return target, target.ne(ignored)


def _class_weights(weight: TensorExpr, classes: TensorExpr) -> TensorExpr:
    return take(weight.reshape([1, weight.proxy.numel, *[1] * (classes.ndim - 2)]), classes, 1).upcast()


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    builder: PrimBuilder, x: TensorExpr, target: TensorExpr, weight: Any, reduction: int, ignored: int
) -> tuple[TensorExpr, TensorExpr]:
    target, counted = _targets(x, target, ignored)
    classes = checked(counted.where(target, 0), x.shape[1])
    loss = -take(x, classes, 1).upcast()
    weights = loss.full(1) if weight is None else _class_weights(weight, classes)
    loss = counted.where(loss if weight is None else (loss * weights).to(x.dtype).upcast(), 0)
    if reduction == NO_REDUCTION:
        return loss, loss.full(0)
    total, count = loss.sum(loss.dims(None)), counted.where(weights, 0).sum(loss.dims(None))
    return total / count if reduction == MEAN else total, count


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(
    builder: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    target: TensorExpr,
    weight: Any,
    reduction: int,
    ignored: int,
    total: TensorExpr,
) -> TensorExpr:
    target, counted = _targets(x, target, ignored)
    grad = grad.upcast().reshape(target.shape) if reduction == NO_REDUCTION else grad.upcast()
    grad = grad / total.upcast() if reduction == MEAN else grad
    if weight is not None:  # the forward has checked the targets, but the caller may have changed them since
        grad = grad * _class_weights(weight, target.maximum(0).minimum(x.shape[1] - 1))
    return (target.eq(builder.iota(x.shape, 1)) & counted).where(-grad, 0)
