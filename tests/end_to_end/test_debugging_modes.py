"""Anomaly mode and the ranges of profilers show what they show in eager."""

import types
import warnings
from contextlib import nullcontext

import oracle
import pytest
import torch
from torch.autograd import set_detect_anomaly
from torch.profiler import record_function

import jitcore
from jitcore.frontend.lookasides.torch import ranges


def makes_nan(x):
    root = (x * 0).sqrt()
    return root.sum() * 0


def hides_nan(x):
    return torch.where(x > 9, x, 0).sqrt().sum() * 0


def turns_grad_on(x):
    with torch.enable_grad():
        return makes_nan(x)


def anomalies(f, forward, backward, check_nan=True, size=2):
    """Return the error of one step with anomaly mode on in the given passes, and the warnings that come with it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with set_detect_anomaly(forward, check_nan):
                loss = f(torch.ones(size, requires_grad=True))
            with set_detect_anomaly(backward, check_nan):
                loss.backward()
        except RuntimeError as error:
            return str(error), "".join(str(each.message) for each in caught)
    return None, ""


@pytest.mark.parametrize("fn", [makes_nan, hides_nan, turns_grad_on])
@pytest.mark.parametrize("warm_up", [0, 2])
def test_anomaly_mode_names_the_op_and_its_line(fn, warm_up):
    f = jitcore.jit(fn)
    with torch.no_grad() if fn is turns_grad_on else nullcontext():
        for _ in range(warm_up):
            anomalies(f, False, False)
        for _ in range(2):
            error, traceback = anomalies(f, True, True)
            assert error == anomalies(fn, True, True)[0] and "SqrtBackward0" in error
            assert ".sqrt()" in traceback


@pytest.mark.parametrize("fn", [makes_nan, hides_nan])
def test_anomaly_mode_is_on_for_one_pass_or_ignores_nan(fn):
    f = jitcore.jit(fn)
    for setting in [(False, False), (False, True), (True, False), (True, True, False), (False, True, False)]:
        assert anomalies(f, *setting)[0] == anomalies(fn, *setting)[0]


def test_compiled_calls_resume_after_anomaly_mode():
    f = jitcore.jit(makes_nan, dynamic=False)
    for size in range(1, 80):
        anomalies(f, True, False, size=size)
    for _ in range(3):
        anomalies(f, False, False)
    assert jitcore.cache_info(f) == (2, 1, 79)


def test_anomaly_mode_leaves_inference_compiled():
    with set_detect_anomaly(True), torch.no_grad():
        oracle.check(oracle.calling(makes_nan, lambda: (torch.ones(2, requires_grad=True),)))


def test_a_backward_that_cannot_run_again_is_compiled_under_anomaly_mode():
    def program(jit):
        f = jit(lambda x, y: (x + y).exp())
        for _ in range(3):
            result = f(x := torch.randn(3, requires_grad=True), y := torch.randn(3))
            y.zero_()
            with set_detect_anomaly(True):
                yield torch.autograd.grad(result.sum(), x)

    oracle.check(program)


def profiled(call):
    """Return each of the program's ranges in one call, with the ranges and the products that it encloses."""
    with torch.profiler.profile() as profile:
        call()

    def outline(event):
        inner = [part for child in event.cpu_children for part in outline(child)]
        return [(event.name, inner)] if event.name.startswith(("range", "aten::mm")) else inner

    return [part for event in profile.events() if event.cpu_parent is None for part in outline(event)]


@record_function("range decorator")
def decorated(x):
    return x @ x


def nested(x, step):
    x = x @ x
    with record_function(f"range {step}"):
        with record_function("range inner", args="label"):
            x = x.sin() @ x
        try:
            with record_function("range that raises"):
                x = x @ x[:1]
        except RuntimeError:
            x = decorated(x)
    return x @ x


