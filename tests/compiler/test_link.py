"""Tests the code that the link step writes, with C++ kernels. `test_real_launches.py` does so with Triton's."""

import gc
import inspect
import sys
import weakref
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jitcore import Trace, cache_info, jit, last_backward_traces, last_traces
from jitcore.executors import launcher
from jitcore.ir.trace import Kind, unlinked

# The C++ executor computes a small product itself only in float32.
BOTH_KINDS_OF_PRODUCT = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def fused(fn):
    return jit(fn, executors=["cpp"], strict=True)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2, bias=False))


def test_traces_hold_descriptions_and_still_show_their_sources():
    f = fused(lambda x: (x.sin() @ x).exp())
    f(torch.randn(3, 3, requires_grad=True))
    traces: list[Trace] = [*last_traces(f), *last_backward_traces(f)]
    kernels = [(trace, node.op) for trace in traces for node in trace.nodes if node.op.kind is Kind.KERNEL]
    assert kernels and all(op.fn is unlinked and op.description.name in trace.kernels[op.name] for trace, op in kernels)


@pytest.mark.parametrize("sizes", [[3, 3, 3, 3], [3, 4, 5, 6]])
def test_a_hit_goes_round_the_launcher_forward_and_backward(sizes):
    f = fused(model := mlp())
    for size in sizes:
        x = torch.randn(2, size, 4, requires_grad=True)
        with mock.patch.object(
            launcher.Launcher, "_launch", autospec=True, side_effect=launcher.Launcher._launch
        ) as spy:
            results = [(out := fn(x), torch.autograd.grad(out.square().sum(), x)) for fn in (f, model)]
        torch.testing.assert_close(*results, check_stride=True)
    assert not spy.called


def test_a_further_layer_adds_no_python_frame():
    def frames(layers):
        f, x = (
            fused(nn.Sequential(*(layer for _ in range(layers) for layer in (nn.Linear(4, 4), nn.ReLU())))),
            torch.randn(2, 3, 4),
        )
        with torch.no_grad():
            f(x), f(x), f(x)
            run, called = f._jitcore_cache.entries[0].run.function, []
            sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_back.f_code))
            f(x)
            sys.setprofile(None)
        return called.count(run.__code__)

    assert frames(6) == frames(12) > 0


@BOTH_KINDS_OF_PRODUCT
def test_the_view_of_a_weight_follows_the_weight_and_does_not_keep_it(dtype):
    f, x = fused(lambda x, w: F.linear(x.sin(), w)), torch.randn(3, 4, dtype=dtype)
    memory = torch.randn(100, dtype=dtype)
    for start in (0, 0, 0, 4, 0, 8, 12, 16, 20, 20, 4):
        weight = memory.normal_()[start : start + 20].view(5, 4)
        torch.testing.assert_close(f(x, weight), F.linear(x.sin(), weight))
    reference = weakref.ref(memory.untyped_storage())
    del memory, weight
    gc.collect()
    assert reference() is None and cache_info(f) == (10, 1, 0)


@BOTH_KINDS_OF_PRODUCT
def test_a_weight_whose_memory_was_freed_is_eagers_error(dtype):
    f = fused(lambda x, w: F.linear(x.sin(), w))
    x, weight = torch.randn(3, 4, dtype=dtype), torch.randn(5, 4, dtype=dtype)
    f(x, weight), f(x, weight), f(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        f(x, weight)


def test_a_failed_check_after_direct_launches_is_rolled_back():
    def step(x, total):
        total.add_((x @ x).sin())
        return total.cos() if x.sum() > 0 else total.exp()

    def program(jit):
        f, total = jit(step), torch.zeros(3, 3)
        for sign in (1, 1, 1, -1, -1, 1, -1):
            yield f(torch.rand(3, 3) * sign, total), total

    oracle.check(program, "cpp")


def test_the_profiler_names_a_direct_launch():
    f, x = fused(lambda x: x.sin() + 1), torch.randn(4)
    f(x), f(x), f(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        f(x)
    assert [event.name for event in profile.events()].count("fused_sin_add") == 1


def test_a_dead_temporary_takes_the_place_of_an_allocation():
    def fn(x, w):
        kept = x
        for layer in range(6):
            x = (x @ w).softmax(-1).t() @ (w @ x).cumsum(0).softmax(0)
            kept = x.exp().t() if layer == 2 else kept
        return x.sin(), kept

    f, results = fused(fn), []
    for _ in range(4):
        arguments = [torch.randn(5, 5, dtype=torch.float64) for _ in range(2)]  # so that torch allocates the products
        results.append((f(*arguments), fn(*arguments)))
    torch.testing.assert_close(*zip(*results), check_stride=True)
    source = inspect.getsource(f._cache.entries[0].run.function)
    assert source.count("= _empty0(") <= 5 < source.count("_launch(")
