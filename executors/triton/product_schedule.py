"""Chooses the block sizes, the warps and the pipeline for matrix products with few rows."""

from __future__ import annotations

from math import prod

from jitcore.executors.triton.blocks import MAX_WARPS, Blocks, Schedule, power_of_two
from jitcore.ir.sizes import hint
from jitcore.kernel.description import Kernel, ProductSubKernel, SubKernel
from jitcore.kernel.machines import Machine

_WARPS = 4
_ACCUMULATORS = 64  # in each thread of a product with one row
_DOT_SIDE, _DOT_ROWS, _DOT_RUN = 16, 8, 64  # the fewest columns or terms of a `tl.dot`, its fewest rows, and its terms
_STAGES = 3  # Triton's default for the steps of a loop with a `tl.dot` that are in flight at a time
_PIPELINE_SHARE = 0.75  # of shared memory; the rest is for moving blocks between threads


def product_rows(subkernel: ProductSubKernel) -> int:
    """Return the rows in a block of a product. If there are several, it uses `tl.dot`."""
    return 1 if subkernel.row.size == 1 else max(_DOT_ROWS, power_of_two(hint(subkernel.row.size)))


def product_run(subkernel: ProductSubKernel) -> int:
    """Return how many consecutive terms of a product one thread takes, or one warp if it uses `tl.dot`."""
    is_wide = any(dot.value.itemsize > 2 for dot in subkernel.dots)
    if subkernel.row.size != 1:
        return _DOT_SIDE if is_wide else _DOT_RUN
    return 1 if subkernel.by_columns else 4 if is_wide else 8


def choose_warps(subkernel: ProductSubKernel) -> int:
    return _WARPS * (2 if subkernel.by_columns and subkernel.row.size == 1 else 1)


def choose_blocks(subkernel: ProductSubKernel, warps: int, machine: Machine) -> Blocks:
    """Return the columns and the terms in a block of a product.

    More columns share the work on the left operand, and fewer give more programs.
    """
    warps = min(warps, 2 * _WARPS)
    columns, depth = power_of_two(hint(subkernel.x.size)), power_of_two(hint(subkernel.r.size))
    results, run, threads = hint(subkernel.batch.size * subkernel.x.size), product_run(subkernel), 32 * warps
    spread = power_of_two(results // machine.processors + 1) // 2  # the widest block that fills the chip
    if subkernel.row.size != 1:
        width = 2 * _DOT_SIDE if spread > 2 * _DOT_SIDE and len(subkernel.dots) == 1 else _DOT_SIDE
        # On a GPU, Triton 3.6 gave wrong sums for a `tl.dot` of 16 terms whose weights were unpacked from bytes.
        return Blocks(width, max(run, min(depth, warps * run)))
    elements = threads * _ACCUMULATORS // power_of_two(len(subkernel.dots))
    if subkernel.by_columns:
        width = min(columns, 128, max(32, spread // 2))
        return Blocks(width, min(depth, elements // 2 // width))
    terms = min(depth, threads * run)
    return Blocks(min(columns, elements // terms, max(1, spread, threads * run // terms)), terms)


def _bytes_of_a_step(subkernel: ProductSubKernel, blocks: Blocks) -> float:
    """Return the bytes that a program of a product loads for each block of terms."""
    sides = {subkernel.batch: 1, subkernel.row: product_rows(subkernel), subkernel.x: blocks.x, subkernel.r: blocks.r}
    total = 0.0
    for load in subkernel.loads:
        if subkernel.r in (variables := subkernel.depends[load]):
            # Neighbours may share an element, as they do a scale or a packed byte.
            points = prod(hint(variable.size) for variable in variables)
            density = 1 if load.index.is_indirect else min(1, load.index.distinct() / points)
            total += density * prod(sides[variable] for variable in variables) * load.dtype.itemsize
    return total


def pipeline_options(kernel: Kernel, schedule: Schedule) -> dict[str, int]:
    """Return the option that shortens Triton's pipeline, if the blocks that it loads ahead overflow shared memory."""
    pairs = zip(kernel.subkernels, schedule.blocks)
    steps = (_bytes_of_a_step(s, blocks) for s, blocks in pairs if isinstance(s, ProductSubKernel) and s.row.size != 1)
    room, largest = _PIPELINE_SHARE * kernel.machine.shared, max(steps, default=0)
    return {"num_stages": 1 + int(room / largest)} if (_STAGES - 1) * largest > room else {}


def alternatives(kernel: Kernel, schedule: Schedule) -> list[Schedule]:
    """Return schedules whose products have other numbers of columns, or more warps that each take their own terms."""

    def scaled(subkernel: SubKernel, blocks: Blocks, columns: float, share: int) -> Blocks:
        if not isinstance(subkernel, ProductSubKernel):
            return blocks
        return Blocks(max(1 if subkernel.row.size == 1 else _DOT_SIDE, int(blocks.x * columns)), blocks.r * share)

    found = {schedule: None}
    for columns, share in ((0.5, 1), (0.25, 1), (2, 1), (1, 2), (0.5, 2)):
        blocks = tuple(scaled(*pair, columns, share) for pair in zip(kernel.subkernels, schedule.blocks))
        found[Schedule(min(schedule.warps * share, MAX_WARPS), blocks)] = None
    return [*found][1:]
