"""Rules for random ops whose numbers are drawn inside kernels, which are used only with `fast_random=True`.

The numbers depend only on a seed and a position, so the backward can draw a mask again instead of loading it.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore.passes.decompose.builder import PrimBuilder, TensorExpr
from jitcore.passes.decompose.rules import RANDOM_RULES, require, rule


@rule("native_dropout", table=RANDOM_RULES)
def _dropout(builder: PrimBuilder, x: TensorExpr, p: float, train: bool | None) -> tuple[TensorExpr, TensorExpr]:
    require(train is not False and 0 < p < 1)
    keep = builder.uniform(x.shape) < 1 - p
    return x.upcast() * keep.to(x.upcast().dtype) * (1 / (1 - p)), keep


@rule("bernoulli", table=RANDOM_RULES)
def _bernoulli(builder: PrimBuilder, x: TensorExpr, p: Any = 0.5) -> TensorExpr:
    require(builder.in_place and isinstance(p, float))
    return builder.uniform(x.shape) < p


@rule("rand", "rand_like", table=RANDOM_RULES)
def _rand(builder: PrimBuilder, like: Any, **options: Any) -> TensorExpr:
    require(builder.out.dtype is torch.float32 and options.get("generator") is None)
    return builder.uniform(builder.out.shape)
