"""Times eager, Inductor and the C++ executor on this CPU in alternating rounds, after checking their results.

Arguments name the workloads to run; `distilgpt2` is one of them.
"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor

import jitcore
from benchmarks.timing import Compiler, check, stepper
from benchmarks.workloads import WORKLOADS, Scale

COMPILERS: dict[str, Compiler] = {
    "eager": lambda fn: fn,
    "inductor": partial(torch.compile, dynamic=False),
    "cpp": partial(jitcore.jit, executors=["cpp"], strict=True, fast_random=True),
}
ROUNDS, LEAST_SECONDS = 7, 0.02
CLOSE_ROUNDS = 31  # where the same matmuls take most of the time, and the differences are smaller than the noise
MODEL, WITH_MATMULS = "distilgpt2", ("llama_block", "gpt2_block")
Step = Callable[[], Any]


def seconds(step: Step) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < LEAST_SECONDS or not calls:
        step()
        calls += 1
    return elapsed / calls


def race(name: str, mode: str, steps: dict[str, Step], moved: int = 0, random: bool = False) -> dict[str, float]:
    """Prints a row of times, and returns the speed-up of cpp over each compiler."""
    expected = [steps["eager"]() for _ in range(3)][-1]
    for label in steps.keys() - {"eager"}:
        check(f"{name} under {label}", [steps[label]() for _ in range(3)][-1], expected, random)
    del expected
    if moved:
        source = torch.ones(moved // 2, dtype=torch.uint8)
        steps = steps | {"copy": partial(torch.zeros_like(source).copy_, source)}
    rounds = [{label: seconds(step) for label, step in steps.items()} for _ in range(ROUNDS if moved else CLOSE_ROUNDS)]
    times = {label: median(timings[label] for timings in rounds) for label in steps}
    # A close race is compared round by round, since a machine's speed drifts.
    compared = [times] if moved else rounds
    speedups = {label: median(timings[label] / timings["cpp"] for timings in compared) for label in COMPILERS}
    cells = " | ".join(
        f"{times[label] * 1e3:.{1 + (times[label] < 1e-3)}f}" if label in times else ""
        for label in (*COMPILERS, "copy")
    )
    print(f"| {name} | {mode} | {cells} | {speedups['inductor']:.2f} |", flush=True)
    return speedups


def workload(name: str, scale: Scale) -> Iterator[dict[str, float]]:
    fn, args = WORKLOADS[name].fn, WORKLOADS[name].make_inputs("cpu", scale)
    for training in (False, True)[: 1 + WORKLOADS[name].train]:
        torch.compiler.reset()
        cotangents: list[Tensor] = []
        steps = {label: stepper(wrap(fn), args, cotangents) for label, wrap in COMPILERS.items()}
        with torch.set_grad_enabled(training):
            plan = jitcore.plan(COMPILERS["cpp"](fn), *args)
            moved = sum(s.bytes_read + s.bytes_written for s in (*plan.forward, *plan.backward)) * (
                name not in WITH_MATMULS
            )
            speedups = race(name, "training" if training else "forward", steps, moved, "dropout" in name)
        yield speedups


def model_step(compiler: str, training: bool) -> Step:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(training)
    f, ids = COMPILERS[compiler](model), torch.randint(50257, (2, 128), generator=torch.Generator().manual_seed(0))

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(training):
            out = f(ids, labels=ids if training else None, use_cache=False)
        return [out.loss, *torch.autograd.grad(out.loss, [*model.parameters()])] if training else [out.logits]

    return step


def cold_start(compiler: str) -> float:
    """Until compiled code has run once, with empty caches. jitcore's first call only records, so it gets two."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JITCORE_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        command = [sys.executable, "-m", "benchmarks.host", "--cold", compiler]
        return float(subprocess.check_output(command, env=environment))


def first_calls(compiler: str) -> float:
    step, start = model_step(compiler, False), time.perf_counter()
    step(), step()
    return time.perf_counter() - start


def pretrained() -> str:
    speedups = []
    for training in (False, True):
        torch.compiler.reset()
        steps = {label: model_step(label, training) for label in COMPILERS}
        over = race(MODEL, "training" if training else "forward", steps, random=training)
        speedups.append(min(over["eager"], over["inductor"]))
    ours, peer = cold_start("cpp"), cold_start("inductor")
    return (
        f"{MODEL} beside the better of eager and Inductor: {speedups[0]:.2f}x and {speedups[1]:.2f}x (aim 1); "
        f"cold start {ours:.1f} s, {ours / peer:.2f} of Inductor's (aim 0.33)"
    )


def processor() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    return next(
        (line.partition(":")[2].strip() for line in info.splitlines() if "model name" in line), platform.machine()
    )


def main(names: list[str], scale: Scale = "host") -> None:
    names = names or [*WORKLOADS, MODEL]
    print(f"Milliseconds for a step on {processor()}, {torch.get_num_threads()} threads")
    print(f"| Workload | Pass | {' | '.join(COMPILERS)} | copy | inductor / cpp |\n| --- | --- |{' --: |' * 5}")
    rows = [(name, over) for name in names if name != MODEL for over in workload(name, scale)]
    summary = [pretrained()] if MODEL in names else []
    if ratios := [over["inductor"] for name, over in rows if name not in WITH_MATMULS]:
        mean, worst = geometric_mean(ratios), min(ratios)
        summary.append(
            f"timed, cpp beside Inductor without matmuls: {mean:.2f}x (aim 1.1), worst {worst:.2f}x (aim 0.9)"
        )
    print(*summary, sep="\n")


if __name__ == "__main__":
    print(first_calls(sys.argv[2])) if sys.argv[1:2] == ["--cold"] else main(sys.argv[1:])
