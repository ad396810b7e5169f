"""What a kernel costs, in bytes of memory traffic: the measure by which fusion decides."""

from __future__ import annotations

from jitcore.ir.sizes import hint
from jitcore.ir.values import Proxy
from jitcore.kernel.iteration_space import ROW_IN_REGISTERS, IterationSpace, fastest_term, tiled
from jitcore.kernel.loops import Access
from jitcore.kernel.machines import Machine


def _bytes(access: Access, points: int) -> int:
    return min(access.index.distinct(), points) * access.tensor.dtype.itemsize


def _programs(space: IterationSpace, by_columns: bool) -> int:
    if space.r.size == 1:
        return hint(space.x.size) // 256
    return hint(space.x.size) // (space.group or (32 if by_columns else 1))


def _loaded_again(space: IterationSpace) -> set[Proxy]:
    """The tensors that both a reduction and a user of its result load."""
    loads = {loop: {access.tensor for access in loop.accesses[:-1]} for loop in space.assignments}
    pairs = ((first, later) for first in loads for later in loads if first.reduced)
    return {
        t for first, later in pairs if first.accesses[-1].tensor in loads[later] for t in loads[first] & loads[later]
    }


def cost(space: IterationSpace, machine: Machine) -> float:
    reduces, space = space.r.size != 1, tiled(space)
    x, r = space.x, space.r
    rows, extent = hint(x.size), hint(r.size)
    accesses = {(a.tensor, a.index): a for a in space.accesses}.values()
    main = fastest_term(max(accesses, key=lambda access: _bytes(access, rows * extent)).index)
    by_columns = main is not None and main.base == x
    # A block spans both axes, unless it is one long row.
    axes = (r,) if reduces and not by_columns and extent >= 256 else (x, r)
    total = 0
    for access in accesses:
        size, digit = _bytes(access, rows * extent), fastest_term(access.index)
        along_row = r in access.index.variables() or r.size == 1
        scattered = (
            digit is not None and along_row and digit.base in (x, r) and (digit.divisor != 1 or digit.base not in axes)
        )
        total += size * machine.sector // access.tensor.dtype.itemsize if scattered else size
    # A row too long for registers is loaded again after its reduction, and the rows in flight may not fit in cache.
    again = _loaded_again(space) if extent > ROW_IN_REGISTERS else set()
    reread = sum(_bytes(a, rows * extent) for a in accesses if a.tensor in again and r in a.index.variables())
    if reread // rows * min(rows, machine.resident * machine.processors) > machine.cache:
        total += reread
    filled = min(1.0, max(_programs(space, by_columns), 1) / machine.processors) if reduces else 1.0
    # One processor can draw several times its share of the bandwidth.
    return machine.launch + total / min(1.0, 4 * filled)
