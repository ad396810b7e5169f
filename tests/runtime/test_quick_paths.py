"""The fast paths of a cache hit do not change what a call computes, and keep nothing alive."""

import gc
import weakref

import pytest
import torch

import jitcore
from jitcore import _torch


@pytest.mark.parametrize("sized", [True, False])
def test_the_quick_tensor_guard_passes_nothing_that_the_exact_one_would_not(sized):
    summary = _torch.fingerprint if sized else _torch.unsized_fingerprint
    x = torch.randn(1, 3, dtype=torch.complex64)
    with torch.inference_mode():
        inferred = x.clone()
    tensors = [
        x,
        x.clone(),
        x.as_strided((1, 3), (7, 1)),
        x.conj(),
        x._neg_view(),
        x.to("meta"),
        x.real,
        x[0],
        inferred,
    ]
    tensors += [x.clone().requires_grad_(), x.expand(2, 3), x[:, :0], x[:, :0].t()]
    for inference in (False, True):
        with torch.inference_mode(inference):
            for recorded in tensors:
                quick = _torch.matcher(recorded, sized=sized)
                assert quick(recorded)
                assert all(summary(other) == summary(recorded) for other in tensors if quick(other))


def test_direct_bindings_are_used_only_where_they_dispatch_the_same_op():
    f = jitcore.jit(lambda x: torch.add(x, x, alpha=2).relu()[1:].to(torch.float64), executors=["torch"])
    f(torch.ones(3))
    aten = f._cache.entries[0].run.function.__globals__["aten"]
    assert aten.add.Tensor is _torch.TensorBase.add and aten._to_copy.default is torch.ops.aten._to_copy.default


def test_many_calls_keep_nothing():
    w = torch.randn(4, 4, requires_grad=True)
    f = jitcore.jit(lambda x, step: ((x @ w).tanh() * step).sum(), executors=["torch"], strict=True)

    def objects_after(steps):
        for step in steps:
            f(x := torch.randn(2 + step % 7, 4), step).backward()
        reference = weakref.ref(x)
        del x
        assert reference() is None
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(2, 200))
    assert objects_after(range(200, 2200)) - before < 50 and jitcore.cache_info(f).misses == 2
