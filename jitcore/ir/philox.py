"""The random numbers of `fast_random`: Philox 4x32-10, and the seeds that it takes.

This matches generated kernels bit for bit, so any executor can draw again the numbers that another one drew.
Torch's own Philox ops cannot serve here: they give finished floats, not the bits for a given counter.
"""

from __future__ import annotations

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._process import new_lock

_WORD = 0xFFFFFFFF
MULTIPLIERS, KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_OFFSET_LOCK = new_lock()  # keeps two threads from reading the same offset of a generator


def bits(seed: Tensor | int, counters: Tensor) -> Tensor:
    """Return the first of the four 32-bit words that Philox gives for each int64 counter."""
    a, b, c, d = counters & _WORD, counters >> 32, torch.zeros_like(counters), torch.zeros_like(counters)
    for step in range(10):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]  # these overflow int64, but keep all 64 bits
        keys = [(key + step * increment) & _WORD for key, increment in zip((seed, seed >> 32), KEY_STEPS)]
        a, b, c, d = (
            (second >> 32 & _WORD) ^ b ^ keys[0],
            second & _WORD,
            (first >> 32 & _WORD) ^ d ^ keys[1],
            first & _WORD,
        )
    return a


def draw_seed(device: torch.device) -> Tensor:
    """Advance the device's generator without launching a kernel, and return a seed as a scalar tensor on the host."""
    if device.type == "cuda":
        if _torch.is_capturing():
            raise RuntimeError(
                "fast_random=True cannot be captured in a CUDA graph: its seed is drawn on the host, so that every "
                "replay would repeat the same numbers; use fast_random=False, or add cuda_graphs=True"
            )
        generator = _torch.generator_alias(torch.cuda.default_generators[device.index])
        with _OFFSET_LOCK:
            offset = generator.get_offset()
            generator.set_offset(offset + 4)
        key = (generator.initial_seed() * 0x9E3779B97F4A7C15 + offset * 0xBF58476D1CE4E5B9) >> 1
    else:
        key = int(torch.randint(1 << 62, (), device="cpu"))
    # The seed is made odd and large, because Triton recompiles a kernel for integers that are small or multiples of 16.
    return torch.tensor(key % (1 << 62) | 1 << 62 | 1, device="cpu")


def draw_device_seed(device: torch.device) -> Tensor:
    """Draw a seed on the device with one of torch's own kernels, which a CUDA graph can capture."""
    return torch.randint(1 << 62, (1,), device=device)
