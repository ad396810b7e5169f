"""`tl.dot` in Triton's interpreter computes what a GPU's tensor cores would."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no interpreter")


@triton.jit
def multiply(a, b, out, precision: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.trans(tl.load(b + at)), input_precision=precision))


def product(a, b, precision=None):
    from jitcore.executors.triton.interpreter import like_a_gpu

    out = torch.empty(16, 16)
    with like_a_gpu():
        multiply[(1,)](a, b, out, precision)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_accumulate_in_float32(dtype):
    a, b = torch.randn(2, 16, 16).to(dtype)
    torch.testing.assert_close(product(a, b), a.float() @ b.float().T)


def test_float32_means_tf32_unless_the_kernel_asks_for_more():
    a, identity = torch.full((16, 16), 1 + 2**-10 + 2**-11), torch.eye(16)
    assert torch.equal(product(a, identity), torch.full((16, 16), 1 + 2**-10))
    assert torch.equal(product(a, identity, "ieee"), a)
    assert torch.equal(product(a, identity, "tf32x3"), a)
