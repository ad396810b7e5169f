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

from jitcore.ir import layout
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, below, hint
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr, as_element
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

    def around(self, pooled: TensorExpr, outside: Any, shape: Shape) -> Iterator[TensorExpr]:
        """Yield, in the input's `shape`, the elements of `pooled` for the windows that may contain each element.

        They come in the order of the windows. Where there is no such window, the element is `outside`.
        """
        depths = [-(-size // step) for size, step in zip(self.sizes, self.steps)]
        require(math.prod(depths) <= _LARGEST_WINDOW)
        reach = [
            (n + pad - 1) // step + depth for n, pad, step, depth in zip(shape[-2:], self.padding, self.steps, depths)
        ]
        padded = _padded(pooled, outside, [depth - 1 for depth in depths], reach)
        spread = repeated(padded, self.steps, (*shape[:-2], *map(operator.mul, padded.shape[-2:], self.steps)))
        for place in itertools.product(*map(range, depths)):
            starts = (n * step + pad for n, step, pad in zip(place, self.steps, self.padding))
            yield spread.view(shape, spread.proxy.strides, sum(map(operator.mul, starts, spread.proxy.strides[-2:])))

    def coverage(self, builder: PrimBuilder, shape: Shape, dim: int, count: Size, low: int) -> TensorExpr:
        """Return how many elements of each window lie in `[low, count - low)` along the dimension -2 or -1."""
        start = builder.iota(shape, len(shape) + dim) * self.steps[dim] - self.padding[dim]
        return (start + self.sizes[dim]).minimum(count - low) - start.maximum(low)


def _positions(builder: PrimBuilder, image: Sequence[Size]) -> TensorExpr:
    """Return the number of each element of an image, counting along its rows."""
    return builder.emit("iota", tuple(image), (image[1], 1), builder.out.device)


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
    row, column = (
        builder.iota(shape, len(shape) + dim) * windows.steps[dim] - windows.padding[dim] + within[dim].to(torch.int64)
        for dim in (-2, -1)
    )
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
    windows, own = _Windows.of(sizes, steps, padding), _positions(builder, x.shape[-2:])
    pairs = zip(windows.around(indices, -1, x.shape), windows.around(grad, 0, x.shape))
    return reduce(operator.add, (index.eq(own).where(term.upcast(), 0) for index, term in pairs)) + 0.0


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
    return sums / _divisors(sums, windows, x.shape, ceil_mode, pads_count, divisor)


@rule("avg_pool2d_backward")
def _average_pool_backward(
    builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, sizes: Any, steps: Any, padding: Any, *options: Any
) -> TensorExpr:
    windows, grad = _Windows.of(sizes, steps, padding), grad.upcast()
    shares = windows.around(grad / _divisors(grad, windows, x.shape, *options), 0, x.shape)
    depths = (range(-(-size // step) - 1, -1, -1) for size, step in zip(windows.sizes, windows.steps))
    total: Any = 0.0
    for share, back in zip(shares, itertools.product(*depths)):
        for dim in (-2, -1):  # the earliest window may end before the element
            if (room := windows.sizes[dim] - back[dim] * windows.steps[dim]) < windows.steps[dim]:
                within = (builder.iota(x.shape, x.ndim + dim) + windows.padding[dim]).fmod(windows.steps[dim])
                share = (within < room).where(share, 0)
        total = total + share
    return total


def _whole_windows(small: Shape, large: Shape) -> list[int]:
    """Return the size of the windows of an adaptive pooling, which must all be alike."""
    require(all(type(a) is int and type(b) is int and b % a == 0 for a, b in zip(small[-2:], large[-2:])))
    return [hint(b // a) for a, b in zip(small[-2:], large[-2:])]


@rule("_adaptive_avg_pool2d")
def _adaptive_pool(builder: PrimBuilder, x: TensorExpr, size: Any) -> TensorExpr:
    window = _whole_windows(builder.out.shape, x.shape)
    return window_sums(x, window, window, builder.out.shape) / math.prod(window)


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr) -> TensorExpr:
    window = _whole_windows(grad.shape, x.shape)
    return repeated(grad.upcast() / math.prod(window) + 0.0, window, x.shape)
