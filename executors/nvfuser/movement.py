"""Translates views, padding and lookups. nvFuser has no `as_strided`, so a view reshapes, slices and permutes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch

from jitcore.executors.nvfuser.definition import Definition, Val, type_of
from jitcore.ir import layout
from jitcore.ir.layout import Layout, Shape
from jitcore.ir.sizes import Size


def shape_of(x: Val) -> Shape:
    assert x.shape is not None
    return x.shape


def broadcast(fd: Definition, x: Val, shape: Shape, dims: Sequence[int] | None = None) -> Val:
    """Broadcast a value to a shape. `dims` are the places of its dimensions in `shape`, by default the last ones."""
    if x.shape == shape:
        return x
    dims = range(len(shape) - len(shape_of(x)), len(shape)) if dims is None else dims
    filled = x.filled and prod(shape) == prod(shape_of(x))
    return fd.call("broadcast_in_dim", x, [*shape], [*dims], dtype=x.dtype, shape=shape, filled=filled)


def _squeeze(fd: Definition, x: Val) -> Val:
    units, rest = [d for d, n in enumerate(shape_of(x)) if n == 1], [n for n in shape_of(x) if n > 1]
    return fd.call("squeeze", x, units, dtype=x.dtype, shape=rest, filled=x.filled) if units else x


def _reshape(fd: Definition, x: Val, shape: Shape) -> Val:
    if x.shape == shape:
        return x
    x, dims = _squeeze(fd, x), [dim for dim, size in enumerate(shape) if size > 1]
    if shape_of(x) != (sizes := tuple(shape[dim] for dim in dims)):
        x = fd.call("reshape", x, [*sizes], dtype=x.dtype, shape=sizes, filled=x.filled)
    return broadcast(fd, x, shape, dims)


def _permute(fd: Definition, x: Val, order: list[int]) -> Val:
    shape = [shape_of(x)[dim] for dim in order]
    return x if order == sorted(order) else fd.call("permute", x, order, dtype=x.dtype, shape=shape, filled=x.filled)


def outer_first(strides: Sequence[Size]) -> list[int]:
    """Return the dimensions in order of decreasing stride."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def full(fd: Definition, shape: Shape, value: object, dtype: torch.dtype) -> Val:
    return fd.call("full", [*shape], fd.constant(value, dtype), type_of(dtype), dtype=dtype, shape=shape, filled=True)


def filled(fd: Definition, x: Val) -> Val:
    """Return the same elements with no broadcast dimension. nvFuser cannot pad one, and `var_mean` miscounts it."""
    if x.filled:
        return x
    return fd.call("where", full(fd, shape_of(x), True, torch.bool), x, x, dtype=x.dtype, shape=x.shape, filled=True)


def iota(fd: Definition, shape: Shape, steps: Shape, start: Size = 0) -> Val:
    """Return the integers `start + sum(coordinate * step)` for each position in a shape."""
    total = None
    for dim, (size, step) in enumerate(zip(shape, steps)):
        if size > 1 and step:
            line = fd.call(
                "iota", size, 0 if total else start, step, type_of(torch.int64), dtype=torch.int64, shape=(size,)
            )
            line = broadcast(fd, line, shape, [dim])
            total = fd.call("add", total, line, dtype=torch.int64, shape=shape) if total else line
    return total or full(fd, shape, start, torch.int64)


def _box(fd: Definition, x: Val, sizes: list[Size], strides: list[Size], shift: Size) -> Val | None:
    """Return a view as a slice of a reshape of `x`, or None if it is not one.

    The dimensions of `x` must be in the order of its memory, and `strides` must descend.
    """
    steps, sizes = [*strides, 1], [*sizes, 1]
    spans = [prod(shape_of(x)), *strides]
    if any(span % step for span, step in zip(spans, steps)):
        return None
    dims = [(span // step, shift % span // step, size) for span, step, size in zip(spans, steps, sizes)]
    if any(start + size > extent for extent, start, size in dims):
        return None
    dims = [dim for dim in dims if dim[0] > 1]
    x = _reshape(fd, x, tuple(extent for extent, _, _ in dims))
    if any(size < extent for extent, _, size in dims):
        starts, ends = [start for _, start, _ in dims], [start + size for _, start, size in dims]
        x = fd.call("slice", x, starts, ends, dtype=x.dtype, shape=[size for *_, size in dims], filled=x.filled)
    return _squeeze(fd, x)


def _select(fd: Definition, x: Val, index: Val, dim: int) -> Val:
    """Return the slices of `x` along `dim` at all the elements of `index` in order, as `index_select` does."""
    count, sizes = prod(shape_of(index)), shape_of(x)
    shape = (*sizes[:dim], count, *sizes[dim + 1 :])
    return fd.call("index_select", x, _reshape(fd, index, (count,)), dim, dtype=x.dtype, shape=shape)


def view(fd: Definition, x: Val, base_strides: Shape, wanted: Layout, shift: Size) -> Val:
    """Return what `as_strided` would give if `x` lay in memory with the dense `base_strides`."""
    shape, strides = wanted
    x = _permute(fd, _squeeze(fd, x), outer_first([s for n, s in zip(shape_of(x), base_strides) if n > 1]))
    moving = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    order = outer_first([strides[dim] for dim in moving])
    sizes, steps = ([values[moving[n]] for n in order] for values in (shape, strides))
    found = _box(fd, x, sizes, steps, shift)
    if found is None:  # windows that overlap, or steps that do not divide what they step through
        flat = _reshape(fd, x, (prod(shape_of(x)),))
        found = _reshape(fd, _select(fd, flat, iota(fd, tuple(sizes), tuple(steps), shift), 0), tuple(sizes))
    return broadcast(fd, _permute(fd, found, [order.index(n) for n in range(len(order))]), shape, moving)


def pad(fd: Definition, x: Val, value: object, shape: Shape, starts: Shape) -> Val:
    """Return `x` placed at `starts` in a tensor of `shape` that is otherwise filled with `value`."""
    last_first = [*zip(shape, shape_of(x), starts)][::-1]
    widths = [width for size, own, start in last_first for width in (start, size - own - start)]
    if not any(widths):
        return x
    return fd.call("pad", filled(fd, x), widths, fd.constant(value, x.dtype), dtype=x.dtype, shape=shape, filled=True)


def take(fd: Definition, x: Val, index: Val, dim: int, shape: Shape) -> Val:
    """Return the elements of `x` at `index` along `dim`, where both are broadcast to `shape` in other dimensions."""
    sizes = shape_of(x)
    places = (1,) * (len(shape) - len(shape_of(index))) + shape_of(index)
    others = [d for d in range(len(shape)) if d != dim]
    if any(sizes[d] > 1 and places[d] > 1 for d in others):
        x = broadcast(fd, x, (*shape[:dim], sizes[dim], *shape[dim + 1 :]))
        return fd.call("take_along_axis", x, broadcast(fd, index, shape), dim, dtype=x.dtype, shape=shape)
    # Whole rows are looked up. A table that was broadcast for a gather might be written out at that size.
    rows = _select(fd, _squeeze(fd, x), index, sum(size > 1 for size in sizes[:dim]))
    steps = layout.contiguous_strides((*sizes[:dim], prod(places), *sizes[dim + 1 :]))
    within = layout.contiguous_strides(places)
    strides = tuple(within[d] * steps[dim] if places[d] > 1 else steps[d] for d in range(len(shape)))
    return view(fd, rows, layout.contiguous_strides(shape_of(rows)), (shape, strides), 0)
