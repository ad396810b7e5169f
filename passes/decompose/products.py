"""Rules for the matrix products that have few rows, which become the primitive `matmul`.

Such a product reads each weight once and does little with it, so it is bound by memory like any other reduction. In a
kernel of ours, the ops that compute its operands and use its result need no launch and no memory of their own.

These rules are not in `RULES`. They are applied after the partition, which must not take a product for cheap.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore.ir import prims
from jitcore.ir.sizes import hints
from jitcore.kernel.contraction import MAX_ROWS
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.rules import Rule, require, rule

PRODUCT_RULES: dict[str, Rule] = {}
# One program sums all the terms of an element. So a product may have at most this many terms for each of its columns,
# or else be short, since it would otherwise leave most of the device idle for long.
_DEPTH_FOR_A_COLUMN, _SHORT, _MAX_DEPTH = 64, 4096, 1 << 16


def _multiply(builder: PrimBuilder, left: TensorExpr, right: TensorExpr, bias: TensorExpr | None) -> TensorExpr:
    """Return `bias + left @ right`, or decline if a kernel of ours does not suit it."""
    operands = [x for x in (left, right, bias) if x is not None]
    require(left.dtype in (*prims.HALVES, torch.float32) and all(x.dtype is builder.out.dtype for x in operands))
    require(all(x.proxy.layout == tuple(map(hints, x.proxy.layout)) for x in operands))
    (batches, rows, depth), columns = (1, *hints(left.shape))[-3:], hints(right.shape)[-1]
    if depth == 1:  # nothing is summed, however many rows there are
        return left.upcast().fma(right.upcast(), 0.0 if bias is None else bias.upcast())
    require(rows <= MAX_ROWS and depth <= min(_MAX_DEPTH, max(_SHORT, _DEPTH_FOR_A_COLUMN * batches * columns)))
    return builder.emit("matmul", left.proxy, right.proxy, None if bias is None else bias.proxy)


@rule("mm", "bmm", table=PRODUCT_RULES)
def _product(builder: PrimBuilder, left: TensorExpr, right: TensorExpr) -> TensorExpr:
    return _multiply(builder, left, right, None)


@rule("addmm", "baddbmm", table=PRODUCT_RULES)
def _product_with_bias(
    builder: PrimBuilder, bias: TensorExpr, left: TensorExpr, right: TensorExpr, *, beta: Any = 1, alpha: Any = 1
) -> TensorExpr:
    require(all(type(factor) in (int, float) and factor == 1 for factor in (alpha, beta)))
    return _multiply(builder, left, right, bias)


@rule("mv", table=PRODUCT_RULES)
def _matrix_times_vector(builder: PrimBuilder, matrix: TensorExpr, vector: TensorExpr) -> TensorExpr:
    transposed = matrix.view(matrix.shape[::-1], matrix.proxy.strides[::-1])
    return _multiply(builder, vector.reshape([1, *vector.shape]), transposed, None)
