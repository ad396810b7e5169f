"""Reductions as primitives. Half types accumulate in float32, and small integers in int64."""

from __future__ import annotations

import math
from typing import Any

import torch

from jitcore.passes.decompose.terms import RULES, PrimBuilder, TensorExpr, require, rule


def _accumulating(e: PrimBuilder, x: TensorExpr) -> TensorExpr:
    dtype = e.out.dtype
    require(dtype is not torch.bool)
    return x.to(dtype).wide() if dtype.is_floating_point else x.to(dtype).to(torch.int64)


@rule("sum")
def _sum(e: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> TensorExpr:
    return _accumulating(e, x).sum(x.dims(dim))


@rule("mean")
def _mean(e: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> TensorExpr:
    return _accumulating(e, x).mean(x.dims(dim))


def _comparable(x: TensorExpr) -> TensorExpr:
    return x.wide() if x.dtype.is_floating_point or x.dtype is torch.int64 else x.to(torch.int32)


@rule("amax", "amin")
def _extreme(e: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False) -> TensorExpr:
    return _comparable(x).reduce(e.name, x.dims(dim))


def _best(e: PrimBuilder, x: TensorExpr, dim: int) -> tuple[TensorExpr, TensorExpr]:
    """The extreme along a dimension, and where it first occurs."""
    x, dims = _comparable(x), x.dims(dim)
    best = x.reduce("amax" if "max" in e.name else "amin", dims, whole_rows=True)
    if not dims:
        return best, e.full(0, torch.int64)
    found = x.eq(best) | x.ne(x) if x.dtype.is_floating_point else x.eq(best)
    return best, found.where(e.iota(x.shape, dims[0]), x.shape[dims[0]]).reduce("amin", dims, whole_rows=True)


@rule("max", "min")
def _max(e: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False) -> Any:
    require(not isinstance(dim, TensorExpr))
    return _comparable(x).reduce(f"a{e.name}", x.dims(None)) if dim is None else _best(e, x, dim)


@rule("argmax", "argmin")
def _argmax(e: PrimBuilder, x: TensorExpr, dim: int | None = None, keepdim: bool = False) -> TensorExpr:
    return (_best(e, x.reshape([x.proxy.numel]), 0) if dim is None else _best(e, x, dim))[1]


@rule("any", "all")
def _any(e: PrimBuilder, x: TensorExpr, dim: Any = None, keepdim: bool = False) -> TensorExpr:
    require(dim != [])
    return x.to(torch.bool).to(torch.int32).reduce("amax" if e.name == "any" else "amin", x.dims(dim))


def moments(x: TensorExpr, dims: list[int], *, whole_rows: bool = False) -> tuple[TensorExpr, TensorExpr, TensorExpr]:
    """The mean, the centred values and their sum of squares, in a form that survives a large mean."""
    parts, inner, outer = x.in_parts(dims, whole_rows)
    size = parts.count(inner)
    mean = parts.reduce_once("sum", inner) / size
    deviation = parts - mean
    squares = (deviation * deviation).reduce_once("sum", inner)
    if not outer:
        return mean, deviation, squares
    # Each part has its own mean and squares, so that the data is read once.
    overall = mean.reduce_once("sum", outer) / parts.count(outer)
    between = mean - overall
    squares = squares.reduce_once("sum", outer) + (between * between).reduce_once("sum", outer) * size
    overall, squares = (term.reshape(x.reduced_shape(dims)) for term in (overall, squares))
    return overall, x - overall, squares


@rule("var", "std", "var_mean", "std_mean")
def _variance(e: PrimBuilder, x: TensorExpr, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    require(not isinstance(dim, bool))
    dims = x.dims(dim)
    freedom = x.count(dims) - (1 if correction is None else correction)
    require(freedom > 0)  # eager warns
    mean, _, squares = moments(x.wide(), dims)
    spread = (squares / freedom).sqrt() if e.name.startswith("std") else squares / freedom
    return (spread, mean) if e.name.endswith("mean") else spread


@rule("linalg_vector_norm")
def _norm(
    e: PrimBuilder, x: TensorExpr, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> TensorExpr:
    require(ord in (1, 2, math.inf, -math.inf))
    x, dims = x.to(e.out.dtype).wide(), x.dims(dim)
    if ord == 2 and x.count(dims) > 1:
        return (x * x).sum(dims).sqrt()
    return x.abs().reduce({math.inf: "amax", -math.inf: "amin"}.get(ord, "sum"), dims)


@rule("logsumexp")
def _log_sum_exp(e: PrimBuilder, x: TensorExpr, dim: Any, keepdim: bool = False) -> TensorExpr:
    x, dims = x.to(e.out.dtype).wide(), x.dims(dim)
    peak = x.reduce("amax", dims, whole_rows=True)
    peak = peak.abs().eq(math.inf).where(0, peak)
    return (x - peak).exp().sum(dims, whole_rows=True).log() + peak


def _softmax(x: TensorExpr, dim: int, logarithm: bool) -> TensorExpr:
    x, dims = x.wide(), x.dims(dim)
    shifted = x - x.reduce("amax", dims, whole_rows=True)
    weights = shifted.exp()
    total = weights.sum(dims, whole_rows=True)
    return shifted - total.log() if logarithm else weights / total


@rule("_safe_softmax")
def _safe_softmax(e: PrimBuilder, x: TensorExpr, dim: int, dtype: Any = None) -> TensorExpr:
    x = x.to(e.out.dtype).wide()
    return x.reduce("amax", x.dims(dim), whole_rows=True).eq(-math.inf).where(0, _softmax(x, dim, False))


@rule("_softmax_backward_data")
def _softmax_backward(e: PrimBuilder, grad: TensorExpr, y: TensorExpr, dim: int, input_dtype: Any) -> TensorExpr:
    grad, y = grad.wide(), y.wide()
    return y * (grad - (grad * y).sum(y.dims(dim), whole_rows=True))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(e: PrimBuilder, grad: TensorExpr, y: TensorExpr, dim: int, input_dtype: Any) -> TensorExpr:
    grad, y = grad.wide(), y.wide()
    return grad - y.exp() * grad.sum(y.dims(dim), whole_rows=True)


RULES["_softmax"] = lambda e, x, dim, half_to_float: _softmax(x, dim, False)
RULES["_log_softmax"] = lambda e, x, dim, half_to_float: _softmax(x, dim, True)
