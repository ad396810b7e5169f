"""Attention and `bmm` read grouped keys and values in place, where eager first repeats each head."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitcore
from jitcore.ir import checks

aten = torch.ops.aten
GROUPS, TIMES, KEYS, WIDTH = 2, 3, 12, 8
HEADS = GROUPS * TIMES


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def repeated(x):
    return x[:, :, None].expand(-1, -1, TIMES, -1, -1).flatten(1, 2)


def operands(batch=2, length=1, keys=KEYS, heads_inside=False, mask="batch"):
    """Return queries, keys, values and a mask. With `heads_inside`, the cache is [batch, position, head, width]."""
    shape = (batch, keys, GROUPS, WIDTH) if heads_inside else (batch, GROUPS, keys, WIDTH)
    k, v = (randn(*shape).transpose(1, 2 if heads_inside else 1) for _ in range(2))
    leading = {"batch": (batch, 1), "heads": (batch, HEADS), "shared": (1, 1), "matrix": (), None: ()}[mask]
    bias = randn(*leading, length, keys + -keys % 8)[..., :keys]
    return randn(batch, length, HEADS, WIDTH).transpose(1, 2), k, v, bias if mask else None


def copies(f):
    """Return how many clones the last call made."""
    (trace,) = (trace for trace in jitcore.last_traces(f) if trace.stage == "cut")
    return sum(node.origin == "clone" or node.op.name == "aten.clone.default" for node in trace.nodes)


def attend(q, k, v, mask, **options):
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask, **options)


def efficient(q, k, v, mask, is_causal=False):
    if DEVICE == "cuda":  # a direct call stays opaque there: its seed is on the host, but not on fake tensors
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return attend(q, k, v, mask, is_causal=is_causal)
    bias = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, repeated(k), repeated(v), bias, False, 0.0, is_causal)[0]


@pytest.fixture(scope="module", autouse=True)
def _efficient_kernel_on_the_cpu():
    """Give the CPU a kernel with the demands and the layout of CUDA's efficient attention."""

    def kernel(q, k, v, bias, log_sum_exp, dropout_p=0.0, is_causal=False, *, scale=None):
        assert q.shape[:2] == k.shape[:2] == v.shape[:2]
        assert bias is None or bias.shape == (*q.shape[:3], k.shape[2])
        for t in (q, k, v) if bias is None else (q, k, v, bias):
            assert t.stride(3) == 1 and all(s % 4 == 0 for n, s in zip(t.shape[:3], t.stride()) if n > 1)
        scores = q @ k.mT * (scale or q.shape[3] ** -0.5) + (0 if bias is None else bias)
        if is_causal:
            scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
        out = q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2).copy_(scores.softmax(3) @ v)
        return out, q.new_empty(*q.shape[:2], 0), torch.tensor(0), torch.tensor(0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", kernel, "CPU")
        yield


CASES = {
    "decode": {},
    "one sequence": {"batch": 1},
    "mask for each head": {"mask": "heads"},
    "shared mask": {"mask": "shared"},
    "matrix mask": {"mask": "matrix"},
    "no mask": {"mask": None},
    "odd length": {"keys": 13},
    "heads inside": {"heads_inside": True},
    "prompt": {"length": 3},
    "prompt of one sequence": {"length": 3, "batch": 1},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fn", [attend, efficient])
def test_attention_reads_each_head_in_place(fn, case):
    program = oracle.calling(fn, lambda: operands(**CASES[case]), calls=2)
    (f,) = oracle.check(program, "triton", exact_strides=True)
    assert copies(f) == 0


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU may choose the efficient kernel, which takes no grouped heads")
def test_without_fusion_the_copy_goes_and_the_bits_are_eagers():
    f = jitcore.jit(attend, executors=["torch"], strict=True)
    for _ in range(2):
        args = operands()
        torch.testing.assert_close(f(*args), attend(*args), rtol=0, atol=0, check_stride=True)
    assert copies(f) == 0


@pytest.mark.parametrize("fn", [attend, efficient])
@pytest.mark.parametrize("length", [1, 3])
def test_a_causal_mask_still_goes_by_position(fn, length):
    program = oracle.calling(lambda *args: fn(*args, is_causal=True), lambda: operands(length=length, mask=None), 2)
    oracle.check(program, "triton")


def test_other_ways_to_group_heads():
    def fn(q, k, v, mask):
        interleaved = (t.repeat_interleave(TIMES, 1)[:, :, :8] for t in (k, v))
        single = (t[:, :1].expand(-1, HEADS, -1, -1).contiguous() for t in (k, v))
        native = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return F.scaled_dot_product_attention(q, *interleaved), F.scaled_dot_product_attention(q, *single, mask), native

    (f,) = oracle.check(oracle.calling(fn, operands, 2), "triton")
    assert copies(f) == 0 or DEVICE == "cuda"  # where float32 with grouped heads is written out


@pytest.mark.parametrize("options", [{}, {"length": 3}, {"length": 3, "batch": 1}], ids=str)
def test_attention_that_is_written_out_reads_each_head_in_place(options):
    def fn(q, k, v, mask):
        return (q @ repeated(k).mT + mask).softmax(-1) @ repeated(v)

    (f,) = oracle.check(oracle.calling(fn, lambda: operands(**options), 2), "triton", exact_strides=True)
    assert copies(f) == (options == {"length": 3})  # that of the queries, which `matmul` makes


def _source_is_written(q, k, v, mask):
    keys, values = repeated(k), repeated(v)
    k.mul_(2)
    return F.scaled_dot_product_attention(q, keys, values, mask)


def _copy_is_written(q, k, v, mask):
    keys = repeated(k)
    keys[:, 1].zero_()
    return F.scaled_dot_product_attention(q, keys, repeated(v), mask)


def _heads_are_tiled(q, k, v, mask):
    tiled = (t[:, None].expand(-1, TIMES, -1, -1, -1).flatten(1, 2) for t in (k, v))
    return F.scaled_dot_product_attention(q, *tiled, mask)


def _group_is_cut(q, k, v, mask):
    shifted = F.scaled_dot_product_attention(q[:, :3], repeated(k)[:, 1:4], repeated(v)[:, 1:4], mask)
    return shifted, F.scaled_dot_product_attention(q[:, :4], repeated(k)[:, :4], repeated(v)[:, :4], mask)


def _rows_are_strided(q, k, v, mask):
    return attend(q, k.mT.contiguous().mT, v, mask)


@pytest.mark.parametrize(
    "fn", [_source_is_written, _copy_is_written, _heads_are_tiled, _group_is_cut, _rows_are_strided]
)
def test_a_copy_that_is_not_just_a_repeat_stays(fn):
    (f,) = oracle.check(oracle.calling(fn, operands, 2), "triton")
    assert copies(f)


def test_training_keeps_eagers_gradients():
    def make():
        *tensors, mask = operands(length=3)
        return *(t.requires_grad_() for t in tensors), mask

    oracle.check(oracle.calling(attend, make, 2), "triton")


@pytest.mark.parametrize("fn", [attend, efficient])
def test_a_cache_may_grow(fn):
    makers = [lambda n=n: operands(batch=n // 8, keys=n) for n in (16, 24, 32, 40)]
    (f,) = oracle.check(oracle.calling(fn, makers), "triton")
    assert copies(f) == 0 and jitcore.cache_info(f).misses == 2


def test_keys_that_start_between_vectors_are_moved():
    memory = randn(40)
    assert checks.align(keys := memory[4:36].view(4, 8)) is keys
    moved = checks.align(keys := memory[1:33].view(4, 8)[::2])
    assert moved.data_ptr() % 16 == 0 and moved.stride() == keys.stride() and moved.equal(keys)
