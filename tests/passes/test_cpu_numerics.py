"""The C++ executor follows eager's CPU kernels where those round or accumulate differently from CUDA's."""

import math

import oracle
import pytest
import torch
import torch.nn.functional as F

import jitcore


def compiled(fn, *warm_ups, executor="cpp"):
    f = jitcore.jit(fn, executors=[executor], strict=True)
    for args in warm_ups:
        f(*args)
    return f


def assert_fused_and_equal(f, fn, *args):
    misses = jitcore.cache_info(f).misses
    torch.testing.assert_close(f(*args), fn(*args), rtol=0, atol=0, equal_nan=True)
    assert jitcore.cache_info(f).misses == misses and "aten." not in str(jitcore.last_traces(f)[-1])


def with_a_scalar(x, s):
    return x + s, s - x, x * s, s * x, x / s, x > s, x.clone().sub_(s), x.clone().div_(s), x.clamp(min=s)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["constant", "changing", "tensor"])
def test_a_scalar_is_rounded_where_eager_rounds_it(kind, dtype):
    scalars = {"constant": [0.7] * 3, "changing": [0.1, 0.2, 0.7], "tensor": [torch.tensor(0.7)] * 3}[kind]
    x = torch.cat([torch.randn(100), torch.tensor([0.7, -0.7])]).to(dtype)
    f = compiled(with_a_scalar, *((x, s) for s in scalars[:2]))
    assert_fused_and_equal(f, with_a_scalar, x, scalars[2])


def test_the_numbers_of_other_ops_are_rounded_too():
    def fn(x, edges):
        # Eager rounds the product with `alpha` only in the scalar tail of its loop, and 64 elements leave no tail.
        return x.add(x.abs(), alpha=0.7), x + 2049, x + 70000, edges**0.5, edges.logit(1e-6).isinf(), 1.0004 ** (x * 99)

    x, edges = torch.randn(64).half(), torch.tensor([-math.inf, 0.0, 1.0]).half()
    assert_fused_and_equal(compiled(fn, (x, edges)), fn, x, edges)


@pytest.mark.skipif(oracle.DEVICE != "cpu", reason="Triton takes CPU tensors only in its interpreter")
def test_triton_adds_a_number_in_float32_as_cuda_does():
    x = torch.full((4,), 0.7).half()
    assert torch.equal(compiled(lambda x: x - 0.7, (x,), executor="triton")(x), (x.float() - 0.7).half())


def test_a_variance_is_taken_in_float64():
    def fn(x):
        return x.std(0), x.std(1), *torch.var_mean(x[0] * 1e-10)

    f = compiled(fn, (torch.randn(5, 40),), (torch.randn(5, 40),))
    for x in (torch.randn(5, 40) + 1e6, torch.randn(5, 40) * 1e25, torch.randn(5, 40) * 1e-25):
        torch.testing.assert_close(f(x)[:2], fn(x)[:2], rtol=1e-6, atol=0)
        torch.testing.assert_close(f(x)[2:], [t.float() for t in torch.var_mean((x[0] * 1e-10).double())])


def test_long_rows_of_equal_values_are_normalised_to_zeros():
    def fn(x):
        return F.layer_norm(x, (700,)), F.group_norm(x, 2), F.batch_norm(x, None, None, training=True)

    f = compiled(fn, (torch.randn(2, 4, 700),), (torch.randn(2, 4, 700),))
    assert not any(result.any() for result in f(torch.full((2, 4, 700), 1e6 + 0.3)))


def test_the_squares_of_large_bfloat16_values_do_not_overflow():
    x = torch.randn(20, 3, dtype=torch.bfloat16)
    torch.testing.assert_close(compiled(lambda x: x.std(0), (x,), (x,))(x * 1e30), (x * 1e30).std(0))


def test_hardsigmoid_has_eagers_slope_in_float64():
    f, x = compiled(F.hardsigmoid), torch.zeros(3, dtype=torch.float64, requires_grad=True)
    for _ in range(2):
        assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (f, F.hardsigmoid)))
