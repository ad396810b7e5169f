"""Rules for elementwise losses and their derivatives."""

from __future__ import annotations

from typing import Any

from jitcore.ir import prims
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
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
