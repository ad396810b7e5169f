"""A training step with its backward inside is one trace, whatever the optimizer."""

import oracle
import pytest
import torch
from torch import nn

import jitcore

OPTIMIZERS = [
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]
OPTIONS = [("AdamW", {"foreach": True}), ("AdamW", {"fused": True}), ("Adam", {"amsgrad": True, "maximize": True})]


def stepping(name, options, steps=6):
    def program(jit):
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 2, bias=name != "Muon"))
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.detach()

        f = jit(step)
        for _ in range(steps):
            yield f(torch.randn(3, 4)), [*model.parameters()], optimizer.state_dict()

    return program


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in OPTIMIZERS), *OPTIONS])
@pytest.mark.parametrize("executor", ["torch", pytest.param("cpp", marks=pytest.mark.long)])
def test_an_optimizer(name, options, executor):
    [f] = oracle.check(stepping(name, options, 9), executor)
    assert jitcore.cache_info(f).misses <= 3
    assert not jitcore.last_backward_traces(f)


def test_a_parameter_is_updated_as_soon_as_its_gradient_is_done():
    [f] = oracle.check(stepping("SGD", {}), "torch")
    nodes = jitcore.last_traces(f)[-1].nodes
    products = [n for n, node in enumerate(nodes) if node.op.name == "aten.mm.default"]
    assert min(n for n, node in enumerate(nodes) if node.writes) < products[-1]


@pytest.mark.parametrize("milestones", [{5: 1, 9: 2}, {5, 9}], ids=["dict", "set"])
def test_a_count_that_is_tested_against_milestones_stays_a_symbol(milestones):
    def program(jit):
        known = milestones.copy()
        f = jit(lambda x, count: x * count if count in known else x + count)
        for count in range(2, 20):
            if count == 12:
                known |= type(known)({15: 1})
            yield f(torch.randn(2), count)

    [f] = oracle.check(program)
    assert jitcore.cache_info(f).misses <= 7
