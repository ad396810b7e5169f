"""Triton kernels convert to and from float8 with eager's bits."""

import pytest
import torch
from oracle import DEVICE
from processes import in_a_process

import jitcore
from jitcore.executors.triton import float8
from jitcore.ir.prims import FLOAT8


def assert_fused_with_eagers_bits(fn, x, executor="triton"):
    f = jitcore.jit(fn, executors=[executor], strict=True)
    f(torch.zeros_like(x))
    for got, want in zip(f(x), fn(x), strict=True):
        assert (got.dtype, got.stride()) == (want.dtype, want.stride())
        got, want = got.double(), want.double()
        assert (got.isnan() == want.isnan()).all() and (got.signbit() == want.signbit())[~want.isnan()].all()
        assert got.nan_to_num().equal(want.nan_to_num())
    return {step.executor for step in jitcore.plan(f, x).forward}


def every_value(dtype):
    return torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)


def boundaries(dtype):
    """Return each float8, each midpoint between two, the float32 numbers next to those, and some extremes."""
    values = every_value(dtype).float()
    finite = values[values.isfinite()].sort().values
    extremes = torch.tensor([464, 480, 61440, 65536, 3e38, torch.inf, 1e-45, 1e-38], device=DEVICE)
    points = torch.cat([values, (finite[1:] + finite[:-1]) / 2, extremes, -extremes])
    return torch.cat([points, points.nextafter(points * 2), points.nextafter(points * 0)])


@pytest.mark.parametrize("dtype", FLOAT8)
def test_rounding_to_float8(dtype):
    def fn(x):
        return [source.to(dtype) for source in (x, x.bfloat16(), x.half(), x.double(), x > 0)]

    assert assert_fused_with_eagers_bits(fn, boundaries(dtype)) == {"triton"}


@pytest.mark.parametrize("dtype", FLOAT8)
def test_widening_every_float8(dtype):
    def fn(x):
        return [x.to(target, copy=True) for target in (torch.float32, torch.bfloat16, torch.float16, *FLOAT8)]

    assert assert_fused_with_eagers_bits(fn, every_value(dtype)) == {"triton"}


def test_a_torch_that_does_not_saturate_gets_nan(monkeypatch):
    """Older versions of torch overflow to NaN. The first launch here has only small numbers, so its check passes."""
    monkeypatch.setattr(float8, "_e4m3_limit", lambda: 480.0)
    f = jitcore.jit(lambda x: (x * 1.5 / 1.5).to(torch.float8_e4m3fn), executors=["triton"], strict=True)
    for _ in range(2):
        f(torch.zeros(5, device=DEVICE))
    got = f(torch.tensor([448, 464, 465, -1e9, torch.inf], device=DEVICE)).float()
    assert got[:2].tolist() == [448, 448] and got[2:].isnan().all()


@pytest.mark.parametrize("executor", ["triton", pytest.param("cpp", marks=pytest.mark.long)])
def test_both_layouts_and_a_write_in_place(executor):
    def fn(x):
        rows = (x * 3).clamp(-448, 448).to(torch.float8_e4m3fn)
        cache = torch.zeros(40, 64, device=x.device).to(torch.float8_e5m2)
        cache[:, 8:56].copy_(x)
        return rows, rows.t().contiguous().t(), cache, rows.float() + 1

    x = torch.randn(40, 48, device=DEVICE if executor == "triton" else "cpu")
    assert ("torch" in assert_fused_with_eagers_bits(fn, x, executor)) == (executor == "cpp")


def build():
    def fn(x, scale):
        rows = (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return rows, rows.t().contiguous(), rows.to(torch.float8_e5m2).float()

    x, scale = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta"), torch.empty((), device="meta")
    (step,) = jitcore.plan(jitcore.jit(fn, executors=["triton"]), x, scale).forward
    assert all("ld.global.v4" in step.build(capability).asm["ptx"] for capability in (80, 90))


@pytest.mark.long
def test_float8_kernels_build_also_for_a_gpu_without_the_type():
    in_a_process(__name__, "build()")


@pytest.mark.long
def test_a_large_cast_passes_its_first_launch():
    x = torch.randn(768, 768, device=DEVICE)
    assert assert_fused_with_eagers_bits(lambda x: [x.to(FLOAT8[0]).t().contiguous()], x) == {"triton"}
