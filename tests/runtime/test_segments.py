"""How calls are cut into segments and counted, and how recording comes to an end."""

import json
import os
import pickle
import sys
import threading
import warnings

import numpy as np
import oracle
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import jitcore
from jitcore import FallbackWarning, TraceError, cache_info, explain, jit, last_traces
from jitcore.frontend.segments.recorder import SegmentRecorder


@pytest.fixture
def recordings(monkeypatch):
    """A list that gets an item each time that a segment is recorded."""
    made, release = [], SegmentRecorder.release
    monkeypatch.setattr(SegmentRecorder, "release", lambda recorder: made.append(release(recorder)))
    return made


def around_numpy(x):
    y = x.sin()
    return (y * torch.from_numpy(np.ones(3, dtype="float32"))).cos()


def test_the_second_call_is_a_hit():
    f = jit(around_numpy, strict=True)
    for _ in range(3):
        torch.testing.assert_close(f(x := torch.randn(3)), around_numpy(x))
    assert cache_info(f) == (2, 1, 0)


@pytest.mark.skipif(oracle.DEVICE != "cpu", reason="NumPy takes CPU tensors, which only Triton's interpreter fuses")
def test_each_segment_is_shown_with_its_own_kernels():
    def twice(x):
        x = (x + 1).sin()
        os.getpid()
        return (x + torch.ones(2, 1)).sin(), os.getpid(), (x + 2).sin()

    f = jit(twice, executors=["triton"], strict=True)
    for _ in range(2):
        out = f(torch.randn(3, requires_grad=True))
        (out[0].sum() + out[2].sum()).backward()
    source, *_, executed = last_traces(f)
    assert [trace.name for trace in (source, *source.siblings)] == ["segment_0", "segment_1", "segment_2"]
    assert "up to a boundary: it calls posix.getpid" in str(source) and len(executed.kernels) == 3
    assert all("@triton.jit" in text for text in executed.kernels.values())
    assert len(jitcore.last_backward_traces(f)[-1].siblings) == 2
    line = twice.__code__.co_firstlineno + 2
    assert "2 ops, and then a boundary: it calls posix.getpid" in explain(f) and f"py:{line})" in explain(f)
    page = str(jitcore.report(f))
    assert "segment_2" in page and "torch.ones(2, 1)" in page


def test_a_lock_that_is_taken_once_leaves_no_boundary():
    class Settings:
        lock, cached = threading.Lock(), None

        def __getattr__(self, name):
            if self.cached is None:
                with self.lock:
                    self.cached = 2.0
            return self.cached

    settings = Settings()
    f = jit(lambda x: x.sin() * settings.scale, strict=True)
    for _ in range(3):
        torch.testing.assert_close(f(x := torch.randn(2)), x.sin() * 2)
    assert cache_info(f) == (1, 2, 0) and not last_traces(f)[0].siblings


def test_a_library_without_torch_is_one_boundary_under_its_public_name():
    f = jit(lambda x, n: (x.sin(), json.dumps({"n": [n]}), x.cos()), strict=True)
    assert [f(torch.ones(1), 1)[1] for _ in range(3)] == ['{"n": [1]}'] * 3
    assert cache_info(f).hits == 2 and explain(f).count("then a boundary") == 1
    assert "then a boundary: it calls json.dumps, which a trace cannot replay (at " + __file__ in explain(f)


