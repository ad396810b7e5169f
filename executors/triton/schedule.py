"""Block sizes and warps for a kernel."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.executors.kernel import Kernel

_MULTIPROCESSORS = 132  # an H100's
_ROW_IN_REGISTERS = 8192


class Schedule(NamedTuple):
    x_block: int
    r_block: int
    warps: int
    looped: bool  # a row does not fit in one block, so each round of reductions loops over it


def _power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def _reduces_columns(kernel: Kernel) -> bool:
    """Whether memory is contiguous along x rather than r, for the largest load."""
    widest = max(kernel.loads, key=lambda load: load.index.distinct(), default=None)
    terms = widest.index.terms if widest else ()
    return bool(terms) and min(terms, key=lambda term: term[1])[0].base == kernel.x


def choose(kernel: Kernel) -> Schedule:
    rows, extent = _power_of_two(kernel.x.size), _power_of_two(kernel.r.size)
    spread = _power_of_two(kernel.x.size // _MULTIPROCESSORS + 1) // 2  # the largest block that fills the chip
    if extent == 1:
        x_block, r_block = min(rows, 1024, max(256, spread)), 1
    elif _reduces_columns(kernel):
        x_block = min(rows, 128, max(32, spread))
        r_block = min(extent, 2048 // x_block)
    else:
        # Each tensor that runs along the row takes registers.
        streams = sum(load in kernel.varying for load in kernel.loads)
        r_block = extent if extent * max(streams, 2) <= 2 * _ROW_IN_REGISTERS else min(extent, 2048)
        x_block = min(rows, max(1, 256 // r_block, min(spread, 2048 // r_block)))
    warps = min(16, max(1, min(4, x_block * r_block // 32), x_block * r_block // 256))
    return Schedule(x_block, r_block, warps, r_block < extent)
