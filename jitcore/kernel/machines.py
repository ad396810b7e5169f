"""Descriptions of the devices that kernels are fused and scheduled for."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

import torch

LAUNCH_SECONDS = 2e-6
_THREADS_OF_A_PROGRAM = 512


class Machine(NamedTuple):
    """The properties of a device that fusion and scheduling go by."""

    name: str
    processors: int  # a GPU's multiprocessors, or a CPU's cores
    resident: int  # how many programs each processor has in flight
    sector: int  # the bytes that memory delivers for one access, however small
    cache: int  # reading a row again is free if all the rows in flight fit in this many bytes
    launch: int  # the cost of a launch, as the bytes that could move in that time
    enough_programs: int  # a large reduction with fewer programs than this is done in two steps
    shared: int = 0  # the bytes of shared memory in a multiprocessor
    capability: int = 0  # the compute capability, such as 90 for sm_90
    threads: int = 0  # the most threads that a multiprocessor holds
    bandwidth: float = 0.0  # in bytes a second
    clock: float = 0.0  # in cycles a second


def _gpu(
    name: str, capability: int, processors: int, threads: int, l2: int, shared: int, bandwidth: float, clock: float
) -> Machine:
    """Describe a GPU. `threads` and `shared` are for one multiprocessor."""
    # A large L2 has two partitions, and a multiprocessor keeps its rows in one of them.
    resident, launch = threads // _THREADS_OF_A_PROGRAM, int(bandwidth * LAUNCH_SECONDS)
    return Machine(
        name, processors, resident, 32, l2 // 2, launch, 2 * processors, shared, capability, threads, bandwidth, clock
    )


# The A100 and the H100 are the SXM cards with 80 GB.
GPUS = (
    _gpu("A100", 80, 108, 2048, 40 << 20, 164 << 10, 2.039e12, 1.41e9),
    H100 := _gpu("H100", 90, 132, 2048, 50 << 20, 228 << 10, 3.35e12, 1.98e9),
    _gpu("B200", 100, 148, 2048, 126 << 20, 228 << 10, 8e12, 1.965e9),
    _gpu("L4", 89, 58, 1536, 48 << 20, 100 << 10, 0.3e12, 2.04e9),
    _gpu("RTX 4090", 89, 128, 1536, 72 << 20, 100 << 10, 1.008e12, 2.52e9),
)
# Every CPU is taken to have 16 cores with 1 MiB of L2 each, so that results do not depend on the number of threads.
CPU = Machine("CPU", 16, 1, 64, 16 << 20, 128 << 10, 264)


def named(name: str) -> Machine | None:
    """Return the GPU with this name, whatever its case and punctuation, or None."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text).lower()

    return next((gpu for gpu in GPUS if letters(gpu.name) == letters(name)), None)


@cache
def of_device(device: torch.device) -> Machine:
    """Describe a CUDA device from its properties. Triton's interpreter, on the CPU, gets the kernels of an H100."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return H100
    found = torch.cuda.get_device_properties(device)
    # The clocks are in kHz, and data moves on both edges of the memory's.
    bandwidth = 2e3 * found.memory_clock_rate * found.memory_bus_width / 8
    return _gpu(
        found.name,
        10 * found.major + found.minor,
        found.multi_processor_count,
        found.max_threads_per_multi_processor,
        found.L2_cache_size,
        found.shared_memory_per_multiprocessor,
        bandwidth,
        1e3 * found.clock_rate,
    )