def test_tensor_ops_in_a_boundary_are_a_fallback_unless_they_are_marked():
    def key(row):
        return np.float64(os.getpid()) * 0 + row.sum().item()

    def unmarked(x):
        return max(x.sin(), key=key) * 2

    def marked(x):
        return torch.compiler.disable(lambda rows: max(rows, key=key))(x.sin()) * 2

    x, f = torch.randn(3, 2), jit(lambda x: max(x.sin(), key=lambda row: row.exp().numpy().sum()) * 2)
    with pytest.warns(FallbackWarning, match="runs partly in eager: it calls numpy.*torch.compiler.disable") as caught:
        for _ in range(4):
            f(x)
    assert len(caught) == 1 and cache_info(f) == (0, 0, 4) and "operator.mul" in str(last_traces(f)[0])
    strict = jit(unmarked, strict=True)
    for _ in range(3):
        with pytest.raises(TraceError, match="getpid"):
            strict(x)
    f = jit(marked, strict=True)
    for _ in range(4):
        torch.testing.assert_close(f(x := torch.randn(3, 2)), unmarked(x))
    assert cache_info(f).hits and not cache_info(f).fallbacks


def test_ops_under_a_mode_run_in_eager_and_those_after_it_do_not():
    seen = []

    def program(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(1) or t, lambda t: t), Watching():
            x = x.sin()
        return x.cos()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, fn, types, args=(), kwargs=None):
            seen.append(fn.__name__)
            return fn(*args, **(kwargs or {}))

    x, f = torch.randn(2, requires_grad=True), jit(program)
    program(x)
    expected = seen.copy()
    with pytest.warns(FallbackWarning, match="TorchFunctionMode"):
        for _ in range(4):
            seen.clear()
            f(x)
            assert seen == expected
    assert "cos" in str(last_traces(f)[0]) and "sin" not in str(last_traces(f)[0])
    with pytest.raises(TraceError, match="TorchFunctionMode"):
        jit(program, strict=True)(x)
    assert not torch._C._len_torch_function_stack()


def test_an_error_of_compiled_code_leaves_the_blocks_around_it():
    lock = threading.Lock()

    def program(x, index):
        with torch.no_grad():
            os.getpid()
            return x.sin()[index]

    def locking(x, index):
        with lock:
            return program(x, index)

    for f in (jit(program, strict=True), jit(locking, strict=True)):
        for _ in range(3):
            f(torch.ones(2), torch.tensor([1]))
        with pytest.raises(IndexError):
            f(torch.ones(2), torch.tensor([5]))
        assert torch.is_grad_enabled() and not lock.locked()


def test_a_program_that_looks_at_its_frames_gets_real_ones():
    def program(x):
        os.getpid()
        y = x.sin()
        return y, "y" in sys._getframe().f_locals

    f = jit(program)
    with pytest.warns(FallbackWarning, match="real frames"):
        assert [f(torch.ones(1))[1] for _ in range(3)] == [True] * 3


def test_independent_branches_take_a_few_recordings_each(recordings):
    lines = "".join(f"    if x[{n}] > 0: y = y.sin() + {n}\n" for n in range(8))
    exec(f"def branching(x, y):\n{lines}    return y", scope := {})
    f = jit(scope["branching"], strict=True)
    for _ in range(150):
        x, y = torch.randn(8), torch.randn(2)
        torch.testing.assert_close(f(x, y), scope["branching"](x, y))
    assert len(recordings) < 6 * 8


def test_one_branch_stays_inside_two_whole_traces():
    f = jit(lambda x: x.sin() if x.sum() > 0 else x.cos(), strict=True)
    for sign in (1, -1) * 20:
        f(torch.ones(2) * sign)
    assert cache_info(f) == (38, 2, 0) and not last_traces(f)[0].siblings


@pytest.mark.parametrize("kind", ["range", "list", "while"])
def test_a_long_loop_reuses_its_body_for_another_count(recordings, kind):
    def over_range(x, n):
        for step in range(n):
            x = x.sin() + step
        return x

    def over_list(x, items):
        for item in items:
            x = x.sin() + item
        return x

    def counting(x, n):
        step = 0
        while step < n:
            x, step = x.sin() + step, step + 1
        return x

    program = {"range": over_range, "list": over_list, "while": counting}[kind]
    f = jit(program, strict=True)
    for count in (70, 71, 72, 73, 90, 200, 5, 0):
        before, n = len(recordings), [torch.randn(2) for _ in range(count)] if kind == "list" else count
        torch.testing.assert_close(f(x := torch.randn(2), n), program(x, n))
        assert count not in (90, 200, 5) or len(recordings) == before


