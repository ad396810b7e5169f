"""Philox 4x32-10, bit for bit as kernels compute it, so that any executor can redraw what another drew."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

from jitcore import _torch

_WORD = 0xFFFFFFFF
MULTIPLIERS, KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_RESERVING = threading.Lock()


def bits(seed: Tensor | int, counters: Tensor) -> Tensor:
    """The first 32-bit word for each int64 counter."""
    a, b, c, d = counters & _WORD, counters >> 32, torch.zeros_like(counters), torch.zeros_like(counters)
    for step in range(10):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]  # these wrap, and keep all 64 bits
        keys = [(key + step * increment) & _WORD for key, increment in zip((seed, seed >> 32), KEY_STEPS)]
        a, b, c, d = (
            (second >> 32 & _WORD) ^ b ^ keys[0],
            second & _WORD,
            (first >> 32 & _WORD) ^ d ^ keys[1],
            first & _WORD,
        )
    return a


def draw_seed(device: torch.device) -> Tensor:
    """Advance the device's generator and make a key of its state, without a launch."""
    if device.type == "cuda":
        if _torch.is_capturing():
            raise RuntimeError(
                "fast_random=True cannot be captured in a CUDA graph: its seed is drawn on the host, so that every "
                "replay would repeat the same numbers; use fast_random=False, or add cuda_graphs=True"
            )
        generator = _torch.sharing_state(torch.cuda.default_generators[device.index])
        with _RESERVING:
            offset = generator.get_offset()
            generator.set_offset(offset + 4)
        key = (generator.initial_seed() * 0x9E3779B97F4A7C15 + offset * 0xBF58476D1CE4E5B9) >> 1
    else:
        key = int(torch.randint(1 << 62, (), device="cpu"))
    # Odd and large: Triton compiles a kernel anew for integers that are small or multiples of 16.
    return torch.tensor(key % (1 << 62) | 1 << 62 | 1, device="cpu")


def draw_device_seed(device: torch.device) -> Tensor:
    """Draw a key with a launch of torch's, which a CUDA graph can capture."""
    return torch.randint(1 << 62, (1,), device=device)
