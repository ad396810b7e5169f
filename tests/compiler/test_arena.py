"""Tests the arena, in which linked code keeps the temporaries that only C++ kernels and small products touch."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch

from jitcore import KernelWarning, jit, last_traces
from jitcore.compiler import arena
from jitcore.executors.launcher import Launcher


def linked(f):
    return f._cache.entries[0].run.function


def layers(x, w):
    first = x = (x @ w).tanh()
    for layer in range(6):
        x = (x.t() @ (x @ w).tanh()).tanh()
        if layer == 2:
            returned, by_torch = x.t(), x.tanh().sort().values
    return x + first, returned, by_torch


def arguments():
    return torch.randn(6, 6), torch.randn(6, 6) / 3


def warmed_up():
    torch.manual_seed(0)
    f = jit(layers, executors=["cpp"], strict=True)
    for _ in range(3):
        f(*arguments())
    return f


def assert_like_eager(f):
    """Compare the results of several calls after the last, when any that lay in an arena would be overwritten."""
    calls = [arguments() for _ in range(3)]
    torch.testing.assert_close([f(*call) for call in calls], [layers(*call) for call in calls], check_stride=True)


def test_temporaries_share_slots_and_results_stay_tensors():
    assert_like_eager(f := warmed_up())
    offsets = re.findall(r"= _start \+ (\d+)", inspect.getsource(linked(f)))
    assert len(offsets) > 20 and len(set(offsets)) <= 5


def test_what_does_not_fit_is_allocated(monkeypatch):
    monkeypatch.setattr(arena, "_MAX_BYTES", 400)
    assert_like_eager(f := warmed_up())
    assert "_allocate_arena(384)" in inspect.getsource(linked(f))


def test_any_kernel_may_pass_to_the_next_executor():
    f = warmed_up()
    for launcher in {value for value in linked(f).__globals__.values() if isinstance(value, Launcher)}:
        with pytest.warns(KernelWarning):
            launcher._fall_back(launcher.executors[0], RuntimeError("broken"), lambda error: None)
        assert_like_eager(f)


def test_each_thread_has_its_own_arena():
    assert_like_eager(f := warmed_up())
    # So many chained products round apart from eager's for a few inputs, so the reference is one thread's own bits.
    calls = [arguments() for _ in range(180)]
    expected = [f(*call) for call in calls]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(lambda call: f(*call), calls)), expected, rtol=0, atol=0)


def test_gradients_and_writes_to_temporaries():
    def fn(x, w):
        y = (x @ w).tanh() @ w
        y[1:3] = y[3:5] * 2
        return ((y @ w).tanh() @ y).tanh()

    oracle.check(oracle.calling(fn, lambda: [t.requires_grad_() for t in arguments()]), "cpp")


def test_a_bad_index_into_a_temporary_is_eagers_error():
    def program(jit):
        f = jit(lambda x, w, index: ((x @ w) @ w @ w)[index].tanh())
        for last in (5, 5, 5, 6, 4):
            call = *arguments(), torch.tensor([0, last])
            yield oracle.raised(lambda: f(*call)) if last == 6 else f(*call)

    oracle.check(program, "cpp")


def test_numbers_are_read_from_the_arena():
    def fn(x):
        return [(x.to(dtype) * 3).item() for dtype in (*arena.C_TYPES, torch.int8)]

    f = jit(fn, executors=["cpp"], strict=True)
    for value in (1.1, 2.2, -3.3, 4.4):
        x = torch.tensor([value], dtype=torch.float64)
        assert repr(f(x)) == repr(fn(x))
    assert inspect.getsource(linked(f)).count("_at(") == len(arena.C_TYPES)


def test_a_stack_of_many_norms_is_fused():
    program = oracle.calling(lambda *xs: torch.stack([x.norm() for x in xs]), lambda: [*torch.randn(20, 3).clone()])
    (f,) = oracle.check(program, "cpp")
    assert "aten.stack" not in str(last_traces(f)[-1])
