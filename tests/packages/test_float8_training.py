"""torchao's float8 training, whose scaling and casts fuse around each product."""

import oracle
import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import jitcore


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_only_the_products_are_left_to_torch(recipe):
    def program(jit):
        model = nn.Sequential(nn.Linear(32, 48, bias=False))
        f = jit(convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe)))
        for _ in range(3):
            x = torch.randn(32, 32, requires_grad=True)
            yield (y := f(x)), torch.autograd.grad(y, (x, model[0].weight), torch.randn(32, 48))

    (f,) = oracle.check(program, "triton")
    plan = jitcore.plan(f, torch.randn(32, 32, requires_grad=True))
    left = [step.name for step in (*plan.forward, *plan.backward) if step.executor == "torch"]
    assert left == ["aten._scaled_mm.default"] * 3
