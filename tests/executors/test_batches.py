"""Several C++ kernels in one library."""

import ctypes
import os

import pytest

from jitcore.executors.common import background
from jitcore.executors.cpp import batches, toolchain

TWICE = "static int twice(int n) { return 2 * n; }"


def source(expression):
    """Return a kernel that has the same name and the same helper as all the others."""
    return batches.Source((TWICE,), f'extern "C" int fused_packed() {{ return twice({expression}); }}', "fused")


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Give a function that starts some kernels at once, as in a new process, and counts the runs of the compiler."""
    tools, run, runs = toolchain.find(), toolchain._run, []
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(background, "THREADS", 2)
    monkeypatch.setattr(toolchain, "_run", lambda *call: runs.append(call) or run(*call))

    def start(expressions):
        background.wait()
        batches.start.cache_clear(), runs.clear()
        with batches._LOCK:
            entries = [batches.start(tools, source(expression)) for expression in expressions]
        background.wait()
        assert not batches._queue(os.getpid(), tools)
        return entries, len(runs)

    return start


def results(entries):
    return [ctypes.cast(entry(), ctypes.CFUNCTYPE(ctypes.c_int))() for entry in entries]


def test_kernels_that_wait_are_built_together_and_cached_apart(build):
    entries, runs = build(range(20))
    assert results(entries) == [*range(0, 40, 2)] and runs == 2
    entries, runs = build([17, 3])
    assert results(entries) == [34, 6] and runs == 0
    entries, runs = build([4, 50, 5])
    assert results(entries) == [8, 100, 10] and runs == 1


def test_an_error_stays_with_its_kernel(build):
    (first, broken, last), _ = build([1, "undeclared", 3])
    assert results([first, last]) == [2, 6]
    with pytest.raises(toolchain.CompileError, match="undeclared"):
        broken()
