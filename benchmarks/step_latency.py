"""Times a whole training step of a narrow GPT-2 with C++ kernels, beside torch.compile's. On the CPU, with one thread.

The two take turns, so that each finds the processor's caches as cold as other work would leave them.
"""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import jitcore
from benchmarks.latency import gpt2

WARM_UP, ROUNDS = 10, 300


def training_step(model: Any, batch: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.eval().parameters())

    def step() -> torch.Tensor:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def cpu_seconds(step: Callable[[], Any]) -> float:
    start = time.thread_time()
    step()
    return time.thread_time() - start


def main() -> None:
    model, make_batch = gpt2(4)
    batch = make_batch(1, 8)
    ours = jitcore.jit(training_step(copy.deepcopy(model), batch), executors=["cpp"], strict=True)
    peer = torch.compile(training_step(model, batch))
    rounds = [(cpu_seconds(ours), cpu_seconds(peer)) for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    times = [statistics.median(side) * 1e3 for side in zip(*rounds)]
    ratio = statistics.median(a / b for a, b in rounds)
    print(f"jitcore {times[0]:.2f} ms, torch.compile {times[1]:.2f} ms: {ratio:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    main()
