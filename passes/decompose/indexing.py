"""Concatenation, padding and lookups as primitives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from jitcore.ir.sizes import divides
from jitcore.passes.decompose.losses import MEAN, NONE
from jitcore.passes.decompose.terms import PrimBuilder, Rule, TensorExpr, as_element, require, rounded, rule

# Rules that check their indices at run time.
CHECKING: dict[str, Rule] = {}
_MAX_PIECES = 8


def _embed(e: PrimBuilder, x: TensorExpr, rest: Any, starts: Sequence[int]) -> TensorExpr:
    rest = rest.proxy if isinstance(rest, TensorExpr) else rounded(as_element(rest, x.dtype), x.dtype)
    return e.emit("embed", x.proxy, rest, e.out.shape, tuple(starts))


def _along(e: PrimBuilder, dim: int, start: int) -> list[int]:
    return [start * (d == dim % e.out.ndim) for d in range(e.out.ndim)]


def _with_unit(x: TensorExpr, dim: int) -> TensorExpr:
    dim %= x.ndim + 1
    return x.reshape([*x.shape[:dim], 1, *x.shape[dim:]])


@rule("cat", "stack")
def _cat(e: PrimBuilder, pieces: list[TensorExpr], dim: int = 0) -> TensorExpr:
    require(len(pieces) <= _MAX_PIECES)
    pieces = [(_with_unit(piece, dim) if e.name == "stack" else piece).to(e.out.dtype) for piece in pieces]
    result: Any = 0
    for piece, start in zip(pieces, itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)):
        result = _embed(e, piece, result, _along(e, dim, start))
    return result


@rule("constant_pad_nd")
def _pad(e: PrimBuilder, x: TensorExpr, pad: list[int], value: Any = 0) -> TensorExpr:
    require(all(amount >= 0 for amount in pad))
    return _embed(e, x, value, [*[0] * (x.ndim - len(pad) // 2), *pad[::2][::-1]])


@rule("slice_backward")
def _slice_backward(
    e: PrimBuilder, grad: TensorExpr, sizes: Any, dim: int, start: int, end: int, step: int
) -> TensorExpr:
    start, dim = start if start >= 0 else max(start + sizes[dim], 0), dim % grad.ndim
    if step == 1:
        return _embed(e, grad, 0, _along(e, dim, start))
    require(type(step) is int and type(start) is int and divides(step, sizes[dim]))
    # The gradient is part of one column, in rows of `step` elements.
    shape = (*sizes[:dim], sizes[dim] // step, step, *sizes[dim + 1 :])
    starts = (*[0] * dim, *divmod(start, step), *[0] * (grad.ndim - dim - 1))
    return e.emit("embed", _with_unit(grad, dim + 1).proxy, as_element(0, grad.dtype), shape, starts)


@rule("select_backward")
def _select_backward(e: PrimBuilder, grad: TensorExpr, sizes: Any, dim: int, index: int) -> TensorExpr:
    return _embed(e, _with_unit(grad, dim), 0, _along(e, dim, index if index >= 0 else index + sizes[dim]))


def _take(e: PrimBuilder, x: TensorExpr, index: TensorExpr, dim: int, *, wraps: bool = False) -> TensorExpr:
    require(index.dtype in (torch.int32, torch.int64) and x.ndim and x.shape[dim] > 1)
    checked = e.emit("in_range", index.to(torch.int64).proxy, -x.shape[dim] * wraps, x.shape[dim])
    return e.emit("take", x.proxy, checked.proxy, dim % x.ndim)


def _take_rows(e: PrimBuilder, x: TensorExpr, index: TensorExpr, dim: int, *, wraps: bool = False) -> TensorExpr:
    """Dimension `dim` of `x` gives way to the dimensions of `index`."""
    after = x.shape[dim + 1 :]
    spread = x.reshape([*x.shape[: dim + 1], *[1] * (index.ndim - 1), *after])
    return _take(e, spread, index.reshape([*(index.shape or [1]), *[1] * len(after)]), dim, wraps=wraps)


@rule("embedding", table=CHECKING)
def _embedding(e: PrimBuilder, table: TensorExpr, index: TensorExpr, *options: Any) -> TensorExpr:
    return _take_rows(e, table, index, 0)


@rule("index_select", table=CHECKING)
def _index_select(e: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr) -> TensorExpr:
    require(x.ndim)
    return _take_rows(e, x, index, dim % x.ndim)


@rule("index", table=CHECKING)
def _index(e: PrimBuilder, x: TensorExpr, indices: list[Any]) -> TensorExpr:
    given = [dim for dim, index in enumerate(indices) if index is not None]
    require(len(given) == 1)
    return _take_rows(e, x, indices[given[0]], given[0], wraps=True)


@rule("gather", table=CHECKING)
def _gather(e: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, *, sparse_grad: bool = False) -> TensorExpr:
    require(x.ndim == index.ndim > 0)
    shape = [x.shape[d] if d == dim % x.ndim else size for d, size in enumerate(index.shape)]
    return _take(e, x if tuple(shape) == x.shape else x.view(shape, x.proxy.strides), index, dim)


def _targets(x: TensorExpr, target: TensorExpr, ignored: int) -> tuple[TensorExpr, TensorExpr]:
    require(x.ndim == 2)
    target = target.to(torch.int64).reshape([x.shape[0], 1])
    return target, target.ne(ignored)


@rule("nll_loss_forward", table=CHECKING)
def _nll_loss(
    e: PrimBuilder, x: TensorExpr, target: TensorExpr, weight: Any, reduction: int, ignored: int
) -> tuple[TensorExpr, TensorExpr]:
    require(weight is None)
    target, counted = _targets(x, target, ignored)
    loss = counted.where(-_take(e, x, counted.where(target, 0), 1).wide(), 0)
    if reduction == NONE:
        return loss, loss.full(0)
    count = counted.to(loss.dtype).sum([0])
    return loss.sum([0]) / count if reduction == MEAN else loss.sum([0]), count


@rule("nll_loss_backward")
def _nll_loss_backward(
    e: PrimBuilder,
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
    grad = grad.wide() / total.wide() if reduction == MEAN else grad.wide().reshape([grad.proxy.numel, 1])
    return (target.eq(e.iota(x.shape, 1)) & counted).where(-grad, 0)
