"""PyTorch's own operator samples in several layouts. `make test` takes every twelfth op, `make test-ops` all."""

import itertools
import os

import oracle
import pytest
import torch
from oracle import DEVICE
from torch.utils._pytree import tree_map_only

import jitcore

pytest.importorskip("expecttest")
from torch.testing._internal import common_methods_invocations as samples

samples.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # the oracle seeds outside the compiler
EVERY = 1 if os.environ.get("JITCORE_ALL_OPS") else 12
OPS = [op for op in samples.op_db[::EVERY] if not op.name.startswith(("empty", "new_empty", "resize_"))]


def reversed_dims(t):
    order = list(range(t.ndim))[::-1]
    return t.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def with_gaps(t):
    return torch.stack([t, t], -1)[..., 1]


# How the first tensor is laid out, and how the others are.
LAYOUTS = [(torch.clone, torch.clone), (reversed_dims, torch.clone), (with_gaps, reversed_dims)]


def richest_sample(op, dtype):
    def rank(arguments):
        tensors = oracle.tensors_in(arguments)
        return 0 if any(t.numel() > 20_000 for t in tensors) else sum(n > 1 for t in tensors for n in t.shape)

    tracked = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE)
    drawn = itertools.islice(op.sample_inputs_func(op, DEVICE, dtype, tracked), 24)
    return max((((s.input, *s.args), s.kwargs) for s in drawn), key=rank, default=((), {}))


CASES = [
    pytest.param(op, dtype, id=f"{op.name}.{op.variant_test_name}-{dtype}")
    for op in OPS
    for dtype in (torch.float32, torch.bfloat16, torch.int64)
    if op.supports_dtype(dtype, DEVICE)
]


@pytest.mark.filterwarnings("ignore", "error::jitcore.KernelWarning")
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_operator(op, dtype):
    sweep(op, dtype, "triton")


def sweep(op, dtype, executor):
    target = op.op
    for first, others in LAYOUTS:

        def arguments():
            layouts = itertools.chain([first], itertools.repeat(others))

            def arrange(t):
                return next(layouts)(t.detach()).requires_grad_(t.requires_grad) if t.layout is torch.strided else t

            return tree_map_only(torch.Tensor, arrange, richest_sample(op, dtype))

        program = oracle.calling(lambda args, kwargs: target(*args, **kwargs), arguments, calls=2)
        try:
            for pair in zip(*(oracle.observe(program, lambda fn: fn) for _ in range(2))):
                oracle.assert_same(*pair)
        except Exception:
            continue  # eager rejects this layout, or does not repeat itself
        (f,) = oracle.check(program, executor, may_fall_back=True, exact_strides=True)
        assert not jitcore.cache_info(f).fallbacks or "sparse" in jitcore.explain(f)
