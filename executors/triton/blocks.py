"""The terms in which the schedule of a Triton kernel is given."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir.sizes import Size
from jitcore.kernel.description import SubKernel

MAX_WARPS = 16  # that a heuristic chooses


class Blocks(NamedTuple):
    """The number of rows `x`, and of elements `r` in each row, that a program works on at a time."""

    x: int
    r: int


class Schedule(NamedTuple):
    """The warps in each program of a kernel, the block sizes of each subkernel, and the steps of a loop in flight."""

    warps: int
    blocks: tuple[Blocks, ...]
    stages: int = 1


Extents = tuple[tuple[int, int], ...]  # for each subkernel, the sizes of `x` and `r` that a schedule is made for


def power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()


def blocks_in(size: Size, block: int) -> Size:
    """Return how many blocks it takes to cover `size` elements."""
    return (size + block - 1) // block


def loops_over_row(subkernel: SubKernel, blocks: Blocks, length: int) -> bool:
    """Return whether a program takes a row of this length in several blocks."""
    return subkernel.reduces and blocks.r < length


def loops_over_group(subkernel: SubKernel, blocks: Blocks) -> bool:
    """Return whether a program takes its group of rows in several blocks."""
    return bool(subkernel.parts) or subkernel.group > blocks.x
