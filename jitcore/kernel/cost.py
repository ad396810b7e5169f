"""Estimates what a kernel costs, in bytes of memory traffic. Fusion merges kernels only if the cost does not rise.

Arithmetic is taken to be free. A launch is charged as the bytes that could have moved in its time. Scattered accesses,
a second pass over long rows and idle processors are charged as extra bytes too.
"""

from __future__ import annotations

from collections.abc import Collection

from jitcore.ir.sizes import hint
from jitcore.ir.values import Proxy
from jitcore.kernel.index import Variable
from jitcore.kernel.iteration_space import ROW_IN_REGISTERS, IterationSpace, fastest_term, tiled
from jitcore.kernel.loops import Access
from jitcore.kernel.machines import Machine

_LONG_ROW = 256  # from this many elements on, a block of a row reduction lies within one row
_ROWS_BY_COLUMNS = 32  # how many rows a program takes when memory is contiguous along `x`
_BANDWIDTH_SHARES = 4  # one processor can draw this many times its share of the bandwidth


def cost(space: IterationSpace, machine: Machine) -> float:
    """Return the estimated cost of running the loops of an iteration space as one kernel."""
    reduces, space = space.r.size != 1, tiled(space)
    accesses = {(access.tensor, access.index): access for access in space.accesses}.values()
    fastest = fastest_term(max(accesses, key=lambda access: _bytes(access, space)).index)
    by_columns = fastest is not None and fastest.base == space.x
    within_a_row = reduces and not by_columns and hint(space.r.size) >= _LONG_ROW
    block_axes = (space.r,) if within_a_row else (space.x, space.r)
    total = _bytes_reread(accesses, space, machine)
    for access in accesses:
        size = _bytes(access, space)
        # A scattered access fetches a whole sector for each element.
        scattered = _is_scattered(access, space, block_axes)
        total += size * machine.sector // access.tensor.dtype.itemsize if scattered else size
    occupancy = _occupancy(space, machine, by_columns) if reduces else 1.0
    return machine.launch + total / min(1.0, _BANDWIDTH_SHARES * occupancy)


def _bytes(access: Access, space: IterationSpace) -> int:
    """Return the distinct bytes that an access touches."""
    points = hint(space.x.size) * hint(space.r.size)
    return min(access.index.distinct(), points) * access.tensor.dtype.itemsize


def _is_scattered(access: Access, space: IterationSpace, block_axes: tuple[Variable, ...]) -> bool:
    """Return whether the direction in which an access is contiguous is not one along which a block extends."""
    fastest = fastest_term(access.index)
    if fastest is None or fastest.base not in (space.x, space.r):
        return False
    once_a_row = space.r.size != 1 and space.r not in access.index.variables()
    return not once_a_row and (fastest.divisor != 1 or fastest.base not in block_axes)


def _bytes_reread(accesses: Collection[Access], space: IterationSpace, machine: Machine) -> int:
    """Return the bytes that come from memory a second time after a reduction.

    A row that is too long for registers is loaded again. That is free only if all the rows in flight fit in the cache.
    """
    if hint(space.r.size) <= ROW_IN_REGISTERS:
        return 0
    rows, again = hint(space.x.size), _loaded_again(space)
    reread = sum(_bytes(a, space) for a in accesses if a.tensor in again and space.r in a.index.variables())
    rows_in_flight = min(rows, machine.resident * machine.processors)
    return reread if reread // rows * rows_in_flight > machine.cache else 0


def _loaded_again(space: IterationSpace) -> set[Proxy]:
    """Return the tensors that are loaded both by a reduction and by a loop that reads the reduction's result."""
    loads = {loop: {access.tensor for access in loop.loads} for loop in space.assignments}
    again: set[Proxy] = set()
    for reduction in (loop for loop in loads if loop.reduced):
        for loaded in loads.values():
            if reduction.store.tensor in loaded:
                again |= loads[reduction] & loaded
    return again


def _occupancy(space: IterationSpace, machine: Machine, by_columns: bool) -> float:
    """Return the fraction of the processors that get a program of a kernel that reduces."""
    programs = hint(space.x.size) // (space.group or (_ROWS_BY_COLUMNS if by_columns else 1))
    return min(1.0, max(programs, 1) / machine.processors)
