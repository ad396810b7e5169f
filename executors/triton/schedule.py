"""Chooses the block sizes and the number of warps for a Triton kernel."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from jitcore.ir.sizes import Size, hint
from jitcore.kernel.description import Kernel, ProductSubKernel, SubKernel
from jitcore.kernel.iteration_space import GROUP_IN_ONE_BLOCK, ROW_IN_REGISTERS
from jitcore.kernel.machines import Machine

_MAX_PER_WARP = 512  # elements of a block; more would spill out of registers
_MAX_WARPS = 16
_MAX_CANDIDATES = 6
_MIN_BLOCK, _MIN_ROWS, _MIN_ROW = 256, 16, 64  # below these, symbolic sizes get no schedule of their own

_PRODUCT_WARPS = 4
_ACCUMULATORS = 64  # in each thread of a product with one row
_DOT_SIDE, _DOT_ROWS, _DOT_RUN = 16, 8, 64  # the fewest columns or terms of a `tl.dot`, its fewest rows, and its terms
_STAGES = 3  # Triton's default for the steps of a loop with a `tl.dot` that are in flight at a time
_PIPELINE_SHARE = 0.75  # of shared memory; the rest is for moving blocks between threads


class Blocks(NamedTuple):
    """The number of rows `x`, and of elements `r` in each row, that a program works on at a time."""

    x: int
    r: int


class Schedule(NamedTuple):
    """The number of warps in each program of a kernel, and the block sizes of each subkernel."""

    warps: int
    blocks: tuple[Blocks, ...]


Extents = tuple[tuple[int, int], ...]  # for each subkernel, the sizes of `x` and `r` that a schedule is made for


def _power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()


def extents(kernel: Kernel, sizes: Iterable[tuple[int, int]]) -> Extents:
    """Return the extents to schedule for, given the values of each subkernel's `x.size` and `r.size`.

    Symbolic sizes are rounded to powers of two, so that a few schedules serve them all. `r` is rounded up, so that a
    row is never longer than its extent.
    """
    rounded = []
    for subkernel, (x, r) in zip(kernel.subkernels, sizes):
        if type(subkernel.x.size) is not int:
            x = max(_power_of_two(x + 1) // 2, _MIN_BLOCK if r == 1 else _MIN_ROWS)
        if type(subkernel.r.size) is not int:
            r = max(_power_of_two(r), _MIN_ROW)
        rounded.append((x, r))
    return tuple(rounded)


def recorded_extents(kernel: Kernel) -> Extents:
    return extents(kernel, [(hint(subkernel.x.size), hint(subkernel.r.size)) for subkernel in kernel.subkernels])


def _tile_side(subkernel: SubKernel, limit: int, machine: Machine) -> int:
    """Return the side of a square tile of at most `limit` elements.

    A transposed tile passes through shared memory, which has to hold the tiles of all the resident programs.
    """
    widest = max((load.dtype.itemsize for load in subkernel.loads), default=1)
    side = 64 if 64 * 64 * widest * (machine.resident + 1) <= machine.shared else 32
    return side if side * side <= limit else 16


def product_rows(subkernel: ProductSubKernel) -> int:
    """Return the rows in a block of a product. If there are several, it uses `tl.dot`."""
    return 1 if subkernel.row.size == 1 else max(_DOT_ROWS, _power_of_two(hint(subkernel.row.size)))


def product_run(subkernel: ProductSubKernel) -> int:
    """Return how many consecutive terms of a product one thread takes, or one warp if it uses `tl.dot`."""
    is_wide = any(dot.value.itemsize > 2 for dot in subkernel.dots)
    if subkernel.row.size != 1:
        return _DOT_SIDE if is_wide else _DOT_RUN
    return 1 if subkernel.by_columns else 4 if is_wide else 8


def _product_blocks(subkernel: ProductSubKernel, warps: int, machine: Machine) -> Blocks:
    """Return the columns and the terms in a block of a product.

    More columns share the work on the left operand, and fewer give more programs.
    """
    columns, depth = _power_of_two(hint(subkernel.x.size)), _power_of_two(hint(subkernel.r.size))
    results, run, threads = hint(subkernel.batch.size * subkernel.x.size), product_run(subkernel), 32 * warps
    spread = _power_of_two(results // machine.processors + 1) // 2  # the widest block that fills the chip
    if subkernel.row.size != 1:
        width = 2 * _DOT_SIDE if spread > 2 * _DOT_SIDE and len(subkernel.dots) == 1 else _DOT_SIDE
        return Blocks(width, max(_DOT_SIDE, min(depth, warps * run)))
    elements = threads * _ACCUMULATORS // _power_of_two(len(subkernel.dots))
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


def _blocks(subkernel: SubKernel, sizes: tuple[int, int], limit: int, machine: Machine) -> Blocks:
    """Return the block sizes for a subkernel with these extents, aiming at no more than `limit` elements."""
    if isinstance(subkernel, ProductSubKernel):
        return _product_blocks(subkernel, min(limit // _MAX_PER_WARP, 2 * _PRODUCT_WARPS), machine)
    rows, extent = map(_power_of_two, sizes)
    spread = _power_of_two(sizes[0] // machine.processors + 1) // 2  # the largest block that fills the chip
    # Each tensor that runs along the row takes registers.
    row_loads = sum(subkernel.r in subkernel.depends[load] for load in subkernel.loads)
    fits = extent <= limit and extent * max(row_loads, 2) <= 2 * ROW_IN_REGISTERS
    if extent == 1:
        return Blocks(min(rows, 1024, limit, max(256, spread)), 1)
    if not subkernel.reduces:
        side = _tile_side(subkernel, limit, machine)
        return Blocks(min(rows, side), min(extent, side))
    if subkernel.parts:
        return Blocks(max(1, 1024 // extent), extent)
    if subkernel.group > GROUP_IN_ONE_BLOCK or (subkernel.group and fits and extent * subkernel.group > 4096):
        return Blocks(min(_power_of_two(subkernel.group), max(1, 1024 // extent)), extent)
    if subkernel.group:
        return Blocks(_power_of_two(subkernel.group), min(extent, 4096 // _power_of_two(subkernel.group)))
    if subkernel.by_columns:
        x_block = min(rows, 128, max(16, spread))
        return Blocks(x_block, min(extent, min(limit, 2048) // x_block))
    r_block = extent if fits else min(extent, 2048, limit)
    return Blocks(min(rows, max(1, 256 // r_block, min(spread, min(limit, 2048) // r_block))), r_block)


def _per_warp(subkernel: SubKernel, sizes: tuple[int, int], block: int, machine: Machine) -> int:
    """Return how many elements of a block each warp should take, if a row is taken in blocks of `block` elements.

    A thread pays for each reduction across threads, however few elements it has. So it takes more of a row that is in
    registers, as long as there are programs enough to fill the chip.
    """
    in_registers = subkernel.reduces and not subkernel.group and not subkernel.by_columns and block >= sizes[1]
    fills_chip = sizes[0] >= machine.processors * machine.resident
    return _MAX_PER_WARP if in_registers and fills_chip else _MAX_PER_WARP // 2


def choose(kernel: Kernel, sizes: Extents = ()) -> Schedule:
    """Return a kernel's schedule. The largest subkernel sets the number of warps, which all the others share."""
    subkernels = list(zip(kernel.subkernels, sizes or recorded_extents(kernel)))
    largest = max(subkernels, key=lambda pair: pair[1][0] * pair[1][1])
    x, r = _blocks(*largest, _MAX_WARPS * _MAX_PER_WARP, kernel.machine)
    warps = min(_MAX_WARPS, max(1, min(4, x * r // 32), x * r // _per_warp(*largest, r, kernel.machine)))
    if isinstance(largest[0], ProductSubKernel):
        warps = _PRODUCT_WARPS * (2 if largest[0].by_columns and largest[0].row.size == 1 else 1)
    return Schedule(warps, tuple(_blocks(*pair, warps * _MAX_PER_WARP, kernel.machine) for pair in subkernels))


def blocks_in(size: Size, block: int) -> Size:
    """Return how many blocks it takes to cover `size` elements."""
    return (size + block - 1) // block


def programs(subkernel: SubKernel, blocks: Blocks) -> Size:
    """Return how many programs of the grid a subkernel takes."""
    if isinstance(subkernel, ProductSubKernel):
        return subkernel.batch.size * blocks_in(subkernel.x.size, blocks.x)
    if subkernel.group:
        return subkernel.parts or subkernel.x.size // subkernel.group
    return blocks_in(subkernel.x.size, blocks.x) * (1 if subkernel.reduces else blocks_in(subkernel.r.size, blocks.r))


def _scaled(subkernel: SubKernel, blocks: Blocks, extent: int, factor: float, along_row: bool) -> Blocks:
    """Return blocks with `factor` times the elements, if the subkernel allows that."""
    if subkernel.group:
        return blocks
    if along_row and subkernel.reduces and blocks.r < extent:
        return Blocks(blocks.x, max(1, int(blocks.r * factor)))
    return Blocks(max(1, int(blocks.x * factor)), blocks.r)


def _product_alternatives(kernel: Kernel, schedule: Schedule) -> list[Schedule]:
    """Return schedules whose products have other numbers of columns, or more warps that each take their own terms."""

    def scaled(subkernel: SubKernel, blocks: Blocks, columns: float, share: int) -> Blocks:
        if not isinstance(subkernel, ProductSubKernel):
            return blocks
        return Blocks(max(1 if subkernel.row.size == 1 else _DOT_SIDE, int(blocks.x * columns)), blocks.r * share)

    found = {schedule: None}
    for columns, share in ((0.5, 1), (0.25, 1), (2, 1), (1, 2), (0.5, 2)):
        blocks = tuple(scaled(*pair, columns, share) for pair in zip(kernel.subkernels, schedule.blocks))
        found[Schedule(min(schedule.warps * share, _MAX_WARPS), blocks)] = None
    return [*found][1:]


def alternatives(kernel: Kernel, schedule: Schedule, sizes: Extents) -> list[Schedule]:
    """Return other schedules that are worth timing. They have larger or smaller blocks, or more or fewer warps."""
    if kernel.has_products:
        return _product_alternatives(kernel, schedule)
    found = {schedule: None}
    for factor, share in ((2, 1), (2, 2), (0.5, 1), (0.5, 0.5), (1, 0.5), (1, 2)):
        # A block of columns grows across the rows, since it is contiguous that way.
        blocks = tuple(
            _scaled(subkernel, own, extent, factor, not subkernel.by_columns)
            for subkernel, own, (_, extent) in zip(kernel.subkernels, schedule.blocks, sizes)
        )
        warps = int(schedule.warps * share)
        if 1 <= warps <= 2 * _MAX_WARPS and max(x * r for x, r in blocks) <= 2 * _MAX_PER_WARP * warps:
            found[Schedule(warps, blocks)] = None
    return [*found][1:_MAX_CANDIDATES]
