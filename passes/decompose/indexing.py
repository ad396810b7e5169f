"""Rules for concatenation, padding and lookups.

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
from jitcore.ir.sizes import Size, divides
from jitcore.ir.trace import Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr, as_element, rounded
from jitcore.passes.decompose.pointwise import scaled
from jitcore.passes.decompose.rules import require, rule

_MAX_PIECES = 16  # a kernel evaluates every piece of a concatenation for each element
_MAX_SINGLE_ELEMENTS = 128  # on a CPU, where that costs less than making a tensor of each, as for a model's norms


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
    """Return a node without the empty tensors that its rule can do without, such as a cache before its first step."""
    name = traits.name(node) if traits.has(node, Trait.ATEN) else None
    if name == "slice_backward" and node.args[0].numel == 0:
        return replace(node, op=replace(node.op, fn=torch.ops.aten.zeros.default), args=node.args[1:2])
    if name == "log_sigmoid_backward":  # its rule needs no buffer, and a GPU's is empty
        return replace(node, args=(*node.args[:2], None))
    if name != "cat":
        return node
    pieces = [piece for piece in node.args[0] if not isinstance(piece, Proxy) or piece.numel != 0]
    return replace(node, args=(pieces, *node.args[1:]))


@rule("cat")
@rule("stack", stack=True)
def concatenate(builder: PrimBuilder, pieces: list[TensorExpr], dim: int = 0, *, stack: bool = False) -> TensorExpr:
    """Return the pieces joined along `dim`, which with `stack` is a new dimension, in the shape of the op's result."""
    are_single_elements = builder.for_cpu and builder.out.numel == len(pieces)
    require(len(pieces) <= (_MAX_SINGLE_ELEMENTS if are_single_elements else _MAX_PIECES))
    pieces = [(_unsqueeze(piece, dim) if stack else piece).to(builder.out.dtype) for piece in pieces]
    result: Any = 0
    for piece, start in zip(pieces, itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)):
        result = _embed(builder, piece, result, _starts_along(builder, dim, start))
    return result


@rule("constant_pad_nd")
def _pad(builder: PrimBuilder, x: TensorExpr, pad: list[int], value: Any = 0) -> TensorExpr:
    starts = [0] * x.ndim
    for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2]):
        if before < 0 or after < 0:  # a negative amount crops, as in the backward of a padding
            length = x.shape[dim] + min(before, 0) + min(after, 0)
            require(length > 0)
            x = x.narrow(dim, -min(before, 0), length)
        starts[dim] = max(before, 0)
    return _embed(builder, x, value, starts)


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


def checked(index: TensorExpr, size: Size, *, wraps: bool = False) -> TensorExpr:
    """Return indices into a dimension of this size, checked. With `wraps`, negative ones count from the end."""
    require(index.dtype in (torch.int32, torch.int64))
    if index.builder.ranges.is_within(index.proxy, size):
        return index
    return index.builder.emit("in_range", index.to(torch.int64).proxy, -size if wraps else 0, size)


def take(x: TensorExpr, index: TensorExpr, dim: int) -> TensorExpr:
    """Return `x` gathered along `dim` at indices that are known to be valid."""
    return x.builder.emit("take", x.proxy, index.proxy, dim % x.ndim)


def take_rows(x: TensorExpr, index: TensorExpr, dim: int) -> TensorExpr:
    """Return the slices of `x` that `index` selects along `dim`. The dimensions of `index` replace that dimension."""
    after = x.shape[dim + 1 :]
    spread = x.reshape([*x.shape[: dim + 1], *[1] * (index.ndim - 1), *after])
    return take(spread, index.reshape([*(index.shape or [1]), *[1] * len(after)]), dim)


@rule("embedding")
def _embedding(builder: PrimBuilder, table: TensorExpr, index: TensorExpr, *options: Any) -> TensorExpr:
    return take_rows(table, checked(index, table.shape[0]), 0)


@rule("index_select")
def _index_select(builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr) -> TensorExpr:
    require(x.ndim)
    return take_rows(x, checked(index, x.shape[dim]), dim % x.ndim)


def as_one_index(x: TensorExpr, indices: list[Any]) -> tuple[TensorExpr, TensorExpr, int]:
    """Return a view of `x`, one checked index into it and that index's dimension, which stand for a subscript.

    Several indices must be for adjacent dimensions that can be viewed as one.
    """
    given = [dim for dim, index in enumerate(indices) if index is not None]
    require(given)
    first, last = given[0], given[-1]
    shape, strides = (part[first : last + 1] for part in x.proxy.layout)
    unit = next((stride for size, stride in zip(shape[::-1], strides[::-1]) if size != 1), 1)
    steps = layout.contiguous_strides(shape)
    require(len(given) == len(shape) and layout.equivalent(shape, strides, tuple(step * unit for step in steps)))
    terms = [scaled(checked(indices[dim], x.shape[dim], wraps=True), step) for dim, step in zip(given, steps)]
    if first != last:
        x = x.view(
            (*x.shape[:first], math.prod(shape), *x.shape[last + 1 :]),
            (*x.proxy.strides[:first], unit, *x.proxy.strides[last + 1 :]),
        )
    return x, reduce(operator.add, terms), first


@rule("index")
def _index(builder: PrimBuilder, x: TensorExpr, indices: list[Any]) -> TensorExpr:
    return take_rows(*as_one_index(x, indices))


@rule("gather")
def _gather(
    builder: PrimBuilder, x: TensorExpr, dim: int, index: TensorExpr, *, sparse_grad: bool = False
) -> TensorExpr:
    require(x.ndim == index.ndim > 0)
    shape = [x.shape[d] if d == dim % x.ndim else size for d, size in enumerate(index.shape)]
    return take(x if tuple(shape) == x.shape else x.view(shape, x.proxy.strides), checked(index, x.shape[dim]), dim)
