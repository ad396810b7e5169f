"""Times a few schedules of a kernel on the device, and torch's library for its products, and keeps the choice on disk.

The schedule of a reduction decides its order of summation. So that results repeat from run to run, such a kernel takes
a timed choice only from the disk, where the first process to store one decides for all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import cuda
from jitcore.executors.common import device_timer, disk, first_launch
from jitcore.executors.protocol import Function
from jitcore.executors.triton import binaries
from jitcore.executors.triton.schedule import recorded_extents
from jitcore.executors.triton.variant import Binary, Variant
from jitcore.ir.checks import memory_of
from jitcore.logs import log

_TUNE_ABOVE = 16 << 20  # bytes that a kernel moves
_MOST_SUBKERNELS = 8  # a kernel with more takes long to compile, and no one schedule suits them all
_RUNS = 15
_HEURISTIC_DISCOUNT = 0.97  # another schedule must beat this share of the heuristic's time; a smaller gain is noise


def _reduces(variant: Variant) -> bool:
    return any(subkernel.reduces for subkernel in variant.kernel.subkernels)


def is_worthwhile(variant: Variant) -> bool:
    """Return whether a kernel runs on a GPU and moves enough bytes, at the sizes of this variant, to repay tuning."""
    kernel = variant.kernel
    points, recorded = (sum(x * r for x, r in sizes) for sizes in (variant.extents, recorded_extents(kernel)))
    is_large = (kernel.bytes_read + kernel.bytes_written) * points >= _TUNE_ABOVE * recorded
    return has_timer(variant) and is_large and len(kernel.subkernels) <= _MOST_SUBKERNELS


def is_allowed(variant: Variant) -> bool:
    """Return whether a kernel's schedule may depend on a timer."""
    return not (_reduces(variant) and torch.are_deterministic_algorithms_enabled())


def has_timer(variant: Variant) -> bool:
    return not variant.interpreted


def best(candidates: Sequence[Binary], inputs: Sequence[Any]) -> int:
    """Return the position of the fastest binary on these inputs."""
    variant = candidates[0].variant

    def prepare() -> None:
        for binary in () if variant.interpreted else candidates:
            binaries.start(binary.recipe, variant.kernel.device)

    return _race(variant, [(binary.identity, binary.trial) for binary in candidates], inputs, prepare)


def library_wins(binary: Binary, make_library: Callable[[], Function], inputs: Sequence[Any]) -> bool:
    """Return whether the function that `make_library` returns runs a kernel's region faster than this binary does."""
    variant = binary.variant
    if not has_timer(variant) or not is_allowed(variant):
        return False
    library = (
        ("library", torch.__version__, _torch.matmul_precision(binary.device)),
        lambda *args: make_library()(*args),
    )
    return _race(variant, [(binary.identity, binary.trial), library], inputs, lambda: None) == 1


def _race(
    variant: Variant, candidates: Sequence[tuple[Any, Function]], inputs: Sequence[Any], prepare: Callable[[], None]
) -> int:
    """Return the position of the fastest of some functions for a kernel's region. Each comes with its identity."""
    import triton

    kernel, written = variant.kernel, first_launch.written_positions(variant.kernel.region)
    scratch = cache(lambda: first_launch.scratch(kernel.region, inputs))

    def restore() -> None:
        # Each run starts from the caller's values: repeated updates could push an index out of range.
        for position in written:
            memory_of(scratch()[position]).copy_(memory_of(inputs[position]))

    def measure(position: int) -> float:
        try:
            return _time(lambda: candidates[position][1](*scratch()), restore)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # it may need more shared memory than this GPU has; only the first has run before
            if not position:
                raise
            log.debug("a candidate for %s failed", kernel.name, exc_info=True)
            return math.inf

    dtypes = [proxy.dtype for proxy in variant.emitter.parameters]
    key = repr((triton.__version__, kernel.machine, dtypes, [identity for identity, _ in candidates]))
    with nullcontext() if variant.interpreted else cuda.on_device(kernel.device.index):
        return fastest(key, len(candidates), measure, prepare, _reduces(variant))


def _time(run: Callable[[], Any], restore: Callable[[], None]) -> float:
    """Return the median time of `run` on the device, in seconds. Before each run, call `restore` and evict L2."""
    filler = torch.empty(2 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")

    def reset() -> None:
        restore()
        filler.zero_()

    return device_timer.seconds(run, _RUNS, reset)


def fastest(
    key: str,
    count: int,
    measure: Callable[[int], float],
    prepare: Callable[[], None] = lambda: None,
    must_repeat: bool = False,
) -> int:
    """Return the position of the fastest of `count` candidates, from the note under `key` or else by timing them.

    The first candidate is the heuristic's choice. `prepare` is called only if the candidates have to be timed. With
    `must_repeat`, the answer is the heuristic's unless the note holds another.
    """
    valid = [str(n) for n in range(count)]
    if (remembered := disk.read_note("tuning", key)) in valid:
        return int(remembered or 0)
    prepare()
    try:
        times = [measure(0) * _HEURISTIC_DISCOUNT, *map(measure, range(1, count))]
        best = times.index(min(times))
    except torch.OutOfMemoryError:
        if not must_repeat:  # a later process may have room
            return 0
        best = 0
    disk.write_note("tuning", key, str(best), keep_existing=remembered is None)
    if (stored := disk.read_note("tuning", key)) in valid:
        return int(stored or 0)
    return 0 if must_repeat else best
