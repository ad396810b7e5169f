"""Rules for upsampling.

Each element of the result looks up its sources. The backward is fused for nearest neighbours and a whole factor, where
each element sums a window of the gradient.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from jitcore.ir.layout import Shape
from jitcore.ir.sizes import hint
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.indexing import take
from jitcore.passes.decompose.pooling import repeated, window_sums
from jitcore.passes.decompose.rules import require, rule

_UPSAMPLING = [name for n in (1, 2, 3) for name in (f"upsample_nearest{n}d", f"_upsample_nearest_exact{n}d")]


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
    return repeated(x, _factors(x.shape, builder.out.shape, scales), builder.out.shape)


@rule(*(f"{name}_backward" for name in _UPSAMPLING))
def _upsample_backward(builder: PrimBuilder, grad: TensorExpr, size: Any, input_size: Any, *scales: Any) -> TensorExpr:
    factors = _factors(builder.out.shape, grad.shape, scales)
    return window_sums(grad, factors, factors, builder.out.shape)


def _neighbours(
    x: TensorExpr, dim: int, align_corners: bool, scale: float | None
) -> list[tuple[TensorExpr, TensorExpr]]:
    """Return the positions and the weights of the two elements of `x` between which each result lies along `dim`."""
    builder, before, after = x.builder, x.shape[dim], x.builder.out.shape[dim]
    require(type(before) is int and type(after) is int and type(scale) in (float, type(None)))
    before, after = hint(before), hint(after)
    if align_corners:
        ratio = (before - 1) / (after - 1) if after > 1 else 0
    else:
        ratio = 1 / scale if scale and scale > 0 else before / after
    ratio = ratio if x.dtype is torch.float64 else ctypes.c_float(ratio).value
    target = builder.iota(builder.out.shape, dim).to(x.dtype)
    source = target * ratio if align_corners else (target + 0.5).fma(ratio, -0.5).maximum(0)
    first = source.to(torch.int64).minimum(before - 1)
    weight = (source - first.to(x.dtype)).minimum(1)
    return [(first, 1 - weight), ((first + 1).minimum(before - 1), weight)]


@rule("upsample_bilinear2d")
def _bilinear(
    builder: PrimBuilder, x: TensorExpr, size: Any, align_corners: bool, scale_h: Any = None, scale_w: Any = None
) -> TensorExpr:
    # Eager only copies along a dimension that keeps its size, which shows where an element is infinite.
    require(x.dtype.is_floating_point and all(a != b for a, b in zip(x.shape[2:], builder.out.shape[2:])))
    x = x.upcast()
    (left, left_weight), (right, right_weight) = _neighbours(x, 3, align_corners, scale_w)

    def row(position: TensorExpr) -> TensorExpr:
        line = take(x, position, 2)
        return take(line, left, 3).fma(left_weight, take(line, right, 3) * right_weight)

    (top, top_weight), (bottom, bottom_weight) = _neighbours(x, 2, align_corners, scale_h)
    return row(top).fma(top_weight, row(bottom) * bottom_weight)
