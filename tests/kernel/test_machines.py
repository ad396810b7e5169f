"""Tests that kernels are fused and scheduled for the GPU that they will run on."""

from types import SimpleNamespace

import pytest
import torch

from jitcore import jit, plan
from jitcore.executors.selection import Selection
from jitcore.kernel import machines
from jitcore.options import Options


def steps(fn, *shapes, dtype=torch.float32, **device):
    """Return the forward launches that Triton would make for `fn` on tensors of these shapes."""
    arguments = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    return plan(jit(fn, executors=["triton"]), *arguments, **device).forward


def test_a_gpu_is_described_by_its_own_properties(monkeypatch):
    l4 = SimpleNamespace(
        name="NVIDIA L4", major=8, minor=9, multi_processor_count=58, max_threads_per_multi_processor=1536,
        L2_cache_size=48 << 20, shared_memory_per_multiprocessor=102400, memory_clock_rate=6251000,
        memory_bus_width=192, clock_rate=2040000,
    )  # fmt: skip
    other = SimpleNamespace(**vars(l4) | {"multi_processor_count": 20})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: [l4, other][device.index])
    monkeypatch.setattr(machines, "of_device", machines.of_device.__wrapped__)
    first, second = (Selection(Options(executors=("triton",))).machine(torch.device("cuda", n)) for n in (0, 1))
    assert first._replace(name="L4", launch=0, bandwidth=0) == machines.named("L4")._replace(launch=0, bandwidth=0)
    assert first.launch == pytest.approx(machines.named("L4").launch, rel=0.01) and second.processors == 20


def test_the_grid_fills_the_multiprocessors():
    grids = {name: steps(torch.sin, (1 << 16,), device=name)[0].programs for name in ("H100", "l4", "rtx-4090")}
    assert grids == {"H100": 256, "l4": 64, "rtx-4090": 128} and steps(torch.sin, (1 << 16,))[0].programs == 256


def test_a_reduction_is_split_only_where_its_rows_leave_the_chip_idle():
    assert [len(steps(lambda x: x.sum(1), (200, 1 << 16), device=name)) for name in ("B200", "L4")] == [2, 1]


def test_tiles_fit_in_shared_memory():
    def grid(name):
        return steps(lambda a, b: a + b.t(), (512, 512), (512, 512), dtype=torch.float64, device=name)[0].programs

    assert (grid("A100"), grid("L4")) == (64, 256)


def test_a_step_is_built_for_the_device_of_its_plan(monkeypatch):
    (step,) = steps(torch.sin, (8,), device="B200")
    monkeypatch.setattr(step._program, "build", lambda capability: capability)
    assert (step.build(), step.build(80)) == (100, 80)


def test_a_device_argument_of_the_function_still_reaches_it():
    def named(x, device):
        return x * len(device)

    def any_keyword(x, **options):
        return x + torch.ones(1, device=options["device"])

    assert steps(any_keyword, (8,), device="meta") and "tl.full([], 4.0" in steps(named, (8,), device="A100")[0].source
    with pytest.raises(ValueError, match="unknown device 'V100'; the valid ones are 'A100', 'H100', 'B200', 'L4'"):
        steps(lambda x: x + 1, (8,), device="V100")
