"""Philox 4x32-10 as cuRAND uses it, and the functions that give a kernel its seed and offset.

This matches generated kernels bit for bit, so any executor can draw again the numbers that another one drew.
Torch's own Philox ops cannot serve here: they give finished floats, not the bits for a given counter.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._process import new_lock

_WORD = 0xFFFFFFFF
MULTIPLIERS, KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_OFFSET_LOCK = new_lock()  # keeps two threads from reading the same offset of a generator

# How the elements of a tensor are dealt out to Philox: `(threads, vector, words)`. Each of the threads has a stream of
# its own, and they take `vector` consecutive elements in turn. A thread uses `words` of the four words of each call.
Pattern = tuple[int, int, int]
CONSECUTIVE: Pattern = (1, 1, 4)  # the pattern of `fast_random`, in which one call serves four neighbours


def uniform(seed: Any, offset: Any, positions: Tensor, pattern: Pattern) -> Tensor:
    """Return the float32 in (0, 1] for the element at each of these int64 positions."""
    threads, vector, words = pattern
    ordinal = positions // (vector * threads) * vector + positions % vector  # among the elements of its thread
    call = (offset >> 2 & (1 << 62) - 1) + ordinal // words
    a, b, c, d = call & _WORD, call >> 32, positions // vector % threads, torch.zeros_like(call)
    for step in range(10):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]  # these overflow int64, but keep all 64 bits
        keys = [(key + step * increment) & _WORD for key, increment in zip((seed, seed >> 32), KEY_STEPS)]
        a, b, c, d = (
            (second >> 32 & _WORD) ^ b ^ keys[0],
            second & _WORD,
            (first >> 32 & _WORD) ^ d ^ keys[1],
            first & _WORD,
        )
    word = ordinal % words
    return torch.where(word < 2, a.where(word == 0, b), c.where(word == 2, d)).float() * 2.0**-32 + 2.0**-33


def device_generator(device: torch.device) -> torch.Generator:
    return _torch.generator_alias(torch.cuda.default_generators[device.index])


def default_generator(device: torch.device) -> torch.Generator | None:
    """Return the generator that eager draws from on a device, or None if that generator does not use Philox."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return device_generator(device)


def signed(number: int) -> int:
    """Return the int64 that has the bits of an unsigned 64-bit number."""
    return number - (number >> 63 << 64)


def _advance(generator: torch.Generator, count: int) -> tuple[int, int]:
    """Move a generator's offset on by `count`, and return its seed and the offset that it had."""
    with _OFFSET_LOCK:
        generator.set_offset(((offset := generator.get_offset()) + count) % (1 << 64))
        return signed(generator.initial_seed()), signed(offset)


@lru_cache(maxsize=8)
def _on_host(seed: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.scalar_tensor(seed, dtype=torch.int64, device="cpu")


def reserve(device: torch.device, count: int) -> tuple[Tensor, Tensor]:
    """Take `count` numbers of each stream from a device's generator, as the launch of a random op does.

    Return the seed and the offset as scalars on the host. An eager op on another thread could draw between the reading
    and the setting of the offset, so `runtime/reserving.py` first makes sure that there is no such thread.
    """
    generator = default_generator(device)
    assert generator is not None
    seed, offset = _advance(generator, count)
    return _on_host(seed), torch.scalar_tensor(offset, dtype=torch.int64, device="cpu")


def reserve_on_device(device: torch.device, count: int) -> tuple[Tensor, ...]:
    """Do as `reserve` does, and return tensors on the device, from which a CUDA graph can load them."""
    generator = default_generator(device)
    assert generator is not None
    return tuple(torch.full((1,), number, dtype=torch.int64, device=device) for number in _advance(generator, count))


def draw_seed(device: torch.device) -> Tensor:
    """Advance the device's generator without launching a kernel, and return a seed as a scalar tensor on the host."""
    if (generator := default_generator(device)) is None:
        return torch.randint(1 << 62, (), device="cpu")
    if _torch.is_capturing():
        raise RuntimeError(
            "fast_random=True cannot be captured in a CUDA graph: its seed is drawn on the host, so that every "
            "replay would repeat the same numbers; use fast_random=False, or add cuda_graphs=True"
        )
    seed, offset = _advance(generator, 4)
    key = (seed * 0x9E3779B97F4A7C15 + offset * 0xBF58476D1CE4E5B9) >> 1
    return torch.scalar_tensor(key % (1 << 62), dtype=torch.int64, device="cpu")


def draw_device_seed(device: torch.device) -> Tensor:
    """Draw a seed on the device with one of torch's own kernels, which a CUDA graph can capture."""
    return torch.randint(1 << 62, (1,), device=device)
