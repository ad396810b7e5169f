"""Decides whether a reduction is done in two steps, and in how many parts.

One program reduces each row, so a large reduction with few results would leave most of a GPU idle. Such a reduction
first reduces parts of each row in parallel, and then reduces the partial results. The sum of a [4096, 1024] matrix, for
example, becomes 4096 sums of 1024 elements and then one sum of 4096.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitcore.ir import layout
from jitcore.ir.layout import Shape
from jitcore.kernel.iteration_space import ROW_IN_REGISTERS
from jitcore.kernel.machines import Machine

# A reduction runs along memory if it reduces the operand's contiguous dimension, and otherwise across memory.
_ALONG, _ACROSS = "along memory", "across memory"
_SPLIT_ABOVE = 1 << 16  # a reduction of no more elements than this is never split
_SPLIT_WHOLE_ROWS_ABOVE = 1 << 21  # the same limit where the rows are used again, since a split has them read twice
PARTS = 256  # the number of parts to aim for across memory; along memory it is four times this
_LONG_ROW = 512  # a contiguous run of this many elements is worth a part of its own
_LEAST_ROW, _WORTH_A_STEP = 256, 1 << 22  # in elements
_RESULTS_OF_A_PROGRAM = {_ALONG: 1, _ACROSS: 32}
_LEAST_PART = {_ALONG: 4096, _ACROSS: 4}  # in elements


class Split(NamedTuple):
    """How the dimensions of a reduction are shared between its two steps."""

    inner: list[int]  # the dimensions for the first step, outermost first
    outer: list[int]  # the dimensions for the second step
    parts: int  # `inner[0]` should also be divided into about this many parts, which the second step reduces


def plan_split(
    shape: Sequence[int], strides: Sequence[int], dims: Sequence[int], machine: Machine, *, whole_rows: bool
) -> Split | None:
    """Return how to reduce `dims` of a tensor in two steps, or None if one step is better.

    Each part is a run of memory, so that a kernel over the rows can also make the first step of a column sum.
    `whole_rows` says that the operand is used again with the result, which makes a split less worthwhile.
    """
    numel, row_length = math.prod(shape), math.prod(shape[dim] for dim in dims)
    if not dims or numel <= (_SPLIT_WHOLE_ROWS_ABOVE if whole_rows else _SPLIT_ABOVE):
        return None
    innermost = min((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: strides[dim] or math.inf)
    direction = _ALONG if innermost in dims else _ACROSS
    results = numel // row_length
    # A kernel along the rows makes a sum down the columns too, with one program for each sample of each part.
    run = shape[innermost]
    samples = results // run if direction == _ACROSS and _LEAST_ROW <= run <= ROW_IN_REGISTERS and not whole_rows else 0
    has_few_samples = 0 < samples < machine.processors and numel >= _WORTH_A_STEP
    if (
        results * (4 if whole_rows else 1) >= machine.enough_programs * _RESULTS_OF_A_PROGRAM[direction]
        and not has_few_samples
    ):
        return None
    parts = _wanted_parts(row_length, run, direction)
    if has_few_samples:
        parts = min(parts, -(-PARTS // samples))
    inner, outer = sorted(dims, key=lambda dim: -strides[dim]), []
    while len(inner) > 1 and shape[inner[0]] <= parts:
        parts //= shape[inner[0]]
        outer.append(inner.pop(0))
    return Split(inner, outer, parts)


def sums_columns(shape: Shape, strides: Shape, dims: Sequence[int]) -> bool:
    """Return whether a reduction is over all of a tensor's contiguous rows, each of which fits in registers."""
    is_row = bool(shape) and type(shape[-1]) is int and _LEAST_ROW <= shape[-1] <= ROW_IN_REGISTERS
    leading = [dim for dim, size in enumerate(shape[:-1]) if size != 1]
    return is_row and sorted(dims) == leading and layout.equivalent(shape, strides, layout.contiguous_strides(shape))


def _wanted_parts(row_length: int, run_length: int, direction: str) -> int:
    """Return how many parts to make of `row_length` reduced elements. `run_length` is the contiguous size."""
    runs = row_length // run_length
    if direction == _ALONG and run_length >= _LONG_ROW and PARTS <= runs <= _SPLIT_ABOVE:
        return runs  # the kernel that computes the operand has the same rows, so the first step can be fused with it
    return min(4 * PARTS if direction == _ALONG else PARTS, row_length // _LEAST_PART[direction])
