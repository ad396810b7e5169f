"""Holds the cheaper instruction sequences of Triton kernels to the accuracy rule of docs/semantics.md.

A result may be off from float64's by twice as much as eager's is, or by one unit in its last place. In the interpreter,
each approximate instruction is made as wrong as PTX allows, in either direction. On a GPU the real ones run.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE

from jitcore import cache_info, jit, plan

aten = torch.ops.aten
HALVES = [torch.bfloat16, torch.float16]
# PTX bounds the error of `ex2.approx` by 2 units in the last place, and that of `rcp.approx` by 1.
ERRORS = [(2, 1), *(pytest.param(units, marks=pytest.mark.long) for units in ((-2, -1), (-2, 1), (2, -1)))]


def off_by(instruction, units):
    def approximate(x):
        exact = instruction(x)
        moved = (exact.view(torch.int32) + units).view(torch.float32)
        is_normal = exact.isfinite() & moved.isfinite() & (exact.abs() > torch.finfo(torch.float32).tiny)
        return torch.where(is_normal, moved, exact)

    return approximate


@pytest.fixture(params=ERRORS[:1] if DEVICE == "cuda" else ERRORS, ids=str)
def worst_instructions(request, monkeypatch):
    if DEVICE == "cuda":
        return
    from jitcore.executors.triton import interpreter

    for prefix, units in zip(("ex2", "rcp"), request.param):
        (text,) = (text for text in interpreter.PTX if text.startswith(prefix))
        monkeypatch.setitem(interpreter.PTX, text, off_by(interpreter.PTX[text], units))
    monkeypatch.setitem(interpreter._FROM_NUMPY, "exp2", off_by(torch.exp2, request.param[0]))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)


def last_place(exact, dtype):
    info = torch.finfo(dtype)
    return exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps


def compiled(fn, *args):
    f = jit(fn, executors=["triton"], strict=True)
    f(*(torch.ones_like(arg) for arg in args))
    got = f(*args)
    assert cache_info(f).hits == 1 and {step.executor for step in plan(f, *args).forward} == {"triton"}
    return got


def eager_in_float32(fn, *args):
    """Return what eager gives on a GPU, which computes a half type in float32 and rounds once."""
    if DEVICE == "cuda":
        return fn(*args)
    return fn(*(arg.float() for arg in args)).to(args[0].dtype)


def assert_accurate(fn, *args):
    got, eager, exact = compiled(fn, *args), eager_in_float32(fn, *args), fn(*(arg.double() for arg in args))
    finite = eager.isfinite()
    torch.testing.assert_close(got[~finite], eager[~finite], rtol=0, atol=0, equal_nan=True)
    allowed = torch.maximum(2 * (eager - exact).abs(), last_place(exact, got.dtype))
    wrong = finite & ~((got - exact).abs() <= allowed)
    assert not wrong.any(), [tensor[wrong][:4].tolist() for tensor in (args[-1], got, eager, exact)]
    assert not (finite & (got.signbit() != eager.signbit()) & (eager != 0)).any()


ACTIVATIONS = {
    "sigmoid": lambda grad, x: x.sigmoid(),
    "silu": lambda grad, x: F.silu(x),
    "gelu": lambda grad, x: F.gelu(x, approximate="tanh"),
    "glu": lambda grad, x: F.glu(torch.cat([grad, x])),
    "silu_backward": aten.silu_backward,
    "gelu_backward": lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    "mish_backward": aten.mish_backward,
}


@pytest.mark.long
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_on_every_value_of_a_half_type(worst_instructions, name, dtype):
    x = every_value(dtype)
    assert_accurate(ACTIVATIONS[name], torch.full_like(x, -3), x)


@pytest.mark.long
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_softmax_on_every_value_of_a_half_type(worst_instructions, dtype):
    x = every_value(dtype)
    assert_accurate(lambda rows: rows.softmax(-1), torch.stack([x, x.flip(0), torch.full_like(x, 0.3), x * 0.5], 1))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_average_pooling_on_every_value_of_a_half_type(dtype):
    x = every_value(dtype).view(1, 1, -1, 1)
    assert_accurate(lambda x: F.avg_pool2d(x, (1, 3)), torch.cat([x, x * 0.5, torch.zeros_like(x)], -1))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_the_backward_of_batch_norm(dtype):
    """Its sums cancel, so that the error of one element is chance. The worst elements count."""
    torch.manual_seed(0)
    grad, x = (torch.randn(3001, 8, device=DEVICE).add(shift).to(dtype) for shift in (0.5, 3))
    mean, rstd = x.float().mean(0), x.float().var(0, correction=0).rsqrt()
    weight = torch.ones_like(mean)

    def fn(grad, x, mean=mean, rstd=rstd, weight=weight):
        # CUDA returns tensors even for gradients that are not asked for, which would keep a direct call opaque.
        return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, rstd, True, 0, [True] * 3)[0]

    args = grad, x, mean, rstd, weight
    exact = fn(*(t.double() for t in args))
    ours, eager = ((y - exact).abs().max() for y in (compiled(fn, *args), eager_in_float32(fn, grad, x)))
    assert ours <= 2 * eager


LONG_ROWS = {
    "normal": lambda n: torch.randn(n) * 4,
    "rising": lambda n: torch.linspace(-1, 1, n),
    "falling": lambda n: torch.linspace(100, -100, n),
    "one peak": lambda n: (torch.randn(n) - 10).index_fill(0, torch.tensor(n - 7), 0),
    "masked": lambda n: torch.randn(n).masked_fill(torch.arange(n) < n - 3, -math.inf),
    "lowest": lambda n: torch.full((n,), torch.finfo(torch.bfloat16).min),
}


def long_rows(dtype):
    torch.manual_seed(0)
    return torch.stack([make(20_011) for make in LONG_ROWS.values()]).to(DEVICE, dtype)


def test_an_online_softmax_of_a_half_type(worst_instructions):
    assert_accurate(lambda x: x.softmax(-1), long_rows(torch.bfloat16))


def test_the_sum_of_an_online_softmax_in_float32(worst_instructions):
    """The largest log-probability shows the sum's error. Eager's is chance for any one row, so the worst rows count."""
    rows = long_rows(torch.float32)

    def fn(x):
        return x.log_softmax(-1)

    exact = fn(rows.double()).amax(-1)
    ours, eager = ((y.amax(-1) - exact).abs() / last_place(exact, y.dtype) for y in (compiled(fn, rows), fn(rows)))
    assert ours.max() <= max(2 * eager.max(), 1)
