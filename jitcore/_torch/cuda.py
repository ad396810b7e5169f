"""The private CUDA functions that launches and CUDA graphs use. Tests without a GPU replace them with stand-ins."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

C: Any = torch._C

# This allocates on the current device, without the dispatcher, in less than half the time of `torch.empty_strided`.
empty_strided = C._dynamo.guards._empty_strided_cuda
on_device: Any = torch.cuda.device


def current_device() -> int | None:
    return C._cuda_getDevice()


def current_stream(index: int | None) -> int:
    """Return the handle of a device's current stream."""
    return C._cuda_getCurrentRawStream(index)


def spin(cycles: int) -> None:
    """Keep the current stream busy for this many cycles of the GPU's clock."""
    C._cuda_sleep(cycles)


def abandon_pool(index: int | None, pool: tuple[int, int]) -> None:
    """Stop routing allocations to a graph's memory pool and release it, which `capture_end` omits if it raises."""
    for step in (C._cuda_endAllocateToPool, C._cuda_releasePool):
        with suppress(RuntimeError):  # some versions have done the first step already
            step(index, pool)
