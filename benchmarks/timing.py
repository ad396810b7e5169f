"""Times eager, torch.compile and jitcore side by side in alternating rounds, after checking their results."""

from __future__ import annotations

import math
import operator
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import jitcore
from benchmarks.llama import STEPS
from benchmarks.workloads import WORKLOADS, Scale, Workload
from jitcore.executors.common import device_timer

Compiler = Callable[[Any], Any]
COMPILERS: dict[str, Compiler] = {
    "eager": lambda fn: fn,
    "inductor": partial(torch.compile, dynamic=False),
    "reduce-overhead": partial(torch.compile, dynamic=False, mode="reduce-overhead"),
    "torch": partial(jitcore.jit, executors=["torch"], strict=True),
    "triton": partial(jitcore.jit, executors=["triton"], strict=True),
    "triton+graphs": partial(jitcore.jit, executors=["triton"], strict=True, cuda_graphs=True),
}
ROUNDS, CALLS = 5, 10
# Matmuls, or too little data, keep these from being bound by memory.
NOT_MEMORY_BOUND = ("llama", "gpt2", "2x24000")


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def stepper(fn: Any, args: Any, cotangents: list[Tensor]) -> Callable[[], list[Tensor]]:
    """One forward, and a backward if there is one, on a private copy of the arguments."""
    args = tree_map_only(Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), args)
    leaves = [t for t in tensors(args) if t.requires_grad]

    def step() -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        outputs = tensors(fn(*args))
        results = [t for t in outputs if t.requires_grad]
        cotangents[:] = cotangents or [torch.randn_like(t) for t in results]
        grads = torch.autograd.grad(results, leaves, cotangents) if results else ()
        return [*outputs, *grads] or tensors(args)

    return step


def seconds(step: Callable[[], Any], device: str) -> float:
    wait = getattr(torch, device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(CALLS):
        step()
    wait()
    return (time.perf_counter() - start) / CALLS


def peak_mib(step: Callable[[], Any], device: str) -> float:
    if device != "cuda":
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


class Times(NamedTuple):
    """The seconds of a step by the clock, and those that it takes on the device when the host does not hold it up."""

    wall: float
    device: float


def race(steps: dict[str, Callable[[], Any]], device: str) -> dict[str, Times]:
    """Return the median times of each step, from rounds in which they take turns."""

    def once(step: Callable[[], Any]) -> Times:
        wall = seconds(step, device)
        return Times(wall, device_timer.seconds(step, 3) if device == "cuda" else wall)

    rounds = [{label: once(step) for label, step in steps.items()} for _ in range(ROUNDS)]
    return {label: Times(*map(median, zip(*(timings[label] for timings in rounds)))) for label in steps}


def print_header(what: str, device: str, columns: list[str]) -> None:
    where = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"Microseconds for {what} on {where}: by the clock / on the device alone (peak MiB)")
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")


def print_row(first: list[str], steps: dict[str, Callable[[], Any]], times: dict[str, Times], device: str) -> None:
    cells = [
        f"{times[label].wall * 1e6:.0f} / {times[label].device * 1e6:.0f} ({peak_mib(step, device):.0f})"
        for label, step in steps.items()
    ]
    print(f"| {' | '.join(first + cells)} |", flush=True)


def speed_ups(rows: list[dict[str, Times]], label: str) -> str:
    """Describe the mean and the worst speed-up of a compiler over Inductor, by each of the two times."""
    wall, device = zip(*([*map(operator.truediv, row["inductor"], row[label])] for row in rows))
    ratios = {"by the clock": wall, "on the device": device}
    return "; ".join(f"{how} {geometric_mean(each):.2f}x, worst {min(each):.2f}x" for how, each in ratios.items())


def check(name: str, got: list[Tensor], expected: list[Tensor], random: bool) -> None:
    """In norm, since compilers round half types at different points. Where draws differ, only the output's norm."""
    for ours, theirs in list(zip(got, expected, strict=True))[: 1 if random else None]:
        ours, theirs = ours.detach().float(), theirs.detach().float()
        error = (ours.norm() - theirs.norm()).abs() if random else (ours - theirs).norm()
        if not error <= (0.2 if random else 0.05) * theirs.norm() + 1e-6:
            raise AssertionError(f"{name} differs from eager by {error / theirs.norm():.3f} of its norm")


def measure(
    name: str, workload: Workload, compilers: dict[str, Compiler], device: str, scale: Scale
) -> dict[str, Times]:
    torch.compiler.reset()
    args, cotangents = workload.make_inputs(device, scale), []
    steps = {label: stepper(wrap(workload.fn), args, cotangents) for label, wrap in compilers.items()}
    expected = [steps["eager"]() for _ in range(3)][-1]
    for label, step in steps.items():
        if label != "eager":
            step(), step()
            check(f"{name} under {label}", step(), expected, "dropout" in name)
    plan = jitcore.plan(COMPILERS["triton"](workload.fn), *args)
    planned = (*plan.forward, *plan.backward)
    moved = sum(step.bytes_read + step.bytes_written for step in planned)
    source = torch.empty(moved // 2, dtype=torch.uint8, device=device)
    steps["copy"] = partial(torch.empty_like(source).copy_, source)
    print_row(
        [name, f"{sum(step.microseconds or 0 for step in planned):.0f}"], steps, times := race(steps, device), device
    )
    return times


def main(
    names: list[str], compilers: dict[str, Compiler] = COMPILERS, device: str = "cuda", scale: Scale = "full"
) -> None:
    print_header("a step", device, ["Workload", "by `plan`", *compilers, "copy of as many bytes"])
    workloads = WORKLOADS | STEPS
    times = {name: measure(name, workloads[name], compilers, device, scale) for name in names or workloads}
    by_memory = (row for name, row in times.items() if not any(word in name for word in NOT_MEMORY_BOUND))
    bound = [row["copy"].device / row["triton"].device for row in by_memory]
    print(
        f"timed, triton beside inductor (aim 1.15x, worst 0.95x): {speed_ups([*times.values()], 'triton')}; "
        f"{geometric_mean(bound or [1]):.0%} of copy bandwidth (aim 85%)"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
