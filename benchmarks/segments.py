"""Times calls that have boundaries, and a recording. On the CPU, with one thread and the default executors."""

from __future__ import annotations

import os
import statistics
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

import jitcore
from benchmarks.latency import gpt2

WARM_UP, ROUNDS, BOUNDARIES = 60, 300, 20


def cpu_seconds(call: Callable[[], Any]) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


def side_by_side(make_step: Callable[[Any], Callable[[], Any]], fn: Any) -> tuple[float, float]:
    """Return the median ratio of a jitted step's time to eager's, and the median difference in microseconds."""
    ours, eager = make_step(jitcore.jit(fn, strict=True)), make_step(fn)
    rounds = [(cpu_seconds(ours), cpu_seconds(eager)) for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    return statistics.median(a / b for a, b in rounds), statistics.median(a - b for a, b in rounds) * 1e6


def one_boundary() -> float:
    def program(x: torch.Tensor) -> torch.Tensor:
        for _ in range(BOUNDARIES):
            x = x.sin()
            os.getpid()
        return x

    return side_by_side(lambda f: partial(f, torch.ones(4)), program)[1] / BOUNDARIES


def foreign_hook() -> float:
    model, make_batch = gpt2(12)
    sums: list[int] = []
    model.transformer.h[6].register_forward_pre_hook(lambda _, args: sums.append(zlib.crc32(args[0].numpy().tobytes())))
    with torch.no_grad():
        return side_by_side(lambda f: partial(f, **make_batch(1, 8)), model.eval())[0]


def experts(width: int, tokens: int) -> float:
    gate, layers = nn.Linear(width, 8), [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(8)]

    def route(x: torch.Tensor) -> torch.Tensor:
        choice, out = gate(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(layers):
            if (mask := choice == number).any():
                out[mask] = expert(x[mask])
        return out

    return side_by_side(lambda f: lambda: f(torch.randn(tokens, width)).sum().backward(), route)[0]


def recording() -> float:
    def program(x: torch.Tensor) -> torch.Tensor:
        total = 0
        for step in range(100_000):
            total += step % 7
        return x * total

    return cpu_seconds(partial(jitcore.jit(program, strict=True), torch.ones(4)))


def main() -> None:
    print(f"a boundary in a loop adds {one_boundary():.0f} microseconds")
    print(f"a narrow GPT-2 with a hook that calls zlib: {foreign_hook():.2f} of eager's time")
    for width in (32, 512):
        print(f"a step through eight experts of width {width}: {experts(width, 8):.2f} of eager's time")
    print(f"recording 100,000 rounds of arithmetic on ints takes {recording():.1f} seconds")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    main()
