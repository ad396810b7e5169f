"""Rules for pooling in two dimensions, with small windows.

A window is taken one strided view at a time, so that the op stays elementwise and fuses with what is around it. In the
backward, each element looks at the few windows that may contain it, so that no two programs write to one place.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from jitcore.ir import layout, prims
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, below, hint
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr, as_element
from jitcore.passes.decompose.indexing import take_rows
from jitcore.passes.decompose.pointwise import is_nan
from jitcore.passes.decompose.rules import require, rule

_LARGEST_WINDOW = 16  # each element of a window is a load of its own


def repeated(x: TensorExpr, factors: Sequence[int], shape: Shape) -> TensorExpr:
    """Return `x` in `shape`, with each element repeated by these factors along the last dimensions."""
    counts = [*[1] * (x.ndim - len(factors)), *factors]
    sizes = [size for pair in zip(x.shape, counts) for size in pair]
    return x.view(sizes, [step for stride in x.proxy.strides for step in (stride, 0)]).reshape(shape)


def _places(x: TensorExpr, window: Sequence[int], steps: Sequence[int], shape: Shape) -> list[TensorExpr]:
    """Return, for each place in a window, a view in `shape` of the element that every window has there."""
    require(math.prod(window) <= _LARGEST_WINDOW)
    kept, inner = x.proxy.strides[: -len(window)], x.proxy.strides[-len(window) :]
    strides = [*kept, *map(operator.mul, inner, steps)]
    shifts = (sum(map(operator.mul, inner, place)) for place in itertools.product(*map(range, window)))
    return [x.view(shape, strides, shift) for shift in shifts]


def window_sums(x: TensorExpr, window: Sequence[int], steps: Sequence[int], shape: Shape) -> TensorExpr:
    """Return, in `shape`, the sums of the windows that start at these steps along the last dimensions of `x`."""
    require(x.dtype.is_floating_point)
    return reduce(operator.add, (place.upcast() for place in _places(x, window, steps, shape))) + 0.0  # never -0


def _padded(x: TensorExpr, value: Any, before: Sequence[Size], sizes: Sequence[Size]) -> TensorExpr:
    """Return `x` with `value` around it, so that it starts at `before` and its last two sizes are at least `sizes`."""
    ends = [size + start for size, start in zip(x.shape[-2:], before)]
    shape = (*x.shape[:-2], *(end if below(size, end) else max(size, end) for size, end in zip(sizes, ends)))
    if shape == x.shape:
        return x
    starts, strides = (*[0] * (x.ndim - 2), *before), layout.preserved_strides(shape, x.proxy.strides)
    return x.builder.emit("embed", x.proxy, as_element(value, x.dtype), shape, starts, strides=strides)


class _Window(NamedTuple):
    """One of the windows around each element of a pooling's input."""

    values: list[TensorExpr]  # those of the pooled tensors for the window
    place: TensorExpr  # of the element in the window, counting along its rows
    contains: TensorExpr  # whether there is such a window, and the element lies in it


