"""`check` names what makes a call differ from eager, raises no false alarm, and leaves the state as it was."""

import itertools
import random
import time
from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE
from torch import nn

import jitcore
from jitcore import check, jit
from jitcore.executors.torch_eager import evaluate

aten = torch.ops.aten
calls = 0


def network(x, w):
    hidden = (x @ w).tanh()
    hidden = F.silu(hidden * 3)
    return (hidden @ w).cos()


def arguments(rows=20):
    return torch.randn(rows, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)


def swapping(old, new):
    def faulty_pass(trace):
        nodes = [replace(n, op=replace(n.op, name=str(new), fn=new)) if n.op.fn is old else n for n in trace.nodes]
        return replace(trace, nodes=nodes)

    return faulty_pass


def assert_blames(verdict, side, what, line):
    assert not verdict and "differs from eager" in str(verdict), verdict
    culprit = str(verdict).partition(f"The first difference is in the {side}, at ")[2]
    assert what in culprit and "test_check.py:" in culprit and line in culprit, verdict


def test_a_pass_that_is_wrong_in_the_forward():
    f = jit(network, passes=[swapping(aten.tanh.default, aten.sin.default)])
    assert_blames(check(f, *arguments()), "forward", "aten.sin.default, after the pass 'faulty_pass'", "w).tanh()")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_pass_that_is_wrong_in_the_backward(dynamic):
    f = jit(network, passes=[swapping(aten.tanh_backward.default, aten.sigmoid_backward.default)], dynamic=dynamic)
    verdict = check(f, *arguments())
    assert_blames(verdict, "backward", "aten.sigmoid_backward", "w).tanh()")
    assert "the gradient of args[0]" in str(verdict) and "result" not in str(verdict)


def test_it_waits_for_a_compilation_in_the_background():
    f = jit(network, passes=[swapping(aten.tanh.default, aten.sin.default)], background=True)
    assert_blames(check(f, *arguments()), "forward", "aten.sin.default", "w).tanh()")


def test_a_wrong_replacement_of_a_pattern():
    def to_gelu(trace):
        return jitcore.replace_pattern(trace, lambda x: aten.silu(x), lambda x: F.gelu(x))

    with torch.no_grad():
        assert_blames(check(jit(network, passes=[to_gelu]), *arguments()), "forward", "aten.gelu", "F.silu(hidden")


def test_a_claim_that_is_wrong_only_on_later_values():
    mine = jitcore.Executor("mine")
    mine.claim(torch.Tensor.tanh, lambda x: torch.where(x.abs() > 50, 0, x.tanh()))
    f, (x, w) = jit(network, executors=[mine]), arguments()
    assert check(f, x, w)
    assert_blames(check(f, (x * 100).detach().requires_grad_(), w), "forward", "runs in mine", "w).tanh()")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_claimed_backward_that_is_wrong_only_on_later_values(dynamic):
    mine = jitcore.Executor("mine")
    mine.claim(torch.Tensor.tanh, torch.tanh, backward=lambda grad, x: grad * (1 - x.tanh() ** 2 + (x > 50)))
    f, (x, w) = jit(network, executors=[mine], dynamic=dynamic), arguments()
    assert check(f, x, w)
    assert_blames(check(f, (x * 100).detach().requires_grad_(), w), "backward", "runs in mine", "w).tanh()")


def test_a_pass_that_drops_an_op():
    def drop(trace):
        return jitcore.replace_pattern(trace, lambda x: x * 1.5, lambda x: x)

    def scaled(x):
        return x.sin() * 1.5

    assert_blames(check(jit(scaled, passes=[drop]), torch.randn(8)), "forward", "the pass 'drop'", "x.sin() * 1.5")


class Breaking(jitcore.Executor):
    """Runs regions with torch, and halves the results of those with a primitive once it `is_broken`."""

    def __init__(self, primitive):
        self.primitive, self.is_broken = primitive, False

    def translate(self, kernel):
        has_primitive = any(node.op.name == self.primitive for node in kernel.region.nodes)

        def run(*inputs):
            results = evaluate(kernel.region, inputs)
            return [result / 2 for result in results] if has_primitive and self.is_broken else results

        return run


@pytest.mark.parametrize(("primitive", "side"), [("prims.cos", "forward"), ("prims.sin", "backward")])
def test_a_kernel_that_is_wrong_after_its_first_launch(primitive, side):
    executor, args = Breaking(primitive), arguments()
    f = jit(network, executors=[executor])
    assert check(f, *args)
    executor.is_broken = True
    assert_blames(check(f, *args), side, "(Breaking)", "w).cos()")


