"""`plan` lists what a call would launch, and changes nothing."""

import os

import kernel_watch
import oracle
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.workloads import WORKLOADS
from jitcore import TraceError, cache_info, jit, plan


def test_planning_leaves_everything_as_it_was(capsys):
    norm, log, private = nn.BatchNorm1d(3), {"calls": 0, "seen": []}, torch.Generator()

    def program(x, buffer):
        print("running")
        log["calls"] += 1
        log["seen"].append(x)
        norm.last = x
        buffer[0].add_(torch.rand(3, generator=private) + torch.rand(3))
        buffer.t_()
        return norm(x)

    f, x, buffer = jit(program), torch.randn(4, 3), torch.zeros(2, 3)

    def state():
        generators = torch.get_rng_state(), private.get_state()
        return oracle.snapshot((x, buffer, buffer._version, norm.state_dict(), log, hasattr(norm, "last"), generators))

    before = state()
    assert "aten.native_batch_norm.default" in [step.name for step in plan(f, x, buffer).forward]
    oracle.assert_same(before, state())
    assert cache_info(f) == (0, 0, 0) and not capsys.readouterr().out


def test_what_cannot_be_planned_raises_and_is_undone():
    log = []

    def program(x):
        log.append(1)
        return x.add_(1) * os.getpid()

    with pytest.raises(TraceError, match="getpid"):
        plan(program, x := torch.zeros(2))
    assert not log and not x.any()


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(kind):
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        x, w = torch.empty(1024, 512, requires_grad=True), torch.empty(512, 256)
    result = plan(jit(lambda x, w: (x @ w).softmax(-1), executors=["triton"]), x, w)
    size = 1024 * 256 * 4
    assert [(s.executor, s.bytes_read, s.bytes_written) for s in result.forward] == [
        ("torch", x.nbytes + w.nbytes, size),
        ("triton", size, size),
    ]
    assert [step.executor for step in result.backward] == ["triton", "torch"] and "aten.mm" in str(result)
    with pytest.raises(TraceError, match="values"):
        plan(lambda x: x if x.sum() > 0 else -x, x)


@pytest.mark.long
@pytest.mark.skipif(oracle.DEVICE != "cpu", reason="only Triton's interpreter can count the bytes")
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_plan_is_what_the_kernels_touch(name):
    workload = WORKLOADS[name]
    f = jit(workload.fn, executors=["triton"], strict=True)
    step = oracle.calling(workload.fn, lambda: workload.make_inputs("cpu", "tiny"), calls=1)
    for _ in range(3):
        start = len(kernel_watch.LAUNCHES)
        list(step(lambda fn: f))
    result = plan(f, *workload.make_inputs("cpu", "tiny"))
    said = [(s.bytes_read, s.bytes_written) for s in (*result.forward, *result.backward) if s.executor == "triton"]
    assert said == [(launch.bytes_read, launch.bytes_written) for launch in kernel_watch.LAUNCHES[start:]] != []


def test_each_step_has_a_modelled_time_and_a_bound():
    def fn(x, w, small):
        return x @ w, x * 2, x.sum(), small + 1

    x, w, small = (torch.empty(n, n, dtype=torch.bfloat16, device="meta") for n in (8192, 8192, 4))
    result = plan(jit(fn, executors=["triton"]), x, w, small)
    product, *_ = result.forward
    assert product.bound == "products" and 1 < product.microseconds / (2 * 8192**3 / 989e6) < 2
    assert "model of the H100" in str(result) and "modelled time" in str(result)

    def only(fn, x, **device):
        (step,) = plan(jit(fn, executors=["triton"]), x, **device).forward
        return step.bound, step.microseconds

    assert only(torch.neg, x) == ("memory", pytest.approx(2 * x.nbytes / 3e6 + 2, rel=0.01))
    assert only(torch.neg, x, device="L4")[1] > 10 * only(torch.neg, x)[1]
    assert only(lambda x: x.sin().exp().erf().log1p(), x)[0] == "instructions" and only(torch.neg, small)[0] == "launch"


def test_attention_with_grouped_heads_has_the_products_of_every_query_head():
    def both_passes(q, k, v):
        out, sums, *rest, seed, offset, _ = torch.ops.aten._scaled_dot_product_flash_attention.default(q, k, v)
        backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
        return backward(out, q, k, v, out, sums, *rest, 0.0, False, seed, offset)

    def times(groups):
        operands = (torch.empty(2, n, 4096, 64, dtype=torch.bfloat16, device="meta") for n in (8, groups, groups))
        return [step.microseconds for step in plan(both_passes, *operands).forward if step.bound == "products"]

    assert len(grouped := times(2)) == 2 and grouped == times(8)


@pytest.mark.parametrize("executor", ["torch", "cpp"])
def test_a_plan_for_a_cpu_has_no_times(executor):
    result = plan(jit(lambda x: (x @ x).sin(), executors=[executor]), torch.ones(4, 4))
    assert [step.microseconds for step in result.forward] == [None, None] and "time" not in str(result)


@pytest.mark.parametrize("op", [nn.Conv2d(64, 64, 3), lambda x: nn.functional.linear(x, x[0, 0], x[0, 0, 0])])
def test_the_products_of_a_backward_are_counted(op):
    x = torch.empty(8, 64, 256, 256, device="meta", requires_grad=True)
    result = plan(op.to("meta") if isinstance(op, nn.Module) else op, x)
    assert all("products" in [step.bound for step in steps] for steps in (result.forward, result.backward))
