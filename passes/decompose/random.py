"""Random ops drawn inside kernels, for `fast_random=True`. The backward redraws a mask instead of loading it."""

from __future__ import annotations

from typing import Any

import torch

from jitcore.passes.decompose.terms import PrimBuilder, Rule, TensorExpr, require, rule

RULES: dict[str, Rule] = {}


@rule("native_dropout", table=RULES)
def _dropout(e: PrimBuilder, x: TensorExpr, p: float, train: bool | None) -> tuple[TensorExpr, TensorExpr]:
    require(train is not False and 0 < p < 1)
    keep = e.uniform(x.shape) < 1 - p
    return x.wide() * keep.to(x.wide().dtype) * (1 / (1 - p)), keep


@rule("bernoulli", table=RULES)
def _bernoulli(e: PrimBuilder, x: TensorExpr, p: Any = 0.5) -> TensorExpr:
    require(e.in_place and isinstance(p, float))
    return e.uniform(x.shape) < p


@rule("rand", "rand_like", table=RULES)
def _rand(e: PrimBuilder, like: Any, **options: Any) -> TensorExpr:
    require(e.out.dtype is torch.float32 and options.get("generator") is None)
    return e.uniform(e.out.shape)