def test_a_place_that_keeps_missing_stops_with_one_warning(recordings):
    def program(x, settings):
        return x.sin() * len(settings["name"].split("-"))

    f = jit(program, max_recordings=5)
    with pytest.warns(FallbackWarning, match="recorded 5 times, and .*max_recordings") as caught:
        for n in range(40):
            torch.testing.assert_close(f(x := torch.randn(2), {"name": "-" * n}), x.sin() * (n + 1))
    assert len(caught) == 1 and caught[0].lineno == program.__code__.co_firstlineno + 1
    assert len(recordings) == 5 and not f._cache.entries


def test_a_later_place_that_keeps_missing_leaves_the_first_segment_compiled(recordings):
    def program(x, holder):
        x = x.sin()
        os.getpid()
        return x.cos() * holder[0].size

    f = jit(program, max_recordings=4)
    with pytest.warns(FallbackWarning, match="partly in eager: it has been recorded 4 times") as caught:
        for kind in (type("Kind", (), {"size": n}) for n in range(12)):
            torch.testing.assert_close(f(x := torch.randn(2), [kind]), program(x, [kind]))
    assert len(caught) == 1 and len(recordings) == 5 and "sin" in str(last_traces(f)[0])


def test_a_call_that_keeps_falling_back_is_rarely_interpreted(recordings):
    f = jit(torch.Tensor.to_sparse, dynamic=False)
    with pytest.warns(FallbackWarning):
        for size in range(1, 100):
            assert f(torch.ones(size)).is_sparse
    assert len(recordings) < 6


def test_a_function_of_many_boundaries_and_no_ops_is_left_to_cpython():
    def busy():
        return sum([os.getpid() > 0 for _ in range(2000)])

    f = jit(lambda x: x.sin() * busy(), strict=True)
    for _ in range(5):
        torch.testing.assert_close(f(x := torch.randn(2)), x.sin() * 2000)
    assert "has many boundaries" in explain(f) and not cache_info(f).fallbacks


def test_threads_share_the_segments():
    def program(x):
        for _ in range(3):
            x = x.sin() + (os.getpid() > 0)
        return x

    def work():
        results.extend(torch.allclose(f(x := torch.randn(2)), program(x)) for _ in range(30))

    f, results = jit(program, strict=True), []
    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == [True] * 90