class _Windows(NamedTuple):
    """The windows of a pooling. Each field has a number for the height and one for the width."""

    sizes: list[int]
    steps: list[int]
    padding: list[int]

    @staticmethod
    def of(sizes: Any, steps: Any, padding: Any) -> _Windows:
        """Return the windows for an op's arguments, in which one number may stand for both."""
        fields = [[given] if type(given) is int else given for given in (sizes, steps or sizes, padding)]
        require(all(type(n) is int for given in fields for n in given))
        return _Windows(*([*given, *given][:2] for given in fields))

    def places(self, x: TensorExpr, outside: Any, shape: Shape) -> list[TensorExpr]:
        """Return the element at each place of every window, or `outside` where the window leaves `x`."""
        reach = [(count - 1) * step + size for count, step, size in zip(shape[-2:], self.steps, self.sizes)]
        return _places(_padded(x, outside, self.padding, reach), self.sizes, self.steps, shape)

    def around(self, pooled: Sequence[TensorExpr], shape: Shape) -> Iterator[_Window]:
        """Yield, in order, each of the windows that may contain an element of the input, which has this `shape`."""
        builder, (*leading, height, width) = pooled[0].builder, pooled[0].shape
        depths = [-(-size // step) for size, step in zip(self.sizes, self.steps)]
        require(math.prod(depths) <= _LARGEST_WINDOW)

        def along(dim: int, count: Size) -> Iterator[tuple[TensorExpr, TensorExpr, TensorExpr]]:
            position = builder.iota(shape[-2:], dim).to(torch.int32) + self.padding[dim]
            for back in reversed(range(depths[dim])):
                number = position.quotient(self.steps[dim]) - back
                offset = position - number * self.steps[dim]
                nearest = number.maximum(0).minimum(builder.full(count - 1, torch.int64).to(torch.int32))
                yield nearest, offset, nearest.eq(number) & (offset < self.sizes[dim])

        def flattened(x: TensorExpr) -> TensorExpr:
            *outer, down, across = x.proxy.strides
            sizes = [*leading, height * width]
            return x.view(sizes, [*outer, across]) if down == across * width else x.reshape(sizes)

        flat = [*map(flattened, pooled)]
        for (row, down, in_rows), (column, across, in_columns) in itertools.product(along(0, height), along(1, width)):
            number = row.to(torch.int64) * width + column.to(torch.int64)
            values = [take_rows(x, number, len(leading)) for x in flat]
            yield _Window(values, down * self.sizes[1] + across, in_rows & in_columns)

    def starts(self, builder: PrimBuilder, shape: Shape, dim: int) -> TensorExpr:
        """Return where each window starts along the dimension -2 or -1. `shape` is that of the pooled tensor."""
        return builder.iota(shape, len(shape) + dim) * self.steps[dim] - self.padding[dim]

    def coverage(self, builder: PrimBuilder, shape: Shape, dim: int, count: Size, low: int) -> TensorExpr:
        """Return how many elements of each window lie in `[low, count - low)` along the dimension -2 or -1."""
        start = self.starts(builder, shape, dim)
        return (start + self.sizes[dim]).minimum(count - low) - start.maximum(low)


@rule("max_pool2d_with_indices")
def _max_pool(
    builder: PrimBuilder,
    x: TensorExpr,
    sizes: Any,
    steps: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[TensorExpr, TensorExpr]:
    require(x.dtype.is_floating_point and _Windows.of(dilation, (), 0).sizes == [1, 1])
    windows, shape = _Windows.of(sizes, steps, padding), builder.out.shape
    insides = windows.places(builder.full(True, torch.bool, x.shape[-2:]), False, shape[-2:])
    best, chosen = x.full(-math.inf), builder.full(0, torch.int32)
    # Eager takes the first of equal elements, but the last NaN.
    for place, (value, inside) in reversed([*enumerate(zip(windows.places(x, -math.inf, shape), insides))]):
        wins = inside & ~is_nan(best) & ~(value < best)
        best, chosen = wins.where(value, best), wins.where(place, chosen)
    # The partition can save this byte for the backward, in place of the eight of an index.
    chosen = chosen.to(torch.int8).to(torch.int32)
    within = chosen.quotient(windows.sizes[1]), chosen.fmod(windows.sizes[1])
    row, column = (windows.starts(builder, shape, dim) + within[dim].to(torch.int64) for dim in (-2, -1))
    return best, row * x.shape[-1] + column


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(
    builder: PrimBuilder,
    grad: TensorExpr,
    x: TensorExpr,
    sizes: Any,
    steps: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    indices: TensorExpr,
) -> TensorExpr:
    require(_Windows.of(dilation, (), 0).sizes == [1, 1] and grad.dtype is x.dtype)
    windows, width = _Windows.of(sizes, steps, padding), x.shape[-1]
    require(math.prod(windows.sizes) <= _LARGEST_WINDOW)
    # Each index becomes one byte, for its place in its window, since several elements have to look at it.
    row = indices.quotient(width)
    down, across = (
        row - windows.starts(builder, grad.shape, -2),
        indices - row * width - windows.starts(builder, grad.shape, -1),
    )
    total: Any = 0.0
    for (chosen, term), place, contains in windows.around(
        [(down * windows.sizes[1] + across).to(torch.int8), grad], x.shape
    ):
        total = total + chosen.to(torch.int32).eq(contains.where(place, -1)).where(term.upcast(), 0)
    return total


def _divisors(
    like: TensorExpr, windows: _Windows, image: Shape, ceil_mode: bool, pads_count: bool, divisor: Any
) -> Any:
    """Return what an average pooling divides each window's sum by. `like` has the shape and dtype of those sums."""
    if divisor or not (ceil_mode or (any(windows.padding) and not pads_count)):
        return divisor or math.prod(windows.sizes)
    height, width = (
        windows.coverage(like.builder, like.shape, dim, image[dim], -windows.padding[dim] if pads_count else 0)
        for dim in (-2, -1)
    )
    return (height * width).to(like.dtype)


def _divided(x: TensorExpr, divisor: Any) -> TensorExpr:
    """Return `x / divisor`, by a reciprocal where that is exact or the result has a half type."""
    is_close_enough = type(divisor) is int and (divisor.bit_count() == 1 or x.builder.out.dtype in prims.HALVES)
    return x * (1 / divisor) if is_close_enough else x / divisor


@rule("avg_pool2d")
def _average_pool(
    builder: PrimBuilder,
    x: TensorExpr,
    sizes: Any,
    steps: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    pads_count: bool = True,
    divisor: Any = None,
) -> TensorExpr:
    require(x.dtype.is_floating_point)
    windows = _Windows.of(sizes, steps, padding)
    sums = reduce(operator.add, (place.upcast() for place in windows.places(x, 0, builder.out.shape))) + 0.0
    return _divided(sums, _divisors(sums, windows, x.shape, ceil_mode, pads_count, divisor))


def _may_be_channels_last(x: TensorExpr) -> bool:
    """Return whether eager may take a tensor, which need not be dense, for channels-last in some call."""
    return x.ndim == 4 and not below(x.proxy.strides[3], x.proxy.strides[1])


@rule("avg_pool2d_backward")
def _average_pool_backward(
    builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, sizes: Any, steps: Any, padding: Any, *options: Any
) -> TensorExpr:
    windows, grad = _Windows.of(sizes, steps, padding), grad.upcast()
    # CUDA's channels-last kernel has overlooked the padding (PyTorch issue 188344). Only it can give eager's result.
    require(not (any(windows.padding) and x.proxy.device.type == "cuda" and _may_be_channels_last(x)))
    around = windows.around([_divided(grad, _divisors(grad, windows, x.shape, *options))], x.shape)
    return reduce(operator.add, (window.contains.where(window.values[0], 0) for window in around)) + 0.0


def _whole_windows(small: Shape, large: Shape) -> list[int]:
    """Return the size of the windows of an adaptive pooling, which must all be alike."""
    require(all(type(a) is int and type(b) is int and b % a == 0 for a, b in zip(small[-2:], large[-2:])))
    return [hint(b // a) for a, b in zip(small[-2:], large[-2:])]


@rule("_adaptive_avg_pool2d")
def _adaptive_pool(builder: PrimBuilder, x: TensorExpr, size: Any) -> TensorExpr:
    window = _whole_windows(builder.out.shape, x.shape)
    return _divided(window_sums(x, window, window, builder.out.shape), math.prod(window))


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr) -> TensorExpr:
    window = _whole_windows(grad.shape, x.shape)
    return repeated(_divided(grad.upcast(), math.prod(window)) + 0.0, window, x.shape)
