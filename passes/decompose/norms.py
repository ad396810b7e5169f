"""Rules for layer, RMS, group and batch normalisation and their derivatives.

As in ATen, `rstd` is the reciprocal of the standard deviation, and a backward's `mask` says which gradients are wanted.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from jitcore.ir import layout, prims
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.reductions import moments
from jitcore.passes.decompose.rules import require, rule

_NATIVE_BACKWARD = torch.ops.aten.native_batch_norm_backward.default


def _affine(y: TensorExpr, weight: Any, bias: Any) -> TensorExpr:
    """Return `y * weight + bias`, where either parameter may be None."""
    y = y if weight is None else y * weight.to(y.dtype)
    return y if bias is None else y + bias.to(y.dtype)


def _normalise(
    x: TensorExpr, dims: list[int], eps: float, *, whole_rows: bool = True
) -> tuple[TensorExpr, TensorExpr, TensorExpr, TensorExpr]:
    """Return `x` normalised over `dims`, with its mean, its `rstd` and its sum of squared deviations."""
    mean, centred, squares = moments(x, dims, whole_rows=whole_rows)
    rstd = (squares / x.count(dims) + eps).rsqrt()
    return centred * rstd, mean, rstd, squares


def _input_gradient(grad: TensorExpr, normalised: TensorExpr, rstd: TensorExpr, dims: list[int]) -> TensorExpr:
    """Return the gradient of the input of `_normalise`, given `grad`, the gradient of the normalised values."""
    return (
        grad - grad.mean(dims, whole_rows=True) - normalised * (grad * normalised).mean(dims, whole_rows=True)
    ) * rstd


def _masked(mask: list[bool], *results: Any) -> tuple[Any, ...]:
    """Return the results with None in place of each one that the mask does not ask for."""
    return tuple(result if wanted else None for wanted, result in zip(mask, results))


def _split_dims(x: TensorExpr, shape: Any) -> tuple[list[int], list[int]]:
    """Return the leading dimensions of `x`, and the trailing ones that have the normalised `shape`."""
    split = x.ndim - len(shape)
    return list(range(split)), list(range(split, x.ndim))


@rule("native_layer_norm")
def _layer_norm(builder: PrimBuilder, x: TensorExpr, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    normalised, mean, rstd, _ = _normalise(x, _split_dims(x, shape)[1], eps)
    return _affine(normalised, weight, bias), mean, rstd


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    builder: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    shape: Any,
    mean: TensorExpr,
    rstd: TensorExpr,
    weight: Any,
    bias: Any,
    mask: Any,
) -> Any:
    rows, dims = _split_dims(x, shape)
    grad = grad.upcast()
    rstd = rstd.to(grad.dtype)
    normalised = (x.upcast() - mean.to(grad.dtype)) * rstd
    grad_x = _input_gradient(_affine(grad, weight, None), normalised, rstd, dims)
    return _masked(mask, grad_x, (grad * normalised).sum(rows), grad.sum(rows))


@rule("_fused_rms_norm")
def _rms_norm(builder: PrimBuilder, x: TensorExpr, shape: Any, weight: Any, eps: float | None) -> Any:
    x = x.upcast()
    mean_square = (x * x).mean(_split_dims(x, shape)[1], whole_rows=True)
    rstd = (mean_square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return _affine(x * rstd, weight, None), rstd


@rule("_fused_rms_norm_backward")
def _rms_norm_backward(
    builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, shape: Any, rstd: TensorExpr, weight: Any, mask: Any
) -> Any:
    rows, dims = _split_dims(x, shape)
    grad = grad.upcast()
    normalised, scaled = x.upcast() * rstd, _affine(grad, weight, None)
    grad_x = (scaled - normalised * (scaled * normalised).mean(dims, whole_rows=True)) * rstd
    return _masked(mask, grad_x, (grad * normalised).sum(rows))


def _by_group(x: Any, groups: int, rank: int) -> Any:
    """Return `x` with its channels split into two dimensions: the group, and the channel within the group.

    `x` is the input, which has `rank` dimensions, or a vector over channels, which is shaped to broadcast with it.
    """
    if x is None:
        return None
    if x.ndim > 1:
        return x.split(1, groups)
    return x.split(0, groups).reshape([groups, x.shape[0] // groups, *[1] * (rank - 2)])


def _ungrouped(y: TensorExpr, like: Proxy) -> TensorExpr:
    """Undo `_by_group`: return `y` in the layout of `like`, as a view of a copy whose strides allow that view."""
    strides = like.strides
    grouped = (strides[0], strides[1] * y.shape[2], *strides[1:])
    return y.builder.emit("copy", y.proxy, y.shape, strides=grouped).view(like.shape, strides)


@rule("native_group_norm")
def _group_norm(
    builder: PrimBuilder,
    x: TensorExpr,
    weight: Any,
    bias: Any,
    n: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Any:
    normalised, mean, rstd, _ = _normalise(_by_group(x, groups, x.ndim), list(range(2, x.ndim + 1)), eps)
    y = _affine(normalised, _by_group(weight, groups, x.ndim), _by_group(bias, groups, x.ndim))
    return _ungrouped(y, builder.out), mean, rstd


@rule("native_group_norm_backward")
def _group_norm_backward(
    builder: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    mean: TensorExpr,
    rstd: TensorExpr,
    weight: Any,
    n: int,
    channels: int,
    area: int,
    groups: int,
    mask: Any,
) -> Any:
    require(mask[0])
    rank, dims = x.ndim, list(range(2, x.ndim + 1))
    grad, x = (_by_group(t, groups, rank).upcast() for t in (grad, x))
    mean, rstd = (t.to(x.dtype).reshape([n, groups, *[1] * len(dims)]) for t in (mean, rstd))
    normalised = (x - mean) * rstd
    weight = _by_group(weight, groups, rank)
    # One pass sums each channel of each sample. The sums over a group and over the batch both follow from those.
    products, totals = (grad * normalised).sum(dims[1:]), grad.sum(dims[1:])
    slope, offset = (_affine(sums, weight, None).sum(dims[:1]) / x.count(dims) for sums in (products, totals))
    grad_x = (_affine(grad, weight, None) - normalised.fma(slope, offset)) * rstd
    return _masked(mask, _ungrouped(grad_x, builder.out), products.sum([0]), totals.sum([0]))


def _by_channel(vector: Any, x: TensorExpr) -> Any:
    """Return a vector over channels, which may be None, in the dtype of `x` and shaped to broadcast with it."""
    return None if vector is None else vector.reshape([x.shape[1], *[1] * (x.ndim - 2)]).to(x.dtype)


@rule("native_batch_norm")
def _batch_norm(
    builder: PrimBuilder,
    x: TensorExpr,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    x, dims = x.upcast(), [0, *range(2, x.ndim)]
    if training:
        require(x.count(dims) > 1)
        normalised, mean, rstd, squares = _normalise(x, dims, eps, whole_rows=False)
        for running, value in ((running_mean, mean), (running_var, squares / (x.count(dims) - 1))):
            if running is not None:
                builder.write(running, value.reshape(running.shape) * momentum + running.to(x.dtype) * (1 - momentum))
    else:
        mean, rstd = _by_channel(running_mean, x), (_by_channel(running_var, x) + eps).rsqrt()
        normalised = (x - mean) * rstd
    return _affine(normalised, _by_channel(weight, x), _by_channel(bias, x)), mean, rstd


@rule("cudnn_batch_norm")
def _cudnn_batch_norm(
    builder: PrimBuilder,
    x: TensorExpr,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    *rest: float,
) -> Any:
    return *_batch_norm(builder, x, weight, bias, running_mean, running_var, training, *rest), None


def sums_in_half_precision(node: Node) -> bool:
    """Return whether a node is a batch norm's backward whose float32 gradients eager sums with a half type's error.

    Unless it is channels-last, CUDA's own kernel rounds each term and some partial sums to the input's dtype. Which
    sums those are depends on its blocks of threads, so only that kernel gives eager's result.
    """
    if node.op.fn is not _NATIVE_BACKWARD:
        return False
    grad, x = node.args[:2]
    is_visible = any(out is not None and out.dtype is not x.dtype for out in node.result)
    is_channels_last = layout.is_channels_last(*grad.layout) and layout.is_channels_last(*x.layout)
    return x.device.type == "cuda" and x.dtype in prims.HALVES and is_visible and not is_channels_last


def without_workspace(node: Node) -> Node:
    """Return torch's own backward in place of cuDNN's, which needs a workspace that only cuDNN's forward fills."""
    x, grad, *statistics, eps, _ = node.args
    op = replace(node.op, name="aten.native_batch_norm_backward.default", fn=_NATIVE_BACKWARD)
    return replace(node, op=op, args=(grad, x, *statistics, True, eps, [out is not None for out in node.result]))


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    builder: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    mask: Any,
) -> Any:
    grad, x, dims = grad.upcast(), x.upcast(), [0, *range(2, x.ndim)]
    rstd = _by_channel(rstd, x) if training else (_by_channel(running_var, x) + eps).rsqrt()
    normalised = (x - _by_channel(mean if training else running_mean, x)) * rstd
    grad_weight, grad_bias = (grad * normalised).sum(dims), grad.sum(dims)
    share = 1 / x.count(dims)
    centred = grad - normalised.fma(grad_weight, grad_bias) * share if training else grad
    return _masked(mask, centred * _affine(rstd, _by_channel(weight, x), None), grad_weight, grad_bias)
