"""Kernels compile for real GPUs. Triton cannot compile where it interprets, so this runs in a process of its own."""

import os

import pytest
from processes import in_a_process


def build_everything(capability):
    import torch
    from kernel_cases import BINARY, FLOATS, INTEGERS, UNARY

    import jitcore
    from benchmarks.workloads import WORKLOADS

    def arithmetic(a, b):
        shared = a + b, a * b, a // 3, a % 3, a.sum(0), a.amax(1), a.argmin(1), a.any(), *(a.to(t) for t in FLOATS)
        if not a.is_floating_point():
            return *shared, ~a, -a, a.abs(), a.minimum(b), a.bool(), torch.full_like(a, 3)
        return (
            *shared,
            a * -0.0,
            a.to(torch.uint8),
            [getattr(a, n)() for n in UNARY],
            [getattr(a, n)(b) for n in BINARY],
        )

    calls = [(workload.fn, workload.make_inputs("cpu", "tiny")) for workload in WORKLOADS.values()]
    calls += [(arithmetic, (torch.ones(5, 9, dtype=t), torch.ones(9, dtype=t))) for t in (*FLOATS, *INTEGERS)]
    calls += [(lambda a: (a + a, ~a, a.all(1), a.sum()), (torch.ones(3, 5, dtype=torch.bool),))]
    calls += [(lambda x: x.softmax(1) * 2, (torch.empty(1 << 15, (1 << 16) + 1, device="meta"),))]
    plans = [jitcore.plan(jitcore.jit(fn, executors=["triton"]), *args) for fn, args in calls]
    kernels = {s.source: s for plan in plans for s in (*plan.forward, *plan.backward) if s.executor == "triton"}
    for step in kernels.values():
        assembly = step.build(capability).asm
        assert assembly["cubin"] and f"sm_{capability}" in assembly["ptx"], step.name
    print(len(kernels))


def build_symbolic():
    import torch

    import jitcore

    def vectorised(fn, *shape):
        (step,) = jitcore.plan(
            jitcore.jit(fn, executors=["triton"], dynamic=True), torch.empty(shape, device="meta")
        ).forward
        assert "size0" in step.source
        return "ld.global.v4" in step.build(90).asm["ptx"]

    gain = torch.nn.Parameter(torch.empty(1020, device="meta"), requires_grad=False)
    assert vectorised(lambda x: (x * gain).sin(), 4099, 1020)  # the weight's size is guarded
    assert vectorised(lambda x: x.softmax(-1), 4099, 1024) and not vectorised(lambda x: x.softmax(-1), 4099, 1023)
    vectorised(lambda x: torch.cat([x, x / len(x) ** 0.5]).double() * len(x) ** 0.1, 1 << 15, (1 << 16) + 1)
    vectorised(lambda x: x.var(-1), 5, 40000)


def build_despite_the_cache():
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    import torch
    import triton

    import jitcore

    def binaries():
        functions = torch.sin, torch.cos, torch.exp, torch.tanh
        steps = [jitcore.plan(jitcore.jit(fn, executors=["triton"]), torch.empty(99)).forward[0] for fn in functions]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda step: step.build(90).asm["cubin"], steps))

    first, cache = binaries(), Path(triton.knobs.cache.dir)
    for pattern, damage in (("*.cubin", lambda data: data[:-40]), ("fused*.json", lambda data: b"{")):
        assert (files := list(cache.rglob(pattern)))
        for file in files:
            file.write_bytes(damage(file.read_bytes()))
        assert binaries() == first
    triton.knobs.cache.dir = os.devnull
    assert binaries() == first


def kernel_cases_with_symbolic_sizes_build_and_keep_their_vector_loads():
    in_a_process(__name__, "build_symbolic()")


@pytest.mark.long
def test_a_damaged_or_unwritable_kernel_cache_only_costs_time(tmp_path):
    folders = {name: str(tmp_path / name) for name in ("TRITON_CACHE_DIR", "JITCORE_CACHE_DIR")}
    in_a_process(__name__, "build_despite_the_cache()", **folders)


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_workloads_kernels_and_every_primitive_build(capability):
    assert int(in_a_process(__name__, f"build_everything({capability})")) > 50
