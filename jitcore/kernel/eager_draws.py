"""Says which Philox number eager's CUDA kernels give to each element, and checks that against the device.

Those kernels (`Dropout.cu` and `DistributionTemplates.h` in ATen) run a grid of as many threads as the GPU holds at
once. Each thread has a stream of its own, and takes one vector of elements in each step through the tensor. A smaller
tensor gets a smaller grid, which makes no difference, since it then has a thread for each element.

None of this is promised by torch, and some of it has changed between versions. So a rule is used only after eager has
been seen to follow it on the user's device. That check draws from a generator of its own.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch import devices
from jitcore.ir import layout, philox
from jitcore.ir.sizes import Size
from jitcore.kernel.machines import Machine

VECTOR_BYTES = 16  # of the widest load of eager's dropout
_ROWS, _SAMPLING = 3, 61  # the check draws a matrix with this many rows, and compares every so many columns
_SEED, _OFFSET = 0xC0FFEE0123456789, (1 << 34) - 4  # the counter passes 32 bits during the check
log = logging.getLogger(__name__)


class Draw(NamedTuple):
    """All that decides how eager draws the numbers for one op, apart from the size of the tensor."""

    is_dropout: bool  # and otherwise the op fills a tensor, as `rand` and `bernoulli_` do
    dtype: torch.dtype
    is_dense: bool = True
    divisor: int = 1  # the longest vector that divides the number of elements
    alignment: int = 1  # the longest vector that divides the offset of the first element

    @property
    def vector(self) -> int:
        return min(self.divisor, self.alignment) if self.is_dense else 1

    @property
    def in_memory_order(self) -> bool:
        """Return whether elements are numbered as they lie in memory, and not as in a contiguous tensor."""
        return self.vector > 1 or not self.is_dropout


class Rule(NamedTuple):
    """A pattern of drawing, and the multiple to which eager rounds up the numbers that it reserves for a thread."""

    pattern: philox.Pattern
    rounding: int

    def reserved(self, numel: Size) -> Size:
        """Return by how much a draw of `numel` elements moves the generator's offset."""
        step = self.pattern[0] * self.rounding
        return (numel + step - 1) // step * self.rounding


def candidates(draw: Draw, machine: Machine) -> Iterator[Rule]:
    """Yield the rules that versions of torch are known to follow."""
    threads, vector = machine.processors * machine.threads, draw.vector
    yield Rule((threads, vector, 2 if vector == 2 else 4), 4)
    if vector in (2, 8):  # later versions use every word, and reserve whole vectors
        yield Rule((threads, vector, 4), max(vector, 4))


def _own_generator(device: torch.device) -> torch.Generator:
    generator = philox.default_generator(device)
    assert generator is not None
    return generator.clone_state().manual_seed(_SEED).set_offset(_OFFSET)


def _eager(draw: Draw, columns: int, device: torch.device) -> tuple[Tensor, int]:
    """Have eager draw for a transposed matrix. Return which numbers were below one half, and how many it reserved."""
    generator, gap = _own_generator(device), 1 if draw.is_dense else 2
    memory = torch.zeros(draw.alignment + _ROWS * columns * gap, dtype=draw.dtype, device=device)
    x = memory.as_strided((_ROWS, columns), (gap, _ROWS * gap), draw.alignment)
    mask = devices.dropout_mask(x, 0.5, generator) if draw.is_dropout else x.bernoulli_(generator=generator)
    return mask[:, ::_SAMPLING] != 0, generator.get_offset() - _OFFSET


def _is_followed(rule: Rule, draw: Draw, at_least: int, device: torch.device) -> bool:
    """Return whether eager follows a rule for a tensor that has a little over `at_least` elements."""
    columns = draw.divisor * (at_least // (_ROWS * draw.divisor) + 1 | 1)
    mask, reserved = _eager(draw, columns, device)
    steps = (1, _ROWS) if draw.in_memory_order else layout.contiguous_strides((_ROWS, columns))
    row, column = torch.arange(_ROWS, device=device)[:, None], torch.arange(0, columns, _SAMPLING, device=device)
    expected = philox.uniform(philox.signed(_SEED), _OFFSET, row * steps[0] + column * steps[1], rule.pattern) < 0.5
    return reserved == rule.reserved(_ROWS * columns) and torch.equal(mask, expected)


@cache
def _checked(draw: Draw, machine: Machine, device: torch.device) -> Rule | None:
    grid = machine.processors * machine.threads
    sizes = grid // 3, grid * 2 * max(draw.vector, 4)  # within one grid, and into a third call of each thread
    with _torch.without_modes():
        for rule in candidates(draw, machine):
            if all(_is_followed(rule, draw, size, device) for size in sizes):
                return rule
    log.info("torch draws the numbers for %s, since it follows no known rule on %s", draw, device)
    return None


def checked_rule(draw: Draw, machine: Machine, device: torch.device) -> Rule | None:
    """Return the rule that eager has been seen to follow on a device, or None if torch has to draw the numbers."""
    if philox.default_generator(device) is None:
        return None
    try:
        return _checked(draw, machine, device)
    except (RuntimeError, AttributeError) as error:  # such as a lack of memory, so the answer is not kept
        log.info("torch draws the numbers for %s, since checking its rule failed: %s", draw, error)
        return None
