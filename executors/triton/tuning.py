"""Times a few schedules of a kernel on the device, and keeps the choice on disk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import torch

from jitcore._torch import cuda
from jitcore.executors.common import disk, first_launch
from jitcore.executors.triton import binaries
from jitcore.executors.triton.variant import Binary, Variant
from jitcore.ir.checks import memory_of

_TUNE_ABOVE = 16 << 20  # bytes that a kernel moves
_HEURISTIC_DISCOUNT = 0.97  # another schedule must beat this share of the heuristic's time; a smaller gain is noise


def is_worthwhile(variant: Variant) -> bool:
    """Return whether a kernel runs on a GPU and moves enough bytes to repay tuning."""
    return not variant.interpreted and variant.kernel.bytes_read + variant.kernel.bytes_written >= _TUNE_ABOVE


def best(candidates: Sequence[Binary], inputs: Sequence[Any]) -> int:
    """Return the position of the fastest binary on these inputs, or 0 if there is no memory to time them."""
    import triton

    variant = candidates[0].variant
    kernel, written = variant.kernel, first_launch.written_positions(variant.kernel.region)
    scratch = cache(lambda: first_launch.scratch(kernel.region, inputs))

    def run(binary: Binary) -> None:
        # Each run starts from the caller's values: repeated updates could push an index out of range.
        for position in written:
            memory_of(scratch()[position]).copy_(memory_of(inputs[position]))
        binary.trial(*scratch())

    def prepare() -> None:
        for binary in () if variant.interpreted else candidates:
            binaries.start(binary.recipe, kernel.device)

    dtypes = [proxy.dtype for proxy in variant.emitter.parameters]
    key = repr((triton.__version__, kernel.machine, dtypes, [binary.identity for binary in candidates]))
    with (
        suppress(torch.OutOfMemoryError),
        nullcontext() if variant.interpreted else cuda.on_device(kernel.device.index),
    ):
        return fastest(key, len(candidates), lambda n: _time(lambda: run(candidates[n])), prepare)
    return 0


def _time(run: Callable[[], Any]) -> float:
    """Return the median time of `run` on the device, in milliseconds."""
    from triton.testing import do_bench

    return do_bench(run, warmup=2, rep=10, return_mode="median")


def fastest(key: str, count: int, measure: Callable[[int], float], prepare: Callable[[], None] = lambda: None) -> int:
    """Return the position of the fastest of `count` candidates, from the note under `key` or else by timing them.

    The first candidate is the heuristic's choice. `prepare` is called only if the candidates have to be timed.
    """
    if (remembered := disk.read_note("tuning", key)) in [str(n) for n in range(count)]:
        return int(remembered or 0)
    prepare()
    times = [measure(0) * _HEURISTIC_DISCOUNT, *map(measure, range(1, count))]
    disk.write_note("tuning", key, str(best := times.index(min(times))))
    return best
