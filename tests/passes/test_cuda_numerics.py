"""Tests of the ops whose exact results in eager depend on the device, or on facts that a fake kernel does not give."""

import math

import oracle
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import jitcore
from jitcore.fake_tracing import gradient_layouts, zeros
from jitcore.ir.values import Proxy
from jitcore.passes.decompose import division


@pytest.fixture
def like_cuda(monkeypatch):
    """Decompose division as for CUDA on any device. The tests compare the results with a model of CUDA's kernels."""
    monkeypatch.setattr(division, "takes_reciprocals", lambda result: result.dtype.is_floating_point)


def numbers(dtype=torch.float32):
    return (torch.arange(-300, 300, device=oracle.DEVICE) * 3 + torch.randint(2, ())).to(dtype)


def times_reciprocal(x, number):
    """Return `x / number` as CUDA computes it."""
    wide = torch.promote_types(x.dtype, torch.float32)
    inverse = (1 / torch.tensor(number, dtype=torch.float64)).to(wide)
    return (x.to(wide) * inverse).to(x.dtype if x.is_floating_point() else wide)


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.nan_to_num().signbit(), want.nan_to_num().signbit())


def jit(fn, executor="triton"):
    return jitcore.jit(fn, executors=[executor], strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32])
def test_cuda_multiplies_by_the_reciprocal_of_a_number(like_cuda, dtype):
    divisors = (3, 0.1, -1.7, 0, -0.0, math.inf)
    f = jit(lambda x: [x / number for number in divisors])
    f(numbers(dtype))
    for got, number in zip(f(x := numbers(dtype)), divisors):
        assert_same_bits(got, times_reciprocal(x, number))
    assert oracle.kernels(f)[0] and jitcore.cache_info(f).hits == 1


def test_cuda_takes_the_reciprocal_of_a_changing_number_on_the_host(like_cuda):
    f = jit(lambda x, number: (x / number, x.clone().div_(number)))
    f(numbers(), 5.0), f(numbers(), 7.0)
    for number in (0.1, 3.0, -1.7, 0.0, -0.0, 1e-300):
        for got in f(x := numbers(), number):
            assert_same_bits(got, times_reciprocal(x, number))
    assert oracle.kernels(f)[0] and jitcore.cache_info(f).misses == 2


def test_truncating_division_on_cuda_takes_the_reciprocal_in_float32(like_cuda):
    f = jit(lambda x: (torch.div(x, 41, rounding_mode="trunc"), torch.div(x * 0.9, 0.9, rounding_mode="trunc")))
    f(numbers())
    x = numbers() * 41
    want = [(y * (1 / torch.tensor(b))).trunc() for y, b in ((x, 41.0), (x * 0.9, 0.9))]
    for pair in zip(f(x), want):
        assert_same_bits(*pair)
    assert not torch.equal(want[0], x.double().div(41).round().float())


def test_foreach_division_on_cuda_divides_only_in_its_kernel_for_a_list_of_numbers(like_cuda):
    f = jit(lambda x: (*torch._foreach_div([x], 3), *torch._foreach_div([x], [3]), *torch._foreach_div([x[::2]], [3])))
    f(numbers() + 1)
    x = numbers() / 7
    for pair in zip(f(x), (times_reciprocal(x, 3), x / x.new_tensor(3), times_reciprocal(x[::2], 3))):
        assert_same_bits(*pair)


def test_fake_cuda_tensors_get_cudas_rule_or_are_left_to_torch():
    with FakeTensorMode():
        x, on_host = torch.empty(64, device="cuda"), torch.empty(())

    def steps(fn):
        return jitcore.plan(jit(fn), x, on_host).forward

    assert "div" not in steps(lambda x, _: x / 3)[0].source.partition("):")[2]
    assert "div_rn" in steps(lambda x, _: x / x)[0].source
    assert [step.executor for step in steps(lambda x, on_host: x / on_host)] == ["torch"]
    assert [step.executor for step in steps(lambda x, _: x // 3)] == ["torch"]
    assert [step.executor for step in steps(lambda x, _: x // 2)] == ["triton"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_divides(dtype):
    def body(x):
        return x / 3, torch.div(0.1, x), torch.div(x, 41, rounding_mode="trunc"), x // 0.3

    f = jit(body, "cpp")
    f(numbers(dtype).cpu())
    for pair in zip(f(x := numbers(dtype).cpu() * 41), body(x)):
        assert_same_bits(*pair)


@pytest.mark.parametrize(("executor", "device"), [("triton", oracle.DEVICE), ("cpp", "cpu")])
def test_a_float_that_a_small_integer_cannot_hold_wraps_as_in_eager(executor, device):
    def program(jit):
        f = jit(lambda x: [(x * 1).to(dtype) + 0 for dtype in (torch.uint8, torch.int8, torch.int16)])
        for dtype in (torch.float32, torch.float64) * 2:
            yield f(torch.tensor([-1.5, 128, 300, -200, 70000, 3e9, -3e9, 2**31 + 3], dtype=dtype, device=device))

    oracle.check(program, executor)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "frozen batch": lambda: nn.BatchNorm2d(4).eval(),
    "frozen instance": lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval(),
    "layer": lambda: nn.LayerNorm(6),
    "group": lambda: nn.GroupNorm(2, 4),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_float32_norm_keeps_float32_statistics_of_bfloat16_input(name):
    def program(jit):
        norm = NORMS[name]()
        f = jit(lambda x: norm(x) * 2)
        for _ in range(2):
            # A mean this large would lose much of the spread if it were rounded to bfloat16.
            x = (torch.randn(2, 4, 6, 6) + 100.25).bfloat16().requires_grad_()
            (out := f(x)).backward(torch.randn_like(x))
            yield out, x.grad

    oracle.check(program, "cpp")


def test_cudnns_backward_is_never_tried_on_a_made_up_workspace(monkeypatch):
    tried = []
    monkeypatch.setattr(zeros, "_run", lambda op, arguments: tried.append(op) or zeros.Outcome())
    cpu, aten = torch.device("cpu"), torch.ops.aten
    x = Proxy("x", torch.float16, cpu, (2, 4, 3, 3), (36, 1, 12, 4))
    vector, reserve = Proxy("vector", torch.float32, cpu, (4,), (1,)), Proxy("reserve", torch.uint8, cpu, (0,), (1,))
    for op, *rest in (
        (aten.cudnn_batch_norm_backward.default, 1e-5, reserve),
        (aten.batch_norm_backward.default, True, 1e-5, [True] * 3, reserve),
        (aten.native_batch_norm_backward.default, True, 1e-5, [True] * 3),
    ):
        gradient_layouts.real_strides(op, ((x, x, *[vector] * 5, *rest), {}))
    assert tried == [aten.native_batch_norm_backward.default]
