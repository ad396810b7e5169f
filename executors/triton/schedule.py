"""Block sizes and warps for a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitcore.ir.sizes import Size, hint
from jitcore.kernel.description import Kernel, SubKernel
from jitcore.kernel.iteration_space import GROUP_IN_ONE_BLOCK, ROW_IN_REGISTERS
from jitcore.kernel.machines import Machine

_MOST_PER_WARP = 512  # elements of a block; more would spill
_MOST_WARPS = 16
_LEAST_BLOCK, _LEAST_ROWS, _LEAST_ROW = 256, 16, 64  # below these, symbolic sizes get no schedule of their own


class Blocks(NamedTuple):
    x: int
    r: int


class Schedule(NamedTuple):
    warps: int
    blocks: tuple[Blocks, ...]  # for each section


Extents = tuple[tuple[int, int], ...]  # for each section, the sizes of `x` and `r` that a schedule is made for


def _power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def extents(kernel: Kernel, sizes: Iterable[tuple[int, int]]) -> Extents:
    """Symbolic sizes are rounded, so that few schedules serve them all. A row is never longer than its extent."""
    return tuple(
        (
            x
            if type(subkernel.x.size) is int
            else max(_power_of_two(x + 1) // 2, _LEAST_BLOCK if r == 1 else _LEAST_ROWS),
            r if type(subkernel.r.size) is int else max(_power_of_two(r), _LEAST_ROW),
        )
        for subkernel, (x, r) in zip(kernel.subkernels, sizes)
    )


def recorded_extents(kernel: Kernel) -> Extents:
    return extents(kernel, [(hint(subkernel.x.size), hint(subkernel.r.size)) for subkernel in kernel.subkernels])


def _tile_side(subkernel: SubKernel, most: int, machine: Machine) -> int:
    """Return the side of a square tile. A transposed one passes through shared memory, which the programs share."""
    widest = max((load.dtype.itemsize for load in subkernel.loads), default=1)
    side = 64 if 64 * 64 * widest * (machine.resident + 1) <= machine.shared else 32
    return side if side * side <= most else 16


def _blocks(subkernel: SubKernel, sizes: tuple[int, int], most: int, machine: Machine) -> Blocks:
    rows, extent = map(_power_of_two, sizes)
    spread = _power_of_two(sizes[0] // machine.processors + 1) // 2  # the largest block that fills the chip
    # Each tensor that runs along the row takes registers.
    streams = sum(subkernel.r in subkernel.depends[load] for load in subkernel.loads)
    fits = extent <= most and extent * max(streams, 2) <= 2 * ROW_IN_REGISTERS
    if extent == 1:
        return Blocks(min(rows, 1024, most, max(256, spread)), 1)
    if not subkernel.reduces:
        side = _tile_side(subkernel, most, machine)
        return Blocks(min(rows, side), min(extent, side))
    if subkernel.group > GROUP_IN_ONE_BLOCK or (subkernel.group and fits and extent * subkernel.group > 4096):
        return Blocks(min(_power_of_two(subkernel.group), max(1, 1024 // extent)), extent)
    if subkernel.group:
        return Blocks(_power_of_two(subkernel.group), min(extent, 4096 // _power_of_two(subkernel.group)))
    if subkernel.by_columns:
        x_block = min(rows, 128, max(16, spread))
        return Blocks(x_block, min(extent, min(most, 2048) // x_block))
    r_block = extent if fits else min(extent, 2048, most)
    return Blocks(min(rows, max(1, 256 // r_block, min(spread, min(most, 2048) // r_block))), r_block)


def choose(kernel: Kernel, sizes: Extents = ()) -> Schedule:
    """The largest section gets what suits it, and the others make do with its warps."""
    subkernels = list(zip(kernel.subkernels, sizes or recorded_extents(kernel)))
    largest = max(subkernels, key=lambda pair: pair[1][0] * pair[1][1])
    x, r = _blocks(*largest, _MOST_WARPS * _MOST_PER_WARP, kernel.machine)
    warps = min(_MOST_WARPS, max(1, min(4, x * r // 32), x * r // 256))
    return Schedule(warps, tuple(_blocks(*pair, warps * _MOST_PER_WARP, kernel.machine) for pair in subkernels))


def blocks_in(size: Size, block: int) -> Size:
    return (size + block - 1) // block


def programs(subkernel: SubKernel, blocks: Blocks) -> Size:
    if subkernel.group:
        return subkernel.x.size // subkernel.group
    return blocks_in(subkernel.x.size, blocks.x) * (1 if subkernel.reduces else blocks_in(subkernel.r.size, blocks.r))


def alternatives(kernel: Kernel, schedule: Schedule) -> Iterator[Schedule]:
    """Other schedules worth timing. A reduction has none: its order of summation must not depend on a timer."""
    if any(subkernel.reduces for subkernel in kernel.subkernels):
        return
    for size, warps in ((2, 1), (2, 2), (0.5, 1), (0.5, 0.5), (1, 0.5)):
        blocks = tuple(Blocks(max(1, int(x * size)), r) for x, r in schedule.blocks)
        if 1 <= schedule.warps * warps <= _MOST_WARPS:
            yield Schedule(int(schedule.warps * warps), blocks)
