"""Plans a decode step of transformers' Llama for an H100, with a static cache and sampling. It needs no GPU.

A layer's figures are the difference between a model with three layers and one with two, and library calls count too.
The floor is the time that it takes to read the layer's weights and its cache once.
"""

from __future__ import annotations

from benchmarks import fake_h100  # noqa: F401  isort: skip  (must precede torch)

import sys
from collections import Counter
from collections.abc import Iterator

from torch import Tensor

import jitcore
from benchmarks import count, decode, instructions

BATCHES, MOST_LAUNCHES = (1, 4), 8


def _plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from _plain_tensors(getattr(tensor, name))


def floor_us(weights: str, batch: int) -> float:
    """Return the time in which a layer's weights and cache can be read."""
    model, cache, _ = decode.fake_llama(weights, 1, batch)
    layer, cached = model.model.layers[0], cache.layers[0]
    tensors = (*layer.parameters(), *layer.buffers(), cached.keys, cached.values)
    return sum(plain.nbytes for tensor in tensors for plain in _plain_tensors(tensor)) / instructions.BYTES_PER_US


def _modelled_us(steps: list[jitcore.Step], others: list[jitcore.Step]) -> float:
    """Return the time of the steps that `others` lack. Kernels that both have need not be built."""

    def key(step: jitcore.Step) -> tuple[str, int, int]:
        return step.source, step.bytes_read, step.bytes_written

    surplus, examples = Counter(map(key, steps)) - Counter(map(key, others)), {key(step): step for step in steps}
    return sum(times * count.modelled_us(examples[found]) for found, times in surplus.items())


def main(kinds: list[str]) -> int:
    print("| Weights | Sequences | Launches a layer | Other launches | Modelled µs a layer | Over the floor |")
    print("| --- |" + " --: |" * 5)
    most = 0
    for weights in kinds or decode.available_weights():
        for batch in BATCHES:
            two, three = (decode.plan_llama(weights, layers, batch).forward for layers in (2, 3))
            launches, time = len(three) - len(two), _modelled_us(three, two) - _modelled_us(two, three)
            times = f"{time:.0f} | {time / floor_us(weights, batch):.2f}"
            print(f"| {weights} | {batch} | {launches} | {len(two) - 2 * launches} | {times} |", flush=True)
            most = max(most, launches)
    print(f"planned, a decode step: at most {most} launches a layer (aim {MOST_LAUNCHES})")
    return int(most > MOST_LAUNCHES)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
