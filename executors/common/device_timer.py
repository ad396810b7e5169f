"""Times work on the current GPU, without the time that the host takes to launch it."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median

import torch

from jitcore._torch import cuda

_CYCLES_FOR_A_SECOND = 4e9  # that the GPU waits for each second of the host's; this is about twice its clock


def seconds(run: Callable[[], object], count: int, before: Callable[[], object] = lambda: None) -> float:
    """Return the median time of `count` runs. `before` is called ahead of each run, and is not timed.

    The stream is held up while the host queues a run, since the events would otherwise include the gaps between its
    launches. Two runs come first: one compiles, and the other shows how long the host takes.
    """
    for _ in range(2):
        before()
        start = time.perf_counter()
        run()
        on_host = time.perf_counter() - start
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for first, last in events:
        before()
        cuda.spin(int(on_host * _CYCLES_FOR_A_SECOND))
        first.record()
        run()
        last.record()
    torch.cuda.current_stream().synchronize()
    return median(first.elapsed_time(last) for first, last in events) / 1e3
