"""Rules for concatenation, padding and lookups.

The first two are built from the `embed` primitive, which places a tensor inside a larger shape. A lookup is a `take`,
whose indices have passed through `in_range`, so that a bad index raises as it does in eager.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from jitcore.ir.sizes import Size, divides
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr, as_element, rounded
from jitcore.passes.decompose.losses import MEAN, NO_REDUCTION
from jitcore.passes.decompose.rules import LOOKUP_RULES, require, rule

_MAX_PIECES = 8  # a kernel evaluates every piece of a concatenation for each element of the result


def _embed(builder: PrimBuilder, x: TensorExpr, rest: Any, starts: Sequence[Size]) -> TensorExpr:
    """Return a tensor in the result's shape with `x` at `starts`, and the tensor or number `rest` elsewhere."""
    rest = rest.proxy if isinstance(rest, TensorExpr) else rounded(as_element(rest, x.dtype), x.dtype)
    return builder.emit("embed", x.proxy, rest, builder.out.shape, tuple(starts))


def _starts_along(builder: PrimBuilder, dim: int, start: Size) -> list[Size]:
    """Return the coordinates in the result that are `start` along `dim` and 0 along every other dimension."""
    return [start if d == dim % builder.out.ndim else 0 for d in range(builder.out.ndim)]


def _unsqueeze(x: TensorExpr, dim: int) -> TensorExpr:
    dim %= x.ndim + 1
    return x.reshape([*x.shape[:dim], 1, *x.shape[dim:]])


@rule("cat")
@rule("stack", stack=True)
def concatenate(builder: PrimBuilder, pieces: list[TensorExpr], dim: int = 0, *, stack: bool = False) -> TensorExpr:
    """Return the pieces joined along `dim`, which with `stack` is a new dimension, in the shape of the op's result."""
    require(len(pieces) <= _MAX_PIECES)
    pieces = [(_unsqueeze(piece, dim) if stack else piece).to(builder.out.dtype) for piece in pieces]
    result: Any = 0
    for piece, start in zip(pieces, itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)):
        result = _embed(builder, piece, result, _starts_along(builder, dim, start))
    return result


