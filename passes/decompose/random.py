"""Random ops drawn inside kernels, for `fast_random=True`. The backward redraws a mask instead of loading it."""

from __future__ import annotations

from typing import Any

import torch

from jitcore.passes.decompose.terms import Emitter, Rule, Term, require, rule

RULES: dict[str, Rule] = {}


@rule("native_dropout", table=RULES)
def _dropout(e: Emitter, x: Term, p: float, train: bool | None) -> tuple[Term, Term]:
    require(train is not False and 0 < p < 1)
    keep = e.uniform(x.shape) < 1 - p
    return x.wide() * keep.to(x.wide().dtype) * (1 / (1 - p)), keep


@rule("bernoulli", table=RULES)
def _bernoulli(e: Emitter, x: Term, p: Any = 0.5) -> Term:
    require(e.in_place and isinstance(p, float))
    return e.uniform(x.shape) < p


@rule("rand", "rand_like", table=RULES)
def _rand(e: Emitter, like: Any, **options: Any) -> Term:
    require(e.out.dtype is torch.float32 and options.get("generator") is None)
    return e.uniform(e.out.shape)
