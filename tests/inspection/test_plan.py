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