@rule("constant_pad_nd")
def _pad(builder: PrimBuilder, x: TensorExpr, pad: list[int], value: Any = 0) -> TensorExpr:
    require(all(amount >= 0 for amount in pad))
    return _embed(builder, x, value, [*[0] * (x.ndim - len(pad) // 2), *pad[::2][::-1]])


@rule("slice_backward")
def _slice_backward(
    builder: PrimBuilder, grad: TensorExpr, sizes: Any, dim: int, start: int, end: int, step: int
) -> TensorExpr:
    start, dim = start if start >= 0 else max(start + sizes[dim], 0), dim % grad.ndim
    if step == 1:
        return _embed(builder, grad, 0, _starts_along(builder, dim, start))
    require(type(step) is int and type(start) is int and divides(step, sizes[dim]))
    # If the dimension is seen as rows of `step` elements, the gradient fills part of one column.
    shape = (*sizes[:dim], sizes[dim] // step, step, *sizes[dim + 1 :])
    starts = (*[0] * dim, *divmod(start, step), *[0] * (grad.ndim - dim - 1))
    return builder.emit("embed", _unsqueeze(grad, dim + 1).proxy, as_element(0, grad.dtype), shape, starts)


@rule("select_backward")
def _select_backward(builder: PrimBuilder, grad: TensorExpr, sizes: Any, dim: int, index: int) -> TensorExpr:
    return _embed(
        builder, _unsqueeze(grad, dim), 0, _starts_along(builder, dim, index if index >= 0 else index + sizes[dim])
    )


def _take(builder: PrimBuilder, x: TensorExpr, index: TensorExpr, dim: int, *, wraps: bool = False) -> TensorExpr:
    """Return `x` gathered along `dim` at checked indices. With `wraps`, negative indices count from the end."""
    require(index.dtype in (torch.int32, torch.int64) and x.ndim and x.shape[dim] > 1)
    checked = builder.emit("in_range", index.to(torch.int64).proxy, -x.shape[dim] if wraps else 0, x.shape[dim])
    return builder.emit("take", x.proxy, checked.proxy, dim % x.ndim)


def _take_rows(builder: PrimBuilder, x: TensorExpr, index: TensorExpr, dim: int, *, wraps: bool = False) -> TensorExpr:
    """Return the slices of `x` that `index` selects along `dim`. The dimensions of `index` replace that dimension."""
    after = x.shape[dim + 1 :]
    spread = x.reshape([*x.shape[: dim + 1], *[1] * (index.ndim - 1), *after])
    return _take(builder, spread, index.reshape([*(index.shape or [1]), *[1] * len(after)]), dim, wraps=wraps)


@rule("embedding", table=LOOKUP_RULES)
def _embedding(builder: PrimBuilder, table: TensorExpr, index: TensorExpr, *options: Any) -> TensorExpr:
    return _take_rows(builder, table, index, 0)


@rule("index_select", table=LOOKUP_RULES)
def _index_select(builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr) -> TensorExpr:
    require(x.ndim)
    return _take_rows(builder, x, index, dim % x.ndim)


@rule("index", table=LOOKUP_RULES)
def _index(builder: PrimBuilder, x: TensorExpr, indices: list[Any]) -> TensorExpr:
    given = [dim for dim, index in enumerate(indices) if index is not None]
    require(len(given) == 1)
    return _take_rows(builder, x, indices[given[0]], given[0], wraps=True)


@rule("gather", table=LOOKUP_RULES)
def _gather(
    builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, *, sparse_grad: bool = False
) -> TensorExpr:
    require(x.ndim == index.ndim > 0)
    shape = [x.shape[d] if d == dim % x.ndim else size for d, size in enumerate(index.shape)]
    return _take(builder, x if tuple(shape) == x.shape else x.view(shape, x.proxy.strides), index, dim)


@rule("scatter", table=LOOKUP_RULES)
def _scatter(builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, value: Any) -> TensorExpr:
    """Decompose the scatter of a number to one place in each row, which is what `one_hot` becomes."""
    require(x.ndim and not isinstance(value, TensorExpr) and index.shape == tuple(x.reduced_shape(x.dims(dim))))
    checked = builder.emit("in_range", index.to(torch.int64).proxy, 0, x.shape[dim])
    return checked.eq(builder.iota(x.shape, dim % x.ndim)).where(value, x)


def _targets(x: TensorExpr, target: TensorExpr, ignored: int) -> tuple[TensorExpr, TensorExpr]:
    """Return the target classes of a negative log likelihood loss as a column, and which of them are not ignored."""
    require(x.ndim == 2)
    target = target.to(torch.int64).reshape([x.shape[0], 1])
    return target, target.ne(ignored)


@rule("nll_loss_forward", table=LOOKUP_RULES)
def _nll_loss(
    builder: PrimBuilder, x: TensorExpr, target: TensorExpr, weight: Any, reduction: int, ignored: int
) -> tuple[TensorExpr, TensorExpr]:
    require(weight is None)
    target, counted = _targets(x, target, ignored)
    loss = counted.where(-_take(builder, x, counted.where(target, 0), 1).upcast(), 0)
    if reduction == NO_REDUCTION:
        return loss, loss.full(0)
    count = counted.to(loss.dtype).sum([0])
    return loss.sum([0]) / count if reduction == MEAN else loss.sum([0]), count


@rule("nll_loss_backward")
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
    require(weight is None)
    target, counted = _targets(x, target, ignored)
    grad = grad.upcast() / total.upcast() if reduction == MEAN else grad.upcast().reshape([grad.proxy.numel, 1])
    return (target.eq(builder.iota(x.shape, 1)) & counted).where(-grad, 0)
