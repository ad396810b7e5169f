"""The chain of alternatives that kernels and claimed ops share."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from custom_executors import claiming

from jitcore import Executor, KernelWarning, jit
from jitcore.executors.common.fallback import FallbackChain


def test_a_failure_is_shared_and_reported_once():
    a, b, c = object(), object(), object()
    first, second = FallbackChain([a, b, a], lambda item: item), FallbackChain([c, a], lambda item: item)
    second.share_failures(first)
    with pytest.warns(KernelWarning, match="it failed") as caught:
        for chain in (first, second, first):
            chain.drop(a, lambda: "it failed", stacklevel=1)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert first.remaining() == (b,) and second.remaining() == (c,)


def test_a_claim_that_fails_in_several_threads_is_named_once():
    together, failing = threading.Barrier(3), threading.Event()

    def run(x):
        if failing.is_set():
            together.wait(10)
            raise RuntimeError("launch failed")
        return x.sin()

    f, x = jit(lambda x: torch.sin(x), executors=[claiming(torch.sin, run)], strict=True), torch.randn(4)
    f(x), f(x)
    failing.set()
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(3) as pool:
        warnings.simplefilter("always")
        results = list(pool.map(f, [x] * 3))
    torch.testing.assert_close(results, [x.sin()] * 3)
    assert [warning.category for warning in caught] == [KernelWarning]


def test_an_executor_that_is_listed_twice_is_dropped_once():
    class Broken(Executor):
        def translate(self, kernel):
            raise RuntimeError("no translation")

    f, x = jit(lambda x: x.sin() * 2, executors=[Broken()] * 2, strict=True), torch.randn(4)
    with pytest.warns(KernelWarning, match="so torch runs it") as caught:
        torch.testing.assert_close([f(x), f(x)], [x.sin() * 2] * 2)
    assert len(caught) == 1
