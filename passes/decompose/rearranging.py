"""Ops that only move or repeat elements, as views and copies."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.passes.decompose.terms import PrimBuilder, TensorExpr, as_element, require, rule


def _permuted(x: TensorExpr, order: Sequence[int]) -> TensorExpr:
    """The last dimensions in another order."""
    kept = x.ndim - len(order)
    dims = [*range(kept), *(kept + dim for dim in order)]
    return x.view([x.shape[dim] for dim in dims], [x.proxy.strides[dim] for dim in dims])


@rule("pixel_shuffle")
def _pixel_shuffle(e: PrimBuilder, x: TensorExpr, factor: int) -> TensorExpr:
    blocks = x.split(x.ndim - 3, e.out.shape[-3]).split(x.ndim - 2, factor)
    return _permuted(blocks, (2, 0, 3, 1)).reshape(e.out.shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(e: PrimBuilder, x: TensorExpr, factor: int) -> TensorExpr:
    blocks = x.split(x.ndim - 1, e.out.shape[-1]).split(x.ndim - 2, e.out.shape[-2])
    return _permuted(blocks, (1, 3, 0, 2)).reshape(e.out.shape)


@rule("repeat")
def _repeat(e: PrimBuilder, x: TensorExpr, counts: list[int]) -> TensorExpr:
    x = x.reshape([*[1] * (len(counts) - x.ndim), *x.shape])
    shape = [size for pair in zip(counts, x.shape) for size in pair]
    return x.view(shape, [step for stride in x.proxy.strides for step in (0, stride)]).reshape(e.out.shape)


@rule("roll")
def _roll(e: PrimBuilder, x: TensorExpr, shifts: list[int], dims: Sequence[int] = ()) -> TensorExpr:
    require(x.ndim and len(shifts) == len(dims))
    for shift, dim in zip(shifts, x.dims(dims)):
        size = x.shape[dim]
        require(type(shift) is int and type(size) is int)
        if shift := shift % size:
            starts = tuple(shift * (d == dim) for d in range(x.ndim))
            moved = e.emit("embed", x.narrow(dim, 0, size - shift).proxy, as_element(0, x.dtype), x.shape, starts)
            x = e.emit("embed", x.narrow(dim, size - shift, shift).proxy, moved.proxy, x.shape, (0,) * x.ndim)
    return x
