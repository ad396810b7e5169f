"""Compares an executor with eager on PyTorch's own operator samples, in several layouts.

It takes every twelfth op, or all of them if JITCORE_ALL_OPS is set.
"""

import itertools
import os
from functools import partial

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
# The first three return uninitialised memory, and the jiterator is a compiler of CUDA source and not an operator.
LEFT_OUT = ("empty", "new_empty", "resize_", "jiterator")
OPS = [op for op in samples.op_db[::EVERY] if not op.name.startswith(LEFT_OUT)]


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


def laid_out(op, dtype, first, others, *, differentiable=True):
    """Draw a sample, and give its first tensor one layout and its other tensors another."""
    layouts = itertools.chain([first], itertools.repeat(others))

    def arrange(t):
        arranged = next(layouts)(t.detach()) if t.layout is torch.strided else t.detach()
        return arranged.requires_grad_(t.requires_grad and differentiable)

    return tree_map_only(torch.Tensor, arrange, richest_sample(op, dtype))


def rejection(fn, arguments):
    """Return the message of the RuntimeError that `fn` raises on a sample, or None if it raises none."""
    torch.manual_seed(0)
    try:
        fn(*arguments())
    except RuntimeError as error:
        return str(error)
    return None


def sweep(op, dtype, executor):
    target = op.op

    def call(args, kwargs):
        return target(*args, **kwargs)

    def with_backward(*arguments):
        list(oracle.calling(call, lambda: arguments, calls=1)(lambda fn: fn))

    for layouts in LAYOUTS:
        arguments = partial(laid_out, op, dtype, *layouts)
        if message := rejection(call, arguments):
            # Eager rejects this layout, and so must a jitted function that has been compiled for another.
            assert layouts is not LAYOUTS[0], message
            f = jitcore.jit(call, executors=[executor])
            f(*laid_out(op, dtype, *LAYOUTS[0]))
            assert [rejection(f, arguments) for _ in range(2)] == [message] * 2
            continue
        if rejection(with_backward, arguments):  # eager has no gradient to compare with, so only the forward is
            arguments = partial(arguments, differentiable=False)
        program = oracle.calling(call, arguments, calls=2)
        (f,) = oracle.check(program, executor, may_fall_back=True, exact_strides=True)
        assert not jitcore.cache_info(f).fallbacks or "sparse" in jitcore.explain(f)