def test_ranges_enclose_their_ops_on_hits():
    f, x = jitcore.jit(nested, strict=True), torch.randn(3, 3, requires_grad=True)
    f(x, 0)
    profiled(lambda: [f(x, step) for step in range(3)])
    hits = jitcore.cache_info(f).hits
    for step in (3, 4):
        assert profiled(lambda step=step: f(x, step)) == profiled(lambda step=step: nested(x, step))
    assert jitcore.cache_info(f).hits == hits + 2
    torch.testing.assert_close(f(x, 5), nested(x, 5))


def test_a_range_does_not_split_a_kernel_when_no_profiler_runs():
    def fn(x):
        with record_function("range"):
            x = x.sin()
        return x.cos()

    f, x = jitcore.jit(fn, executors=["triton"], strict=True), torch.randn(3, device=oracle.DEVICE)
    profiled(lambda: f(x))
    f(x)
    assert list(oracle.kernels(f)[0]) == ["fused_sin_cos"]


def test_a_failed_check_closes_the_range_around_it():
    def fn(x):
        with record_function("range"):
            return x @ x if x.sum() > 0 else x

    f, x = jitcore.jit(fn, strict=True), torch.ones(2, 2)
    profiled(lambda: (f(x), f(-x)))
    assert profiled(lambda: (f(x), x @ x)) == [("range", []), ("range", [("aten::mm", [])]), ("aten::mm", [])]


def test_a_range_in_a_backward_is_shown():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * x

        @staticmethod
        def backward(ctx, grad):
            with record_function("range backward"):
                return grad @ grad

    f, x = jitcore.jit(lambda x: Square.apply(x).sum(), strict=True), torch.randn(2, 2, requires_grad=True)
    f(x).backward()
    for _ in range(2):
        assert profiled(lambda: f(x).backward()) == [("range backward", [("aten::mm", [])])]


def test_a_range_may_begin_or_end_outside_the_call():
    def program(jit):
        begin, end = jit(lambda manager: manager.__enter__()), jit(lambda manager: manager.__exit__(None, None, None))
        for _ in range(3):
            manager, x = record_function("range"), torch.ones(2, 2)
            yield profiled(lambda manager=manager, x=x: (begin(manager), x @ x, end(manager), x @ x))

    oracle.check(program, may_fall_back=True)


def annotated(x):
    with torch.cuda.nvtx.range("outer {}", 1):
        torch.cuda.nvtx.mark(msg="mark")
        return x.sin() if x.sum() > 0 else x


@pytest.fixture
def nvtx_log(monkeypatch):
    log = []
    calls = {"rangePushA": lambda text: log.append(text), "rangePop": lambda: log.append("pop"), "markA": log.append}
    monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", types.SimpleNamespace(**calls))
    return log


def test_a_replaced_nvtx_library_sees_every_call(nvtx_log):
    f = jitcore.jit(annotated, strict=True)
    for _ in range(3):
        f(torch.ones(2))
    assert nvtx_log == ["outer 1", "mark", "pop"] * 3


def test_nvtx_ranges_are_repeated_and_balanced_under_a_tool(nvtx_log, monkeypatch):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "tool")
    monkeypatch.setattr(ranges.patches, "is_patched", lambda *args: False)  # the log passes for the real library
    f = jitcore.jit(annotated, strict=True)
    for sign in (1, 1, -1):
        f(torch.ones(2) * sign)
    assert jitcore.cache_info(f).hits == 1
    assert nvtx_log == ["outer 1", "mark", "pop"] * 4  # one of them is the attempt whose check failed


def test_an_optimizer_steps_under_a_profiler():
    def program(jit):
        weight = torch.randn(3, requires_grad=True)
        step = jit(torch.optim.SGD([weight], lr=0.1).step)
        with torch.profiler.profile() as profile:
            for _ in range(3):
                weight.grad = torch.randn(3)
                step()
        yield weight, sum(event.name.startswith("Optimizer.step") for event in profile.events())

    oracle.check(program)