def test_a_kernel_that_fails_its_first_launch_is_reported():
    (executor := Breaking("prims.cos")).is_broken = True
    verdict = check(jit(network, executors=[executor]), *arguments())
    assert not verdict and "the Breaking kernel fused_cos" in str(verdict) and "test_check.py:" in str(verdict)


def test_a_fault_after_a_boundary_and_in_a_method():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def sample(self, x):
            return self.net(self.net(x))

    class Net(nn.Module):
        def forward(self, x):
            return torch.compiler.disable(torch.neg)(x.exp()).tanh()

    model = jit(Model(), passes=[swapping(aten.tanh.default, aten.sin.default)])
    assert_blames(check(model.sample, torch.randn(8)), "forward", "aten.sin", "x.exp()).tanh()")


def test_a_wrong_lookaside_is_told_from_a_wrong_kernel():
    def count(log):
        log.append(1)

    jitcore.lookaside(count)(lambda log: None)
    verdict = check(jit(lambda x, log: count(log) or x + 1), torch.ones(2), log=[])
    assert not verdict and "log: it is 'a list of length 0'" in str(verdict) and "a lookaside" in str(verdict)


class Trainer:
    steps = 0

    def __init__(self, device=DEVICE):
        # The biases before BatchNorm have gradients that are all rounding error, which Adam scales up.
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.GELU(), nn.Linear(8, 1)
        self.model, self.losses = nn.Sequential(*layers).to(device), []
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)

    def step(self, x):
        global calls
        calls, Trainer.steps = calls + 1, Trainer.steps + 1
        loss = self.model(x.mul_(1 + random.random())).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        return loss

    def state(self, x):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        draws = torch.get_rng_state(), str(random.getstate())
        python = calls, Trainer.steps, self.losses, x._version
        return oracle.snapshot((x, self.model.state_dict(), self.optimizer.state_dict(), gradients, draws, python))


@pytest.mark.long
@pytest.mark.parametrize("executor", ["torch", "triton", "cpp"])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_whole_step_matches_and_leaves_no_trace(executor, earlier_steps):
    device = "cpu" if executor == "cpp" else DEVICE
    trainer, x = Trainer(device), torch.randn(24, 4, device=device)
    for _ in range(earlier_steps):
        trainer.step(x)
    trainer.model(x).sum().backward()
    before, f = trainer.state(x), jit(trainer.step, executors=[executor], strict=True)
    verdict = check(f, x)
    assert verdict and jitcore.cache_info(f).hits, verdict
    oracle.assert_same(before, trainer.state(x))


@pytest.mark.long
def test_a_fault_in_a_whole_step():
    trainer, x = Trainer(), torch.randn(24, 4, device=DEVICE)
    before = trainer.state(x)
    f = jit(trainer.step, executors=["torch"], passes=[swapping(aten.sqrt.default, aten.abs.default)])
    verdict = check(f, x)
    assert not verdict and "aten.abs.default, after the pass 'faulty_pass'" in str(verdict), str(verdict)
    oracle.assert_same(before, trainer.state(x))


def test_a_module_keeps_its_gradients_and_an_earlier_graph():
    model, leaf = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(6, 4, requires_grad=True)
    loss = model(x := leaf.exp()).square().sum()
    verdict = check(model, x)
    assert verdict and str(verdict) == "Sequential matches eager in its result, its gradients and its effects."
    assert model[1].num_batches_tracked == 1 and leaf.grad is None and model[0].weight.grad is None
    loss.backward()
    assert leaf.grad.any()


def test_numpy_and_times_are_no_false_alarm():
    generator, array, log = np.random.default_rng(0), np.zeros(2), {}

    def noisy(x):
        log["time"] = time.perf_counter_ns()
        np.add(array, generator.random() + np.random.rand(), out=array)
        return x * torch.tensor(array)

    assert check(noisy, torch.ones(2)) and not array.any() and not log


def test_what_cannot_be_checked_is_said(monkeypatch):
    counter, x = itertools.count(), torch.ones(2, requires_grad=True)
    assert "between two eager calls" in str(check(lambda x: x + next(counter), x))
    with pytest.raises(ValueError, match=r"a write to args\[0\], which has a history"):
        check(torch.Tensor.relu_, y := -x)
    assert y.tolist() == [-1, -1] and y.grad_fn.name() == "NegBackward0"
    with pytest.raises(ValueError, match="lazy parameter"):
        check(nn.LazyLinear(2), x)
    with pytest.raises(TypeError, match="function, a method or a module"):
        check(3)
    monkeypatch.setenv("JITCORE_DISABLE", "1")
    assert "No compiled code" in str(check(torch.sin, x))


def test_the_programs_own_error_arrives_with_the_state_put_back():
    x = torch.zeros(2)
    with pytest.raises(IndexError):
        check(lambda x: x.add_(1)[5], x)
    assert not x.any()
