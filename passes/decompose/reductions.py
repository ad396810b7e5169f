"""Rules for reductions, scans and softmax. Half types accumulate in float32, and small integers in int64."""

from __future__ import annotations

import math
from typing import Any

import torch

from jitcore.ir.sizes import below, hint
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.pointwise import LOG2_E, may_approximate
from jitcore.passes.decompose.rules import RULES, require, rule

_LONG_SUM = 129  # elements; a shorter sum has few additions in each SIMD lane, and so a small error
_LONGEST_SCAN = 1 << 15


def _to_accumulator(builder: PrimBuilder, x: TensorExpr) -> TensorExpr:
    """Return `x` cast to the dtype of the result, and from there to the dtype in which that is summed."""
    dtype = builder.out.dtype
    require(dtype is not torch.bool)
    return x.to(dtype).upcast() if dtype.is_floating_point else x.to(dtype).to(torch.int64)


@rule("sum")
def _sum(
    builder: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> TensorExpr:
    return _to_accumulator(builder, x).sum(x.dims(dim))


@rule("mean")
def _mean(
    builder: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> TensorExpr:
    return _to_accumulator(builder, x).mean(x.dims(dim))


@rule("cumsum")
def _cumsum(builder: PrimBuilder, x: TensorExpr, dim: int, *, dtype: Any = None) -> TensorExpr:
    x = _to_accumulator(builder, x)
    if not x.ndim or x.shape[dim] == 1:
        return x + 0
    # One program takes each row, whereas eager shares out a long one.
    is_spread = hint(x.shape[dim]) <= _LONGEST_SCAN or hint(x.proxy.numel // x.shape[dim]) >= builder.machine.processors
    require(builder.in_triton and is_spread)
    return builder.emit("cumsum", x.proxy, (dim % x.ndim,))


def _comparable(x: TensorExpr) -> TensorExpr:
    """Return `x` in a dtype of at least 32 bits, in which `amax` and `amin` are computed."""
    return x.upcast() if x.dtype.is_floating_point or x.dtype is torch.int64 else x.to(torch.int32)


@rule("amax", primitive="amax")
@rule("amin", primitive="amin")
def _amax_or_amin(
    builder: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False, *, primitive: str
) -> TensorExpr:
    return _comparable(x).reduce(primitive, x.dims(dim))


def _extreme_and_index(x: TensorExpr, dim: int, primitive: str) -> tuple[TensorExpr, TensorExpr]:
    """Return the `amax` or `amin` along a dimension, and the index at which it first occurs. NaN is the extreme."""
    x, dims = _comparable(x), x.dims(dim)
    extreme = x.reduce(primitive, dims, whole_rows=True)
    if not dims:
        return extreme, x.builder.full(0, torch.int64)
    found = x.eq(extreme) | x.ne(x) if x.dtype.is_floating_point else x.eq(extreme)
    positions = found.where(x.builder.iota(x.shape, dims[0]), x.shape[dims[0]])
    return extreme, positions.reduce("amin", dims, whole_rows=True)


@rule("max", primitive="amax")
@rule("min", primitive="amin")
def _max_or_min(builder: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False, *, primitive: str) -> Any:
    require(not isinstance(dim, TensorExpr))  # that overload is elementwise
    return _comparable(x).reduce(primitive, x.dims(None)) if dim is None else _extreme_and_index(x, dim, primitive)


@rule("argmax", primitive="amax")
@rule("argmin", primitive="amin")
def _argmax_or_argmin(
    builder: PrimBuilder, x: TensorExpr, dim: int | None = None, keepdim: bool = False, *, primitive: str
) -> TensorExpr:
    if dim is None:
        x, dim = x.reshape([x.proxy.numel]), 0
    return _extreme_and_index(x, dim, primitive)[1]


@rule("any", primitive="amax")
@rule("all", primitive="amin")
def _any_or_all(
    builder: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False, *, primitive: str
) -> TensorExpr:
    require(dim != [])  # for these two ops, an empty list reduces nothing
    return x.to(torch.bool).to(torch.int32).reduce(primitive, x.dims(dim))


def moments(x: TensorExpr, dims: list[int], *, whole_rows: bool = False) -> tuple[TensorExpr, TensorExpr, TensorExpr]:
    """Return the mean over `dims`, the deviations from that mean, and the sum of their squares.

    The deviations are squared, rather than the values, so that a large mean costs no accuracy.
    """
    # A long float32 sum on the CPU can leave the mean off by more than the values differ, which eager's never is.
    widens = x.builder.for_cpu and x.dtype is torch.float32 and not below(x.count(dims), _LONG_SUM)

    def mean_of(values: TensorExpr, over: list[int]) -> TensorExpr:
        total = (values.to(torch.float64) if widens else values).reduce_once("sum", over)
        return (total / values.count(over)).to(values.dtype)

    x = x.upcast()
    parts, inner, outer = x.split_reduction(dims, whole_rows)
    size = parts.count(inner)
    mean = mean_of(parts, inner)
    deviation = parts - mean
    squares = (deviation * deviation).reduce_once("sum", inner)
    if not outer:
        return mean, deviation, squares
    # Each part has its own mean and sum of squares, so the data is read once. Chan's formula combines the parts.
    overall = mean_of(mean, outer)
    between = mean - overall
    squares = squares.reduce_once("sum", outer) + (between * between).reduce_once("sum", outer) * size
    overall, squares = (value.reshape(x.reduced_shape(dims)) for value in (overall, squares))
    return overall, x - overall, squares


@rule("var", root=False, with_mean=False)
@rule("std", root=True, with_mean=False)
@rule("var_mean", root=False, with_mean=True)
@rule("std_mean", root=True, with_mean=True)
def _variance(
    builder: PrimBuilder,
    x: TensorExpr,
    dim: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
    root: bool,
    with_mean: bool,
) -> Any:
    require(not isinstance(dim, bool))  # that overload takes `unbiased` here
    dims = x.dims(dim)
    degrees_of_freedom = x.count(dims) - (1 if correction is None else correction)
    require(degrees_of_freedom > 0)  # otherwise eager warns
    # The CPU takes a variance in float64, where the mean is exact enough and no square overflows.
    x = x.to(torch.float64) if builder.for_cpu else x
    mean, _, squares = moments(x, dims)
    variance = squares / degrees_of_freedom
    spread = variance.sqrt() if root else variance
    return (spread, mean) if with_mean else spread


@rule("linalg_vector_norm")
def _norm(
    builder: PrimBuilder, x: TensorExpr, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> TensorExpr:
    require(ord in (1, 2, math.inf, -math.inf))
    x, dims = x.to(builder.out.dtype).upcast(), x.dims(dim)
    if ord == 2 and x.count(dims) > 1:
        return (x * x).sum(dims).sqrt()
    return x.abs().reduce({math.inf: "amax", -math.inf: "amin"}.get(ord, "sum"), dims)


@rule("logsumexp")
def _log_sum_exp(builder: PrimBuilder, x: TensorExpr, dim: Any, keepdim: bool = False) -> TensorExpr:
    x, dims = x.to(builder.out.dtype).upcast(), x.dims(dim)
    peak = x.reduce("amax", dims, whole_rows=True)
    peak = peak.abs().eq(math.inf).where(0, peak)
    return (x - peak).exp().sum(dims, whole_rows=True).log() + peak


def _softmax(x: TensorExpr, dim: int, logarithm: bool) -> TensorExpr:
    x, dims = x.upcast(), x.dims(dim)
    shifted = x - x.reduce("amax", dims, whole_rows=True)
    # The logarithm of a sum near 1 would show the error of an approximation, and so would its backward.
    weights = (shifted * LOG2_E).exp2() if may_approximate(x) and not logarithm else shifted.exp()
    total = weights.sum(dims, whole_rows=True)
    return shifted - total.log() if logarithm else weights * (1 / total)


@rule("_safe_softmax")
def _safe_softmax(builder: PrimBuilder, x: TensorExpr, dim: int, dtype: Any = None) -> TensorExpr:
    """Decompose the softmax of attention, which gives zeros for a row that is all -inf."""
    x = x.to(builder.out.dtype).upcast()
    return x.reduce("amax", x.dims(dim), whole_rows=True).eq(-math.inf).where(0, _softmax(x, dim, False))


@rule("_softmax_backward_data")
def _softmax_backward(builder: PrimBuilder, grad: TensorExpr, y: TensorExpr, dim: int, input_dtype: Any) -> TensorExpr:
    grad, y = grad.upcast(), y.upcast()
    return y * (grad - (grad * y).sum(y.dims(dim), whole_rows=True))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(
    builder: PrimBuilder, grad: TensorExpr, y: TensorExpr, dim: int, input_dtype: Any
) -> TensorExpr:
    grad, y = grad.upcast(), y.upcast()
    return grad - y.exp() * grad.sum(y.dims(dim), whole_rows=True)


RULES["_softmax"] = lambda builder, x, dim, half_to_float: _softmax(x, dim, False)
RULES["_log_softmax"] = lambda builder, x, dim, half_to_float: _softmax(x, dim, True)
