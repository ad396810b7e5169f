"""Rules for concatenation, padding, lookups and scatters.

The first two are built from the `embed` primitive, which places a tensor inside a larger shape. A lookup is a `take`,
whose indices have passed through `in_range`, so that a bad index raises as it does in eager.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from jitcore.ir import layout, traits
from jitcore.ir.sizes import Size, divides, hint
from jitcore.ir.trace import Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr, as_element, rounded
from jitcore.passes.decompose.losses import MEAN, NO_REDUCTION
from jitcore.passes.decompose.pointwise import scaled
from jitcore.passes.decompose.rules import LOOKUP_RULES, require, rule

_MAX_PIECES = 8  # a kernel evaluates every piece of a concatenation, or index of a scatter, for each element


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


def without_empty_pieces(node: Node) -> Node:
    """Return a `cat` without its empty pieces, such as a cache before its first step, and any other node as it is."""
    if not traits.has(node, Trait.ATEN) or traits.name(node) != "cat":
        return node
    pieces = [piece for piece in node.args[0] if not isinstance(piece, Proxy) or piece.numel != 0]
    return replace(node, args=(pieces, *node.args[1:]))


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


def _checked(index: TensorExpr, size: Size, *, wraps: bool = False) -> TensorExpr:
    """Return indices into a dimension of this size, checked. With `wraps`, negative ones count from the end."""
    require(index.dtype in (torch.int32, torch.int64))
    return index.builder.emit("in_range", index.to(torch.int64).proxy, -size if wraps else 0, size)


def _take(builder: PrimBuilder, x: TensorExpr, index: TensorExpr, dim: int, *, wraps: bool = False) -> TensorExpr:
    """Return `x` gathered along `dim` at checked indices. With `wraps`, negative indices count from the end."""
    require(x.ndim and x.shape[dim] > 1)
    return builder.emit("take", x.proxy, _checked(index, x.shape[dim], wraps=wraps).proxy, dim % x.ndim)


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
    require(given)
    first, last = given[0], given[-1]
    if first == last:
        return _take_rows(builder, x, indices[first], first, wraps=True)
    # Adjacent dimensions are looked up as one, if that takes no copy of `x`.
    shape, strides = (part[first : last + 1] for part in x.proxy.layout)
    unit = next((stride for size, stride in zip(shape[::-1], strides[::-1]) if size != 1), 1)
    steps = layout.contiguous_strides(shape)
    require(len(given) == len(shape) and layout.equivalent(shape, strides, tuple(step * unit for step in steps)))
    terms = (scaled(_checked(indices[dim], x.shape[dim], wraps=True), step) for dim, step in zip(given, steps))
    merged = x.view(
        (*x.shape[:first], math.prod(shape), *x.shape[last + 1 :]),
        (*x.proxy.strides[:first], unit, *x.proxy.strides[last + 1 :]),
    )
    return _take_rows(builder, merged, reduce(operator.add, terms), first)


@rule("gather", table=LOOKUP_RULES)
def _gather(
    builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, *, sparse_grad: bool = False
) -> TensorExpr:
    require(x.ndim == index.ndim > 0)
    shape = [x.shape[d] if d == dim % x.ndim else size for d, size in enumerate(index.shape)]
    return _take(builder, x if tuple(shape) == x.shape else x.view(shape, x.proxy.strides), index, dim)


@rule("scatter", table=LOOKUP_RULES, adds=False)
@rule("scatter_add", table=LOOKUP_RULES, adds=True)
def _scatter(builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, value: Any, *, adds: bool) -> TensorExpr:
    """Decompose a scatter to a few places in each row, as in `one_hot` and the backward of `gather` and `topk`.

    Each element compares its own position with the row's indices, so that no two programs write to one place.
    """
    require(x.ndim == index.ndim > 0 and not (adds and x.dtype is torch.bool))
    dim %= x.ndim
    count = index.shape[dim]
    require(type(count) is int and count <= _MAX_PIECES and index.reduced_shape([dim]) == x.reduced_shape([dim]))
    require(not isinstance(value, TensorExpr) or (value.ndim == x.ndim and value.dtype is x.dtype))
    positions = builder.iota(x.shape, dim)
    for n in range(hint(count)):
        column = index.narrow(dim, n, 1) if count > 1 else index
        new = value
        if isinstance(value, TensorExpr):  # it may be larger than `index`
            new = value.view(column.shape, value.proxy.strides, n * value.proxy.strides[dim])
        x = _checked(column, x.shape[dim]).eq(positions).where(x + new if adds else new, x)
    return x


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
