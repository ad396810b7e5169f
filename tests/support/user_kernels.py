"""Triton kernels as users write them."""

import torch
import triton
import triton.language as tl


@triton.jit
def _positions(n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < n


@triton.jit
def _read(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask=mask)


@triton.jit
def _write(pointers, values, mask):
    tl.store(pointers, values, mask=mask)


@triton.jit
def scaled_sum(x, y, out, scale, n, BLOCK: tl.constexpr):
    offsets, mask = _positions(n, BLOCK)
    total = tl.abs(_read(x, offsets, mask)) * scale + tl.load(y + offsets, mask=mask)
    _write(out + offsets, total.to(x.dtype.element_ty), mask)


@triton.jit
def count_into(counts, x, n, BLOCK: tl.constexpr):
    offsets, mask = _positions(n, BLOCK)
    tl.atomic_add(counts, tl.sum(tl.load(x + offsets, mask=mask, other=0.0)))


@triton.jit
def swapping(first, second, third, n):
    source, target = first, second
    for _ in range(n):
        tl.store(target, tl.load(source) + tl.load(third))
        source, target = target, source


@triton.jit
def clear_bits(x):
    tl.store(x.to(tl.pointer_type(tl.int32)), 0)


def tuned(kernel, **options):
    """Return an autotuner that tries each configuration, and prefers another block for each new key."""
    times = iter(range(1000))

    def bench(launch, quantiles):
        launch()
        return [(0, 1, 1, 0)[next(times) % 4]] * 3

    configs = [triton.Config({"BLOCK": block}) for block in (2, 8)]
    return triton.autotune(configs, key=["n"], do_bench=bench, **options)(kernel)


def launch_scaled_sum(x, y, scale, out=None):
    out, n = torch.empty_like(x) if out is None else out, x.numel()
    scaled_sum[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, scale, n, BLOCK=4)
    return out


class Doubled(torch.autograd.Function):
    """`2 * abs(x) + y` for a positive `x`, with a kernel in each direction."""

    @staticmethod
    def forward(ctx, x, y):
        return launch_scaled_sum(x, y, 2.0)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        return launch_scaled_sum(torch.zeros_like(gradient), gradient * 2, 1.0), gradient


class OnlyInBackward(Doubled):
    @staticmethod
    def forward(ctx, x, y):
        return x * 2 + y
