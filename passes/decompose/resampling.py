"""Rules for nearest-neighbour upsampling and average pooling, where the windows are whole and all alike.

A window is summed one strided view at a time, so that the op stays elementwise and fuses with what follows it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from jitcore.ir.layout import Shape
from jitcore.ir.sizes import hint
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.rules import require, rule

_LARGEST_WINDOW = 16  # each element of a window is a load of its own
_UPSAMPLING = [name for n in (1, 2, 3) for name in (f"upsample_nearest{n}d", f"_upsample_nearest_exact{n}d")]


def _repeated(x: TensorExpr, factors: Sequence[int], shape: Shape) -> TensorExpr:
    """Return `x` in `shape`, with each element repeated by these factors along the last dimensions."""
    counts = [*[1] * (x.ndim - len(factors)), *factors]
    sizes = [size for pair in zip(x.shape, counts) for size in pair]
    return x.view(sizes, [step for stride in x.proxy.strides for step in (stride, 0)]).reshape(shape)


def _window_sums(x: TensorExpr, window: Sequence[int], steps: Sequence[int], shape: Shape) -> TensorExpr:
    """Return, in `shape`, the sums of the windows that start at these steps along the last dimensions of `x`."""
    require(x.dtype.is_floating_point and math.prod(window) <= _LARGEST_WINDOW)
    kept, inner = x.proxy.strides[: -len(window)], x.proxy.strides[-len(window) :]
    strides = [*kept, *map(operator.mul, inner, steps)]
    shifts = (sum(map(operator.mul, inner, place)) for place in itertools.product(*map(range, window)))
    return reduce(operator.add, (x.view(shape, strides, shift).upcast() for shift in shifts)) + 0.0  # never -0


def _factors(small: Shape, large: Shape, scales: Sequence[float | None]) -> list[int]:
    """Return by how much each spatial dimension is upsampled.

    Eager multiplies each position by the reciprocal in float32, which is sure to be exact only for a power of two.
    """
    require(all(type(size) is int and size < 1 << 22 for size in (*small[2:], *large[2:])))
    factors = [hint(after // before) for before, after in zip(small[2:], large[2:])]
    for before, after, factor, scale in itertools.zip_longest(small[2:], large[2:], factors, scales):
        require(before * factor == after and factor.bit_count() == 1 and scale in (None, factor))
    return factors


@rule(*_UPSAMPLING)
def _upsample(builder: PrimBuilder, x: TensorExpr, size: Any, *scales: Any) -> TensorExpr:
    return _repeated(x, _factors(x.shape, builder.out.shape, scales), builder.out.shape)


@rule(*(f"{name}_backward" for name in _UPSAMPLING))
def _upsample_backward(builder: PrimBuilder, grad: TensorExpr, size: Any, input_size: Any, *scales: Any) -> TensorExpr:
    factors = _factors(builder.out.shape, grad.shape, scales)
    return _window_sums(grad, factors, factors, builder.out.shape)


def _pooling(
    window: Any,
    steps: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    pads_count: bool = True,
    divisor: Any = None,
) -> tuple[list[int], list[int], int]:
    """Return the window, the steps and the divisor of an average pooling, from the op's arguments."""
    require(all(type(n) is int for n in (*window, *steps, *padding)) and not any(padding) and not ceil_mode)
    window, steps = ([*sizes, *sizes][:2] for sizes in (window, steps or window))  # one number stands for both
    return window, steps, divisor or math.prod(window)


@rule("avg_pool2d")
def _average_pool(builder: PrimBuilder, x: TensorExpr, *options: Any) -> TensorExpr:
    window, steps, divisor = _pooling(*options)
    return _window_sums(x, window, steps, builder.out.shape) / divisor


@rule("avg_pool2d_backward")
def _average_pool_backward(builder: PrimBuilder, grad: TensorExpr, x: TensorExpr, *options: Any) -> TensorExpr:
    window, steps, divisor = _pooling(*options)
    require(window == steps and x.shape[-2:] == tuple(map(operator.mul, grad.shape[-2:], window)))
    return _repeated(grad.upcast() / divisor + 0.0, window, x.shape)
