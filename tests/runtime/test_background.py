"""`background=True`, and the progress of a long compilation."""

import contextlib
import gc
import io
import itertools
import logging
import os
import subprocess
import sys
import threading
import types
import warnings
import zlib

import oracle
import pytest
import torch

import jitcore
from jitcore import logs
from jitcore.compiler.compilation import Compilation
from jitcore.compiler.pipeline import Pipeline
from jitcore.executors.common import background


def join():
    for thread in threading.enumerate():
        if thread.name == "jitcore-compile":
            thread.join()


@pytest.fixture
def release(monkeypatch):
    """Hold up compilations in the background. The result lets them go, and waits for them."""
    gate, finish = threading.Event(), Compilation.finish

    def held(self, **options):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
        return finish(self, **options)

    monkeypatch.setattr(Compilation, "finish", held)
    yield lambda: (gate.set(), join())
    gate.set(), join()


def jit(fn, **options):
    return jitcore.jit(fn, background=True, **{"strict": True, "executors": ["triton"]} | options)


def loss_and_logits(x, w):
    logits = (x @ w).tanh()
    return logits.square().mean(), logits


def assert_like_eager(f, fn=loss_and_logits, which=0):
    inputs = [torch.randn(shape, device=oracle.DEVICE, requires_grad=True) for shape in ((20, 4), (4, 4))]

    def observed(g):
        out = g(*inputs)
        return oracle.snapshot((out, torch.autograd.grad(out[which], inputs, torch.ones_like(out[which]))))

    oracle.assert_same(observed(fn), observed(f))


def test_calls_run_in_eager_until_the_forward_and_the_backward_are_ready(release, monkeypatch):
    f = jit(loss_and_logits)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            assert_like_eager(f)
    assert jitcore.cache_info(f) == (0, 1, 2) and jitcore.last_traces(f) == []
    assert "compiled in the background" in jitcore.explain(f) and str(jitcore.report(f))
    release()
    with monkeypatch.context() as patch:
        patch.delattr(Pipeline, "finalise")  # nothing is left to compile
        assert_like_eager(f)
    assert_like_eager(f, which=1)
    assert jitcore.cache_info(f) == (2, 1, 2) and all(oracle.kernels(f))


def test_side_effects_happen_once_in_each_call(release):
    seen, total = [], torch.zeros(2, device=oracle.DEVICE)
    f = jit(lambda x: seen.append(total.add_(x) * 2))
    for step in range(4):
        f(torch.ones_like(total))
        if step == 1:
            release()
    assert [each[0].item() for each in seen] == [2, 4, 6, 8] and jitcore.cache_info(f) == (2, 1, 1)


def test_a_call_of_several_segments(release):
    def fn(x, w):
        for _ in range(3):
            x = (x @ w).sin()
            zlib.crc32(x.detach().cpu().numpy().tobytes())
        return x.sum(), x

    f = jit(fn, strict=False)
    for _ in range(3):
        assert_like_eager(f, fn)
        assert jitcore.explain(f) and str(jitcore.report(f))
    release()
    for _ in range(4):
        assert_like_eager(f, fn)
        join()
    before = jitcore.cache_info(f)
    assert_like_eager(f, fn)
    assert jitcore.cache_info(f) == before._replace(hits=before.hits + 1)


def test_other_sizes_are_recorded_meanwhile(release):
    f = jit(torch.sin)
    for rows in (3, 4, 5, 3, 6, 7):
        assert torch.allclose(f(x := torch.randn(rows, device=oracle.DEVICE)), x.sin())
        if rows == 6:
            release()
    assert jitcore.cache_info(f) == (1, 2, 3)


@pytest.mark.long
def test_a_program_that_ends_does_not_wait():
    code = """
import threading, torch, jitcore
passes = [lambda trace: threading.main_thread().join() or trace, lambda trace: print("went on") or trace]
jitcore.jit(torch.sin, background=True, passes=passes)(torch.ones(2))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_passes_go_by_the_settings_of_the_recording(release):
    def fn(x):
        return x > 2**24 + 0.5  # in float32, 2**24 + 1 is not greater

    f, x = jit(fn), torch.tensor([2**24 + 1], device=oracle.DEVICE)
    f(x)
    torch.set_default_dtype(torch.float64)
    try:
        assert fn(x).item()
        release()
    finally:
        torch.set_default_dtype(torch.float32)
    assert not f(x).item() and not fn(x).item() and oracle.kernels(f)[0]


def test_the_collector_keeps_running():
    enabled, recorded = [], threading.Event()

    def noting(trace):
        recorded.wait(60)
        enabled.append(gc.isenabled())
        return trace

    assert_like_eager(jit(loss_and_logits, passes=[noting]))
    recorded.set(), join()
    assert enabled == [True, True]


def test_an_error_reaches_the_caller():
    f = jit(torch.sin, passes=[lambda trace: 1 / 0])
    f(torch.ones(2))
    join()
    with pytest.raises(jitcore.InvalidTrace, match="division by zero"):
        f(torch.ones(2))


def test_a_forked_child_compiles_for_itself(release, monkeypatch):
    f = jit(loss_and_logits, executors=["torch"])
    assert_like_eager(f)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    for _ in range(2):
        assert_like_eager(f)
    assert jitcore.cache_info(f) == (1, 2, 0)


def test_the_option_is_true_or_false():
    with pytest.raises(TypeError, match="background must be True or False"):
        jitcore.jit(torch.sin, background="yes")


# Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, action, *, step, stream=Terminal):
    """Return the lines on standard error, with a clock that moves by `step` seconds whenever it is read."""
    monkeypatch.setattr(logs, "time", types.SimpleNamespace(monotonic=itertools.count(0, step).__next__))
    monkeypatch.setattr(logs, "_clock", logs._Clock())
    with contextlib.redirect_stderr(stream()) as errors:
        action()
    return errors.getvalue().splitlines()


def two_steps(**options):
    f = jitcore.jit(loss_and_logits, executors=["triton"], **options)
    for _ in range(2):
        assert_like_eager(f)
        join()


def test_a_long_compilation_shows_its_stages_on_a_terminal(monkeypatch):
    lines = shown(monkeypatch, two_steps, step=6)
    assert lines[0] == "jitcore: compiling loss_and_logits for 6 s: recording, 1 ops"
    for stage in ("lowering", "differentiating", "transforming", "fusing", "generating code", "a backward"):
        assert any(stage in line for line in lines), stage


def test_the_time_adds_up_over_the_stages(monkeypatch):
    lines = shown(monkeypatch, two_steps, step=0.125)
    assert 0 < len(lines) < 5 and " for 5 s: " in lines[0]


def test_nothing_is_shown_of_a_short_compilation_nor_in_a_file(monkeypatch):
    assert shown(monkeypatch, two_steps, step=0.001) == []
    assert shown(monkeypatch, two_steps, step=6, stream=io.StringIO) == []


def test_the_background_is_only_logged(monkeypatch, caplog):
    assert not any("fusing" in line for line in shown(monkeypatch, lambda: two_steps(background=True), step=6))
    with caplog.at_level(logging.INFO, "jitcore"):
        assert shown(monkeypatch, lambda: two_steps(background=True), step=6) == []
    assert "fusing" in caplog.text


def test_waiting_for_kernels_is_shown(monkeypatch):
    reported = threading.Event()

    class Watched(Terminal):
        def flush(self):
            reported.set()

    lines = shown(monkeypatch, background.Build(reported.wait, 60).result, step=6, stream=Watched)
    assert lines[0].startswith("jitcore: compiling kernels for 6 s: building, ")
