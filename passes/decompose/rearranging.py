"""Rules for the ops that only move or repeat elements, which become views and copies."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.ir.sizes import Size
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr, as_element
from jitcore.passes.decompose.indexing import take
from jitcore.passes.decompose.rules import require, rule


def _permuted(x: TensorExpr, order: Sequence[int]) -> TensorExpr:
    """Return a view of `x` with its last `len(order)` dimensions permuted."""
    kept = x.ndim - len(order)
    dims = [*range(kept), *(kept + dim for dim in order)]
    return x.view([x.shape[dim] for dim in dims], [x.proxy.strides[dim] for dim in dims])


@rule("pixel_shuffle")
def _pixel_shuffle(builder: PrimBuilder, x: TensorExpr, factor: int) -> TensorExpr:
    blocks = x.split(x.ndim - 3, builder.out.shape[-3]).split(x.ndim - 2, factor)
    return _permuted(blocks, (2, 0, 3, 1)).reshape(builder.out.shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(builder: PrimBuilder, x: TensorExpr, factor: int) -> TensorExpr:
    blocks = x.split(x.ndim - 1, builder.out.shape[-1]).split(x.ndim - 2, builder.out.shape[-2])
    return _permuted(blocks, (1, 3, 0, 2)).reshape(builder.out.shape)


@rule("repeat")
def _repeat(builder: PrimBuilder, x: TensorExpr, counts: list[int]) -> TensorExpr:
    """Decompose `repeat` as a view that has a dimension of stride 0 before each one of `x`, and then a reshape."""
    x = x.reshape([*[1] * (len(counts) - x.ndim), *x.shape])
    shape = [size for pair in zip(counts, x.shape) for size in pair]
    return x.view(shape, [step for stride in x.proxy.strides for step in (0, stride)]).reshape(builder.out.shape)


@rule("roll")
def _roll(builder: PrimBuilder, x: TensorExpr, shifts: list[Size], dims: Sequence[int] = ()) -> TensorExpr:
    """Decompose `roll` by embedding, for each dimension, the two pieces of `x` in each other's places."""
    require(x.ndim and len(shifts) == len(dims))
    for shift, dim in zip(shifts, x.dims(dims)):
        size = x.shape[dim]
        require(type(shift) is int and type(size) is int)
        if shift := shift % size:
            starts = tuple(shift * (d == dim) for d in range(x.ndim))
            moved = builder.emit("embed", x.narrow(dim, 0, size - shift).proxy, as_element(0, x.dtype), x.shape, starts)
            x = builder.emit("embed", x.narrow(dim, size - shift, shift).proxy, moved.proxy, x.shape, (0,) * x.ndim)
    return x


@rule("flip")
def _flip(builder: PrimBuilder, x: TensorExpr, dims: Sequence[int]) -> TensorExpr:
    """Decompose `flip` as a lookup, since a stride cannot be negative."""
    for dim in x.dims(dims) if dims else ():
        if x.shape[dim] != 1:
            x = take(x, x.shape[dim] - 1 - builder.iota(x.shape, dim), dim)
    return x


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d", reflects=True)
@rule("replication_pad1d", "replication_pad2d", "replication_pad3d", reflects=False)
def _pad_from_inside(builder: PrimBuilder, x: TensorExpr, pad: Sequence[Size], *, reflects: bool) -> TensorExpr:
    require(all(amount >= 0 for amount in pad))
    for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2]):
        if before != 0 or after != 0:
            position, last = builder.iota(builder.out.shape, dim) - before, x.shape[dim] - 1
            x = take(x, last - (last - position.abs()).abs() if reflects else position.maximum(0).minimum(last), dim)
    return x
