"""What a forward saves under checkpoints and a budget, and the memory that `plan` shows for it."""

import pickle

import oracle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitcore
from jitcore.passes import stream_gradients


def blocks(count=6):
    return [nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 8)) for _ in range(count)]


def residual(layers, run=lambda block, x: block(x)):
    def loss(x):
        for block in layers:
            x = x + run(block, x)
        return x.square().mean()

    return loss


def with_backward(loss):
    return lambda x: loss(x).backward()


@pytest.mark.parametrize("is_whole_step", [False, True])
@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_a_budget_keeps_eagers_gradients(executor, is_whole_step):
    def program(jit):
        layers = nn.ModuleList(blocks(2)).to(oracle.DEVICE)
        step = jit(with_backward(residual(layers))) if is_whole_step else with_backward(jit(residual(layers)))
        for _ in range(3):
            step(torch.randn(16, 8, device=oracle.DEVICE))
            yield [parameter.grad for parameter in layers.parameters()], torch.rand(1)

    budgeted = jitcore.jit(executors=[executor], memory_budget=0.3, strict=True)
    for pair in zip(oracle.observe(program, lambda fn: fn), oracle.observe(program, budgeted), strict=True):
        oracle.assert_same(*pair)


@pytest.mark.parametrize("budget", [0.7, 0.4, 0.2])
def test_no_more_is_saved_than_the_budget_allows(budget):
    loss, x = residual(blocks()), torch.randn(4096, 8)
    whole, cut = (jitcore.plan(jitcore.jit(loss, memory_budget=share), x) for share in (None, budget))
    assert cut.saved_bytes <= budget * whole.saved_bytes + x.nbytes and cut.peak_bytes < whole.peak_bytes


@pytest.mark.parametrize("wrap", [lambda loss: loss, with_backward])
def test_checkpointed_blocks_keep_neither_activations_nor_masks(wrap):
    layers, x = blocks(12), torch.randn(4096, 8)
    checkpointed = residual(layers, lambda block, x: checkpoint(block, x, use_reentrant=False))
    plain, small = (jitcore.plan(jitcore.jit(wrap(loss)), x) for loss in (residual(layers), checkpointed))
    assert small.peak_bytes < plain.peak_bytes / 4 and small.eager.peak_bytes < plain.eager.peak_bytes / 4


def test_the_peak_counts_the_tensors_that_are_alive_together():
    plan = jitcore.plan(jitcore.jit(lambda x: (x.sin().cos() + x.exp()).sum()), torch.ones(256))
    assert [step.live_bytes for step in plan.forward] == [1024, 2048, 2048, 3072, 1028]
    assert plan.peak_bytes == 3072 and "3.0 KiB  ############" in str(plan)


def test_gradients_leave_a_backward_in_batches(monkeypatch):
    monkeypatch.setattr("jitcore.compiler.fragment.BATCH_BYTES", 1000)
    monkeypatch.setattr(stream_gradients, "BATCH_BYTES", 1000)
    layers = nn.ModuleList(blocks(3))

    def program(jit):
        f = jit(residual(layers))
        for _ in range(3):
            yield torch.autograd.grad(f(torch.randn(4, 8)), [*layers.parameters()])

    [f] = oracle.check(program)
    assert str(jitcore.last_backward_traces(f)[-1]).count("yield") >= 3


@pytest.mark.parametrize(
    ("budget", "error"), [(0, ValueError), (1.5, ValueError), ("half", TypeError), (True, TypeError)]
)
def test_a_bad_budget_is_refused(budget, error):
    with pytest.raises(error, match="memory_budget"):
        jitcore.jit(torch.sin, memory_budget=budget)


def test_a_budget_is_pickled():
    model, x = nn.Sequential(*blocks()), torch.randn(4096, 8)
    restored = pickle.loads(pickle.dumps(jitcore.jit(model, memory_budget=0.3)))
    assert jitcore.plan(restored, x).saved_bytes < jitcore.plan(jitcore.jit(model), x).saved_bytes / 2


@pytest.mark.parametrize("reduce", [lambda t: t.amax(-1), torch.max, lambda t: t.norm(float("inf"), -1)])
def test_a_value_that_the_backward_compares_with_its_maximum_is_not_computed_again(reduce):
    def make():
        return (torch.randn(5, 8, device=oracle.DEVICE, requires_grad=True),)

    (f,) = oracle.check(oracle.calling(lambda x: reduce(x.cos().view(-1, 2, 4)), make), "triton")
    backward = str(jitcore.last_backward_traces(f)[-1])
    assert "prims.sin(" in backward and "prims.cos(" not in backward
