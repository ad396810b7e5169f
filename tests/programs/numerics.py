"""Type promotion, special values and precision."""

import torch
from oracle import case

INF, NAN = float("inf"), float("nan")


@case
def scalars_and_zero_dim_tensors_promote_by_category(jit):
    f = jit(lambda x, scalar: (x + scalar, x * scalar[None], x * 2.5, x + 2, scalar * 2, x > scalar))
    pairs = ((torch.float16, torch.float64), (torch.int32, torch.int64), (torch.uint8, torch.float32))
    for dtype, scalar_dtype in pairs * 2:
        yield f(torch.randint(9, (4,)).to(dtype), torch.randint(1, 9, ()).to(scalar_dtype))


@case
def integer_division_with_negative_operands(jit):
    f = jit(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a // -4, a % -3, -7 // b))
    for dtype in (torch.int64, torch.int8) * 2:
        divisor = torch.randint(1, 6, (16,)) * torch.tensor([1, -1]).repeat(8)
        yield f(torch.randint(-20, 20, (16,), dtype=dtype), divisor.to(dtype))


@case
def nan_wins_in_maximum_minimum_and_clamp(jit):
    def program(a, b):
        pointwise = torch.maximum(a, b), torch.minimum(a, b), torch.fmax(a, b), a.clamp(-1, 1), a.relu()
        return pointwise, a.amax(1), a.min(1), a.argmax(1)

    f = jit(program)
    for column in (0, 2, 4):
        a, b = torch.randn(3, 5), torch.randn(3, 5)
        a[0, column] = b[1, column] = NAN
        yield f(a, b)


@case
def softmax_with_infinite_and_huge_logits(jit):
    f = jit(lambda x: (x.softmax(-1), x.log_softmax(-1), x.logsumexp(-1)))
    for _ in range(3):
        x = torch.randn(5, 7)
        x[0], x[1, :4], x[2, 3] = -INF, -INF, INF
        x[3] += 200
        x[4] -= 200
        yield f(x)


@case
def arithmetic_with_zero_is_not_simplified_away(jit):
    def program(x):
        return 1 / (x + 0.0), 1 / (x + torch.zeros_like(x)), 1 / (0.0 - x), 1 / -x, x * 0, x - x, x / x

    f = jit(program)
    for _ in range(3):
        yield f(torch.cat([torch.tensor([-0.0, 0.0, INF, NAN]), torch.rand(2) + 1])[torch.randperm(6)])


@case
def booleans_and_small_integers_sum_in_int64(jit):
    f = jit(lambda m, b: (m.sum(), m.cumsum(0)[-3:], (m + m).sum(), b.sum(), b + b, (b + b) // 2, ~m[:3], ~b))
    for _ in range(3):
        yield f(torch.rand(400) > 0.2, torch.randint(130, 256, (5,), dtype=torch.uint8))


@case
def variance_survives_a_large_mean(jit):
    f = jit(lambda x: (x.var(1), x.std(1, correction=0), torch.var_mean(x)))
    for _ in range(3):
        yield f(torch.randn(3, 50) + 300)
        yield f(torch.randn(3, 50, dtype=torch.float64) + 1e6)


@case
def half_precision_reductions_accumulate_in_float32(jit):
    f = jit(lambda x: (x.sum(1), (x * 100).mean(1), x.cumsum(1)[:, -1], x.norm(dim=1)))
    for dtype in (torch.float16, torch.bfloat16) * 2:
        yield f((torch.rand(2, 5000) + torch.rand(2, 1) * 4).to(dtype))


@case
def empty_reductions_return_their_identity(jit):
    f = jit(lambda e, x: (e.sum(1) + x, e.prod(1) * x, e.mean(1), (e > 0).all(1), (e > 0).any(), e.amax(0)))
    for _ in range(3):
        yield f(torch.randn(3, 0), torch.randn(3))


@case
def padding_lanes_do_not_leak_into_reductions(jit):
    f = jit(lambda x: ((-x).amax(-1), x.amin(-1), x.exp().mean(-1), (x + 1).sum(0), (x > 0).all(-1), x.softmax(-1)))
    for width in (1, 7, 33, 1025) * 2:
        yield f(torch.rand(3, width) + 1)


@case
def reshape_splits_and_merges_axes_before_a_sum(jit):
    f = jit(lambda x: (x.reshape(4, 3, 5).sum(1), (x * 2).reshape(2, 5, 2, 3).sum((0, 2)), x.mT.reshape(10, 6).sum(0)))
    for _ in range(3):
        yield f(torch.randn(2, 6, 5))
