"""Rules for the ops that copy a tensor, fill one with a value, or make a range.

A rule here only says what the elements are. The builder then casts and broadcasts them to the op's result.
"""

from __future__ import annotations

from typing import Any

from jitcore.ir.sizes import hint
from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.pointwise import scaled
from jitcore.passes.decompose.rules import RULES, require, rule


def _fill(builder: PrimBuilder, value: Any) -> TensorExpr:
    """Return the elements of a result that is filled with `value`, which is a number or a tensor."""
    return value if isinstance(value, TensorExpr) else builder.full(value, builder.out.dtype, builder.out.shape)


RULES.update(
    {
        "copy": lambda builder, destination, source, non_blocking=False: _fill(builder, source),
        "fill": lambda builder, x, value: _fill(builder, value),
        "zero": lambda builder, x: _fill(builder, 0),
        "scalar_tensor": lambda builder, value, **options: _fill(builder, value),
        "new_full": lambda builder, x, size, value, **options: _fill(builder, value),
        **dict.fromkeys(("clone", "_to_copy"), lambda builder, x, **options: x),
        **dict.fromkeys(("full", "full_like"), lambda builder, like, value, **options: _fill(builder, value)),
        **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda builder, *like, **options: _fill(builder, 0)),
        **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda builder, *like, **options: _fill(builder, 1)),
    }
)


@rule("arange")
def _arange(builder: PrimBuilder, *bounds: Any, **options: Any) -> TensorExpr:
    """Decompose a range of integers. `bounds` is `(end,)`, `(start, end)` or `(start, end, step)`."""
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    require(type(hint(start)) is int is type(hint(step)))
    counted = scaled(builder.iota(builder.out.shape, 0), step)
    return counted + start if start != 0 else counted
