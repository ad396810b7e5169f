"""Measures the activations that a 12-layer GPT-2 holds after its forward on a CPU, with and without `memory_budget`.

The figure is the growth of the process's resident memory during the forward, so it needs Linux.
"""

from __future__ import annotations

import ctypes
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import jitcore

BUDGET, AIM = 0.5, 0.55


def resident_mib() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


def measure(loss_of: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Return the MiB that the third forward leaves allocated, and the seconds that it takes with its backward."""
    for _ in range(3):
        before, start = resident_mib(), time.perf_counter()
        loss = loss_of(ids)
        held = resident_mib() - before
        loss.backward()
        del loss
    return held, time.perf_counter() - start


def main() -> int:
    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=256, n_head=4, vocab_size=2048)).train()
    ids = torch.randint(2048, (4, 256))

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    rows = {"eager": measure(loss_of, ids)}
    for budget in (None, BUDGET):
        rows[f"memory_budget={budget}"] = measure(jitcore.jit(loss_of, strict=True, memory_budget=budget), ids)
    for name, (held, seconds) in rows.items():
        print(f"{name}: {held:.0f} MiB, {seconds:.2f} s")
    (_, (default, default_time), (budgeted, budgeted_time)) = rows.values()
    memory, duration = budgeted / default, budgeted_time / default_time
    print(f"with the budget: {memory:.2f} of the memory (aim {AIM}), {duration:.2f} of the time")
    return int(budgeted > AIM * default)


if __name__ == "__main__":
    raise SystemExit(main())
