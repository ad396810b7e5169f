"""Tests that torch's backend switches are guarded if they change what a call lowers to, and only then."""

import warnings
from contextlib import contextmanager

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitcore
from jitcore import _torch

C = torch._C
CUDNN_FIRST = [3, 1, 2, 0, 4]


@contextmanager
def switched(read, write, value):
    """Set a switch to `value` for the duration of a block, given its getter and setter."""
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def half_precision_math(allowed):
    backend = torch.backends.cuda
    return switched(backend.fp16_bf16_reduction_math_sdp_allowed, backend.allow_fp16_bf16_reduction_math_sdp, allowed)


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


@pytest.mark.parametrize("inside", [False, True])
def test_math_attention_keeps_the_precision_that_is_asked_for(inside):
    def set_inside(q, allowed):
        with half_precision_math(allowed):
            return attend(q)

    body = set_inside if inside else lambda q, allowed: attend(q)
    f = jitcore.jit(body, executors=["torch"], strict=True)
    for allowed in (False, False, True, True, False):
        q = torch.randn(1, 2, 16, 8).bfloat16()
        with sdpa_kernel(SDPBackend.MATH), half_precision_math(allowed and not inside):
            assert torch.equal(f(q, allowed and inside), body(q, allowed and inside))
    assert jitcore.cache_info(f) == (3, 2, 0)


def test_a_convolution_has_the_strides_of_the_kernel_that_the_switches_pick():
    def program(jit):
        flat, deep = jit(lambda x, w: F.conv2d(x, w) + 1), jit(lambda x, w: F.conv3d(x, w) + 1)
        for on in (True, True, False, False):
            x = torch.randn(16, 2, 4, 4).contiguous(memory_format=torch.channels_last)
            with switched(C._get_mkldnn_enabled, C._set_mkldnn_enabled, False), torch.backends.nnpack.flags(on):
                yield flat(x, torch.randn(2, 2, 3, 3))
            x = torch.randn(2, 2, 2, 3, 3).contiguous(memory_format=torch.channels_last_3d)
            with switched(torch.get_num_threads, torch.set_num_threads, 1 + on):
                yield deep(x, torch.randn(2, 2, 1, 1, 1))

    oracle.check(program)


def test_only_the_traces_that_depend_on_a_switch_guard_it(monkeypatch):
    contract = jitcore.jit(lambda x: torch.einsum("ab,bc,cd->ad", x, x, x), strict=True)
    other = jitcore.jit(lambda x: x @ x, strict=True)
    x = torch.randn(3, 3)
    with torch.autocast("cpu"):
        contract(x), other(x)
        monkeypatch.setattr(torch.backends.opt_einsum, "enabled", not torch.backends.opt_einsum.enabled)
        with torch.backends.nnpack.flags(False), sdpa_kernel(SDPBackend.MATH):
            contract(x), other(x)
    assert (jitcore.cache_info(contract), jitcore.cache_info(other)) == ((0, 2, 0), (1, 1, 0))


def test_raising_for_nondeterministic_ops_is_guarded():
    f = jitcore.jit(lambda x: x + 1, strict=True)
    try:
        for warn_only in (True, True, False):
            torch.use_deterministic_algorithms(True, warn_only=warn_only)
            f(torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert jitcore.cache_info(f) == (1, 2, 0)


def precision(op):
    """Return the getter and setter of the float32 precision of one kind of CUDA op."""
    return lambda: C._get_fp32_precision_getter("cuda", op), lambda p: C._set_fp32_precision_setter("cuda", op, p)


def attribute(owner, name):
    """Return the getter and setter of a switch that is an attribute."""
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


@pytest.mark.parametrize(
    ("switch", "value"),
    [
        (precision("matmul"), "tf32"),
        (precision("conv"), "ieee"),
        (precision("rnn"), "ieee"),
        (attribute(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"), False),
        (attribute(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"), False),
        (attribute(torch.backends.cuda.matmul, "allow_fp16_accumulation"), True),
        ((C._get_cudnn_benchmark, C._set_cudnn_benchmark), True),
        ((C._get_cudnn_deterministic, C._set_cudnn_deterministic), True),
        (attribute(torch.utils.deterministic, "fill_uninitialized_memory"), False),
    ],
)
def test_a_switch_that_kernels_read_is_reported_and_not_guarded(switch, value):
    f = jitcore.jit(lambda x: x @ x, strict=True)
    f(torch.ones(2, 2))
    before = _torch.kernel_settings()
    with switched(*switch, value), warnings.catch_warnings(action="error"):
        assert _torch.kernel_settings() != before
        f(torch.ones(2, 2))
    assert _torch.kernel_settings() == before and jitcore.cache_info(f) == (1, 1, 0)


# On some GPUs the first attention call of a process puts cuDNN first. This op imitates that: it installs any priority
# order that is waiting in PENDING.
PENDING = []


@torch.library.custom_op("switches::attention", mutates_args=())
def attention(x: torch.Tensor) -> torch.Tensor:
    while PENDING:
        C._set_sdp_priority_order(PENDING.pop())
    return x + C._get_sdp_priority_order()[0]


attention.register_fake(torch.empty_like)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return attention(x * 2)


def prioritised(x):
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        return attention(attention(x))


@pytest.mark.parametrize(
    ("body", "recordings"),
    [(lambda x: attention(attention(x.sin())), 1), (lambda x: Attention.apply(x.sin()), 1), (prioritised, 2)],
)
def test_the_first_attention_call_may_change_the_priority_order(body, recordings):
    def program(jit):
        f = jit(body)
        PENDING.append(CUDNN_FIRST)
        with switched(C._get_sdp_priority_order, C._set_sdp_priority_order, [1, 2, 0, 3, 4]):
            for _ in range(4):
                yield f(torch.randn(3)), C._get_sdp_priority_order()

    (f,) = oracle.check(program)
    assert jitcore.cache_info(f).misses == recordings
