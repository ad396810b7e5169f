"""Layer, RMS, group and batch normalisation as primitives."""

from __future__ import annotations

from typing import Any

import torch

from jitcore.passes.decompose.reductions import moments
from jitcore.passes.decompose.terms import PrimBuilder, TensorExpr, require, rule


def _affine(y: TensorExpr, weight: Any, bias: Any) -> TensorExpr:
    y = y if weight is None else y * weight.to(y.dtype)
    return y if bias is None else y + bias.to(y.dtype)


def _normalise(
    x: TensorExpr, dims: list[int], eps: float, *, whole_rows: bool = True
) -> tuple[TensorExpr, TensorExpr, TensorExpr, TensorExpr]:
    mean, centred, squares = moments(x.wide(), dims, whole_rows=whole_rows)
    scale = (squares / x.count(dims) + eps).rsqrt()
    return centred * scale, mean, scale, squares


def _input_gradient(grad: TensorExpr, normal: TensorExpr, scale: TensorExpr, dims: list[int]) -> TensorExpr:
    """`grad` is the gradient of the normalised values."""
    return (grad - grad.mean(dims, whole_rows=True) - normal * (grad * normal).mean(dims, whole_rows=True)) * scale


def _masked(mask: list[bool], *results: Any) -> tuple[Any, ...]:
    return tuple(result if wanted else None for wanted, result in zip(mask, results))


def _trailing(x: TensorExpr, shape: Any) -> tuple[list[int], list[int]]:
    split = x.ndim - len(shape)
    return list(range(split)), list(range(split, x.ndim))


@rule("native_layer_norm")
def _layer_norm(e: PrimBuilder, x: TensorExpr, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    normal, mean, scale, _ = _normalise(x, _trailing(x, shape)[1], eps)
    return _affine(normal, weight, bias), mean, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    e: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    shape: Any,
    mean: TensorExpr,
    scale: TensorExpr,
    weight: Any,
    bias: Any,
    mask: Any,
) -> Any:
    rows, dims = _trailing(x, shape)
    grad = grad.wide()
    scale = scale.to(grad.dtype)
    normal = (x.wide() - mean.to(grad.dtype)) * scale
    grad_x = _input_gradient(_affine(grad, weight, None), normal, scale, dims)
    return _masked(mask, grad_x, (grad * normal).sum(rows), grad.sum(rows))


@rule("_fused_rms_norm")
def _rms_norm(e: PrimBuilder, x: TensorExpr, shape: Any, weight: Any, eps: float | None) -> Any:
    x = x.wide()
    scale = (
        (x * x).mean(_trailing(x, shape)[1], whole_rows=True) + (torch.finfo(x.dtype).eps if eps is None else eps)
    ).rsqrt()
    return _affine(x * scale, weight, None), scale


@rule("_fused_rms_norm_backward")
def _rms_norm_backward(
    e: PrimBuilder, grad: TensorExpr, x: TensorExpr, shape: Any, scale: TensorExpr, weight: Any, mask: Any
) -> Any:
    rows, dims = _trailing(x, shape)
    grad = grad.wide()
    normal, scaled = x.wide() * scale, _affine(grad, weight, None)
    return _masked(
        mask, (scaled - normal * (scaled * normal).mean(dims, whole_rows=True)) * scale, (grad * normal).sum(rows)
    )


def _by_group(x: Any, groups: int, rank: int) -> Any:
    """Channels as [group, channel in group]. A vector over channels is shaped to broadcast."""
    if x is None:
        return None
    return (
        x.split(1, groups)
        if x.ndim > 1
        else x.split(0, groups).reshape([groups, x.shape[0] // groups, *[1] * (rank - 2)])
    )


def _ungrouped(y: TensorExpr, like: TensorExpr) -> TensorExpr:
    """Back to one dimension of channels, through a copy whose layout allows that view."""
    strides = like.proxy.strides
    grouped = (strides[0], strides[1] * y.shape[2], *strides[1:])
    return y.builder.emit("copy", y.proxy, y.shape, strides=grouped).view(like.shape, strides)


@rule("native_group_norm")
def _group_norm(
    e: PrimBuilder, x: TensorExpr, weight: Any, bias: Any, n: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    normal, mean, scale, _ = _normalise(_by_group(x, groups, x.ndim), list(range(2, x.ndim + 1)), eps)
    y = _affine(normal, _by_group(weight, groups, x.ndim), _by_group(bias, groups, x.ndim))
    return _ungrouped(y, TensorExpr(e, e.out)), mean, scale


@rule("native_group_norm_backward")
def _group_norm_backward(
    e: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    mean: TensorExpr,
    scale: TensorExpr,
    weight: Any,
    n: int,
    channels: int,
    area: int,
    groups: int,
    mask: Any,
) -> Any:
    require(mask[0])
    rank, dims = x.ndim, list(range(2, x.ndim + 1))
    grad, x = (_by_group(t, groups, rank).wide() for t in (grad, x))
    mean, scale = (t.to(x.dtype).reshape([n, groups, *[1] * len(dims)]) for t in (mean, scale))
    normal = (x - mean) * scale
    grad_x = _input_gradient(_affine(grad, _by_group(weight, groups, rank), None), normal, scale, dims)
    others = [0, *dims[1:]]
    return _masked(mask, _ungrouped(grad_x, TensorExpr(e, e.out)), (grad * normal).sum(others), grad.sum(others))


def _by_channel(vector: Any, x: TensorExpr) -> Any:
    return None if vector is None else vector.reshape([x.shape[1], *[1] * (x.ndim - 2)]).to(x.dtype)


@rule("native_batch_norm")
def _batch_norm(
    e: PrimBuilder,
    x: TensorExpr,
    weight: Any,
    bias: Any,
    means: Any,
    variances: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    x, dims = x.wide(), [0, *range(2, x.ndim)]
    if training:
        require(x.count(dims) > 1)
        normal, mean, scale, squares = _normalise(x, dims, eps, whole_rows=False)
        for running, value in ((means, mean), (variances, squares / (x.count(dims) - 1))):
            if running is not None:
                e.write(running, value.reshape(running.shape) * momentum + running.to(x.dtype) * (1 - momentum))
    else:
        mean, scale = _by_channel(means, x), (_by_channel(variances, x) + eps).rsqrt()
        normal = (x - mean) * scale
    return _affine(normal, _by_channel(weight, x), _by_channel(bias, x)), mean, scale


@rule("cudnn_batch_norm")
def _cudnn_batch_norm(
    e: PrimBuilder, x: TensorExpr, weight: Any, bias: Any, means: Any, variances: Any, training: bool, *rest: float
) -> Any:
    require(not training)  # cuDNN's backward needs the workspace of its own forward
    return *_batch_norm(e, x, weight, bias, means, variances, False, *rest), None


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    e: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    weight: Any,
    means: Any,
    variances: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    mask: Any,
) -> Any:
    grad, x, dims = grad.wide(), x.wide(), [0, *range(2, x.ndim)]
    scale = _by_channel(scale, x) if training else (_by_channel(variances, x) + eps).rsqrt()
    normal = (x - _by_channel(mean if training else means, x)) * scale
    grad_weight, grad_bias = (grad * normal).sum(dims), grad.sum(dims)
    centred = grad - (grad_bias + normal * grad_weight) / x.count(dims) if training else grad
    return _masked(mask, centred * _affine(scale, _by_channel(weight, x), None), grad_weight, grad_bias)
