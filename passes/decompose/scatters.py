"""Rules for the ops that write or add values at indices.

There are three forms. With a few indices in each row, every element compares its own position with each of them, which
keeps the op elementwise. With more, `put_` stores the values. Sums use no atomics, so that they repeat exactly: every
element adds up the values whose index is its position. That takes time for each pair of an element and an index, so a
large sum is left to torch.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore._torch import settings
from jitcore.ir import layout, prims
from jitcore.ir.sizes import hint
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.indexing import as_one_index, checked
from jitcore.passes.decompose.pointwise import scaled
from jitcore.passes.decompose.rules import require, rule

_FEW_INDICES = 8
_SMALL = 1 << 16  # elements; an in-place op on a larger tensor must touch only those that it changes
_MAX_PAIRS = 1 << 22  # a GPU compares this many in the time of a launch


def _compared(x: TensorExpr, index: TensorExpr, values: TensorExpr, dim: int, adds: bool) -> TensorExpr:
    """Return `x` with the values at the indices, taking one index of each row after the other."""
    positions = x.builder.iota(x.shape, dim)
    for n in range(hint(index.shape[dim])):
        place, new = (t.narrow(dim, n, 1) if t.shape[dim] != 1 else t for t in (index, values))
        x = place.eq(positions).where(x + new if adds else new, x)
    return x


def _summed(x: TensorExpr, index: TensorExpr, values: TensorExpr, dim: int) -> TensorExpr:
    """Return `x` plus the values at the indices, by a reduction over a new dimension after `dim`."""
    builder, count = x.builder, index.shape[dim]
    require(not builder.for_cpu and type(x.proxy.numel * count) is int and x.proxy.numel * count <= _MAX_PAIRS)
    index, values = (t.reshape([*t.shape[:dim], 1, *t.shape[dim:]]) for t in (index, values))
    pairs = (*x.shape[: dim + 1], count, *x.shape[dim + 1 :])
    matches = index.eq(builder.iota(pairs, dim))
    wide = prims.compute_dtype(x.dtype) if x.dtype.is_floating_point else torch.int64

    def total(terms: TensorExpr) -> TensorExpr:
        return builder.emit("copy", terms.proxy, pairs).reduce_once("sum", [dim + 1]).reshape(x.shape)

    result = (x.to(wide) + total(matches.where(values.to(wide), 0))).to(x.dtype)
    # A sum of no terms would turn -0 into 0.
    return (total(matches.to(torch.int32)) > 0).where(result, x) if x.dtype.is_floating_point else result


def _stored(builder: PrimBuilder, x: TensorExpr, index: TensorExpr, values: TensorExpr, dim: int) -> TensorExpr:
    """Return `x`, or a copy if the op is not in place, after storing the values at the indices."""
    # Which of two values for one index stays is up to the device, as in eager unless that is told to be deterministic.
    require(builder.in_triton and not settings.for_compiler().deterministic and x.shape[dim] != 1)
    if not builder.in_place:
        x = builder.emit("copy", x.proxy, x.shape)
    values, index = (builder.apart_from(x, t) for t in (values, index))
    return builder.append("put_", (x.proxy, values.proxy, index.proxy, dim), None, (x.proxy,))


def _scattered(
    whole: TensorExpr, x: TensorExpr, index: TensorExpr, values: TensorExpr, dim: int, *, adds: bool = False
) -> TensorExpr:
    """Return the result of writing or adding values along `dim` of `x`, a reshaping of the op's tensor `whole`.

    `index` is checked. It and `values` have as many dimensions as `x`, and broadcast.
    """
    builder, count = x.builder, index.shape[dim]
    require(values.dtype is x.dtype and not (adds and x.dtype is torch.bool))
    is_sparse = builder.in_place and hint(x.proxy.numel) > _SMALL
    if type(count) is int and count <= _FEW_INDICES and not is_sparse:
        return _compared(x, index, values, dim, adds).reshape(whole.shape)
    if adds:
        require(not is_sparse)
        return _summed(x, index, values, dim).reshape(whole.shape)
    result = _stored(builder, x, index, values, dim)
    return whole if builder.in_place else result.reshape(whole.shape)


def _number_or_scalar(x: TensorExpr, value: Any) -> TensorExpr:
    """Return a number or a tensor without dimensions as one element with the dtype and rank of `x`."""
    return value.reshape([1] * x.ndim) if isinstance(value, TensorExpr) else x.full(value, (1,) * x.ndim)


@rule("scatter", adds=False)
@rule("scatter_add", adds=True)
def _scatter(builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, value: Any, *, adds: bool) -> TensorExpr:
    require(x.ndim == index.ndim > 0)
    dim %= x.ndim
    require(index.reduced_shape([dim]) == x.reduced_shape([dim]))
    if isinstance(value, TensorExpr):  # it may be larger than `index`
        require(value.ndim == x.ndim)
        value = value.view(index.shape, value.proxy.strides)
    else:
        value = _number_or_scalar(x, value)
    return _scattered(x, x, checked(index, x.shape[dim]), value, dim, adds=adds)


def _along(x: TensorExpr, index: TensorExpr, dim: int) -> TensorExpr:
    """Return indices in a shape that has the rank of `x`, and all of them along `dim`."""
    return index.reshape([index.proxy.numel if d == dim else 1 for d in range(x.ndim)])


@rule("index_copy", adds=False)
@rule("index_add", adds=True)
def _index_copy(
    builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, source: TensorExpr, *, adds: bool, alpha: Any = 1
) -> TensorExpr:
    require(x.ndim == source.ndim > 0 and (alpha == 1 or x.dtype is not torch.bool))
    dim %= x.ndim
    return _scattered(x, x, _along(x, checked(index, x.shape[dim]), dim), scaled(source, alpha), dim, adds=adds)


@rule("index_fill")
def _index_fill(builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, value: Any) -> TensorExpr:
    require(x.ndim)
    dim %= x.ndim
    return _scattered(x, x, _along(x, checked(index, x.shape[dim], wraps=True), dim), _number_or_scalar(x, value), dim)


@rule("index_put")
def _index_put(
    builder: PrimBuilder, whole: TensorExpr, indices: list[Any], values: TensorExpr, accumulate: bool = False
) -> TensorExpr:
    x, index, dim = as_one_index(whole, indices)
    # The dimensions of the indices become one, in the values too.
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    shape = (*before, *index.shape, *after)
    require(values.ndim <= len(shape) and layout.broadcast_shape(values.shape, shape) == shape)
    values = values.view(shape, layout.broadcast_strides(values.proxy.layout, shape))
    values = values.reshape([*before, index.proxy.numel, *after])
    return _scattered(whole, x, _along(x, index, dim), values, dim, adds=accumulate)


@rule("histc")
def _histogram(builder: PrimBuilder, x: TensorExpr, bins: Any = 100, low: Any = 0, high: Any = 0) -> TensorExpr:
    """Decompose a histogram with given bounds, by which a mixture of experts counts its tokens."""
    # With whole bounds that are this small, both of eager's kernels find each bin by the same rounded steps.
    require(all(type(n) is int and abs(n) < 1 << 20 for n in (bins, low, high)) and low < high)
    require(x.dtype in (torch.int32, torch.int64, torch.float32) and not builder.for_cpu)
    require(hint(x.proxy.numel) * bins <= 16 * _MAX_PAIRS)  # it also spares eager's wait for the device
    x = x.reshape([1, x.proxy.numel])
    x = x if x.dtype.is_floating_point else x.to(torch.int64)
    is_inside = (x >= low) & (x <= high)
    stretched = is_inside.where(x - low, 0) * bins
    found = stretched / (high - low) if x.dtype.is_floating_point else stretched.quotient(high - low)
    found = is_inside.where(found.to(torch.int64).minimum(bins - 1), -1)
    return found.eq(builder.iota((bins, 1), 0)).to(torch.int32).sum([1])
