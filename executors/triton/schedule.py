"""Chooses the block sizes and the number of warps for a Triton kernel."""

from __future__ import annotations

from collections.abc import Iterable

from jitcore.executors.triton import product_schedule
from jitcore.executors.triton.blocks import (
    MAX_WARPS,
    Blocks,
    Extents,
    Schedule,
    blocks_in,
    loops_over_group,
    loops_over_row,
    power_of_two,
)
from jitcore.ir.sizes import Size, hint
from jitcore.kernel.description import Kernel, ProductSubKernel, SubKernel
from jitcore.kernel.iteration_space import GROUP_IN_ONE_BLOCK, ROW_IN_REGISTERS
from jitcore.kernel.machines import Machine

_MAX_PER_WARP = 512  # elements of a block; more would spill out of registers
_MAX_CANDIDATES = 6
# Each is a factor on the elements of a block, a factor on the warps, and the stages. The likeliest to win come first.
_WITHOUT_LOOPS = ((2, 1, 1), (0.5, 0.5, 1), (1, 0.5, 1), (0.5, 1, 1), (2, 2, 1), (1, 2, 1))
_WITH_LOOPS = ((1, 1, 3), (2, 2, 1), (1, 0.5, 3), (1, 0.5, 1), (0.5, 0.5, 3), (0.5, 1, 1), (1, 2, 1))
_MIN_BLOCK, _MIN_ROWS, _MIN_ROW = 256, 16, 64  # below these, symbolic sizes get no schedule of their own


def extents(kernel: Kernel, sizes: Iterable[tuple[int, int]]) -> Extents:
    """Return the extents to schedule for, given the values of each subkernel's `x.size` and `r.size`.

    Symbolic sizes are rounded to powers of two, so that a few schedules serve them all. `r` is rounded up, so that a
    row is never longer than its extent.
    """
    rounded = []
    for subkernel, (x, r) in zip(kernel.subkernels, sizes):
        if type(subkernel.x.size) is not int:
            x = max(power_of_two(x + 1) // 2, _MIN_BLOCK if r == 1 else _MIN_ROWS)
        if type(subkernel.r.size) is not int:
            r = max(power_of_two(r), _MIN_ROW)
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


def _blocks(subkernel: SubKernel, sizes: tuple[int, int], limit: int, machine: Machine) -> Blocks:
    """Return the block sizes for a subkernel with these extents, aiming at no more than `limit` elements."""
    if isinstance(subkernel, ProductSubKernel):
        return product_schedule.choose_blocks(subkernel, limit // _MAX_PER_WARP, machine)
    rows, extent = map(power_of_two, sizes)
    spread = power_of_two(sizes[0] // machine.processors + 1) // 2  # the largest block that fills the chip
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
        return Blocks(min(power_of_two(subkernel.group), max(1, 1024 // extent)), extent)
    if subkernel.group:
        return Blocks(power_of_two(subkernel.group), min(extent, 4096 // power_of_two(subkernel.group)))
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
    x, r = _blocks(*largest, MAX_WARPS * _MAX_PER_WARP, kernel.machine)
    warps = min(MAX_WARPS, max(1, min(4, x * r // 32), x * r // _per_warp(*largest, r, kernel.machine)))
    if isinstance(largest[0], ProductSubKernel):
        warps = product_schedule.choose_warps(largest[0])
    return Schedule(warps, tuple(_blocks(*pair, warps * _MAX_PER_WARP, kernel.machine) for pair in subkernels))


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
    if along_row and loops_over_row(subkernel, blocks, extent):
        return Blocks(blocks.x, max(1, int(blocks.r * factor)))
    return Blocks(max(1, int(blocks.x * factor)), blocks.r)


def _has_loop(subkernel: SubKernel, blocks: Blocks, sizes: tuple[int, int]) -> bool:
    return loops_over_group(subkernel, blocks) or loops_over_row(subkernel, blocks, sizes[1])


def alternatives(kernel: Kernel, schedule: Schedule, sizes: Extents) -> list[Schedule]:
    """Return other schedules that are worth timing. They differ in their blocks, their warps or their stages."""
    if kernel.has_products:
        return product_schedule.alternatives(kernel, schedule)
    found = {schedule: None}
    has_loops = any(map(_has_loop, kernel.subkernels, schedule.blocks, sizes))
    for factor, share, stages in _WITH_LOOPS if has_loops else _WITHOUT_LOOPS:
        # A block of columns grows across the rows, since it is contiguous that way.
        blocks = tuple(
            _scaled(subkernel, own, extent, factor, not subkernel.by_columns)
            for subkernel, own, (_, extent) in zip(kernel.subkernels, schedule.blocks, sizes)
        )
        warps = int(schedule.warps * share)
        if 1 <= warps <= 2 * MAX_WARPS and max(x * r for x, r in blocks) <= 2 * _MAX_PER_WARP * warps:
            found[Schedule(warps, blocks, stages)] = None
    return [*found][1:_MAX_CANDIDATES]
