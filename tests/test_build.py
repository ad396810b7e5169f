"""Kernels compile for real GPUs. Triton cannot compile where it interprets, so this runs in a process of its own."""

import os
import subprocess
import sys

import pytest


def build_everything(capability):
    import torch
    from test_kernels import BINARY, FLOATS, INTEGERS, UNARY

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


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_workloads_kernels_and_every_primitive_build(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, __file__, str(capability)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert int(done.stdout) > 50


if __name__ == "__main__":
    build_everything(int(sys.argv[1]))