def test_the_limit_is_checked_and_pickled():
    for bad, error in ((0, ValueError), (True, TypeError), ("3", TypeError)):
        with pytest.raises(error, match="max_recordings"):
            jit(torch.sin, max_recordings=bad)
    copy = pickle.loads(pickle.dumps(jit(nn.Tanh(), max_recordings=1, dynamic=False)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        copy(torch.ones(1)), copy(torch.ones(2))
    assert "recorded once" in str(caught[0].message)


def test_an_interrupt_in_a_later_segment_reaches_the_programs_handlers():
    pending = []

    @torch.library.custom_op("segments::interruptible", mutates_args=())
    def interruptible(x: torch.Tensor) -> torch.Tensor:
        if pending:
            raise pending.pop()
        return x + 1

    interruptible.register_fake(torch.empty_like)

    def program(x):
        try:
            os.getpid()
            return interruptible(x).tolist()
        except KeyboardInterrupt:
            return "interrupted"

    f = jit(program, strict=True)
    assert [f(torch.ones(1)) for _ in range(3)] == [[2]] * 3
    pending.append(KeyboardInterrupt())
    assert [f(torch.ones(1)) for _ in range(2)] == ["interrupted", [2]]


def test_a_recursion_with_boundaries_on_ever_new_paths_stops_recording(recordings):
    def tree(x, depth):
        x = x.sin() * (os.getpid() > 0)
        return tree(x, depth - 1) + tree(x.cos(), depth - 1) if depth else x

    f = jit(tree, max_recordings=2)
    with pytest.warns(FallbackWarning, match="32 times in all"):
        for _ in range(3):
            torch.testing.assert_close(f(x := torch.randn(2), 5), tree(x, 5))
    assert len(recordings) == 32


def test_a_cond_that_cannot_be_recorded_is_a_fallback():
    def program(x):
        return torch.cond(x.sum() > 0, lambda y: y[y > 0].sum(), lambda y: y[y < 0].sum(), (x,))

    with pytest.raises(TraceError, match="cond"):
        jit(program, strict=True)(torch.ones(2))


def test_a_branch_that_differs_between_rounds_joins_at_its_first_miss():
    def program(x, flags):
        for flag in flags:
            x = x.sin() if flag else x.cos()
        return x

    f = jit(program, strict=True)
    for flags in ([1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 1, 0], [1, 1, 0, 1]):
        arguments = torch.randn(2), torch.tensor(flags)
        torch.testing.assert_close(f(*arguments), program(*arguments))
    assert cache_info(f).misses <= 3


def test_a_branch_that_goes_both_ways_in_one_call_joins_before_any_whole_trace(recordings):
    def program(x, flags):
        for flag in flags:
            x = x.sin() if flag else x.cos()
        return x

    f = jit(program, strict=True)
    for flags in torch.tensor([[1, 0, 1, 1, 0, 1], [0, 1, 0, 0, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]]):
        torch.testing.assert_close(f(x := torch.randn(2), flags), program(x, flags))
    assert cache_info(f) == (2, 2, 0) and "a value was" not in explain(f)


def test_a_branch_on_a_schedule_stays_inside_one_trace():
    steps = torch.arange(6)

    def program(x):
        for step in steps:
            x = x.sin() if step % 2 else x.cos()
        return x

    f = jit(program, strict=True)
    for _ in range(3):
        torch.testing.assert_close(f(x := torch.randn(2)), program(x))
    assert cache_info(f) == (2, 1, 0) and not last_traces(f)[0].siblings


def test_a_call_of_little_but_boundaries_turns_to_eager_for_good(recordings):
    def program(x, count):
        for _ in range(count):
            x = x.sin()
            os.getpid()
        return x

    f = jit(program)
    with pytest.warns(FallbackWarning, match="has many boundaries") as caught:
        for count in range(600, 608):
            before = len(recordings)
            torch.testing.assert_close(f(x := torch.randn(2), count), program(x, count))
    assert len(caught) == 1 and len(recordings) == before


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_one_of_torchs_tracers_is_one_boundary(recordings):
    class Halved(torch.autograd.Function):  # a score function that applies one is left to Dynamo
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x / 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    def program(q):
        return flex_attention(q.sin(), q, q, score_mod=lambda score, b, h, i, j: Halved.apply(score)).cos()

    f = jit(program)
    with pytest.warns(FallbackWarning, match="flex_attention"):
        for _ in range(6):
            torch.testing.assert_close(f(q := torch.randn(1, 1, 8, 16)), program(q))
    assert len(recordings) < 6


@pytest.mark.parametrize("compute, error", [("1 / (n - 7)", ZeroDivisionError), ("1e4 * n", RuntimeError)])
def test_a_number_that_raises_in_a_short_segment_does_so_after_the_writes_before_it(compute, error):
    source = f"os.getpid(), x.add_(x.shape[0]), x.half().masked_fill(x > 0, {compute})"
    f = jit(eval(f"lambda x, n: ({source})"), executors=["torch"])
    for n in (2.0, 3.0, 4.0, 5.0):
        f(torch.zeros(2), n)
    with pytest.raises(error):
        f(x := torch.zeros(2), 7.0)
    assert x.tolist() == [2, 2]
