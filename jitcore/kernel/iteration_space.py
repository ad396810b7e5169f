"""Fits several loops into one iteration space: rows `x`, each of which a program reduces over `r`.

A program may also take a group of consecutive rows and sum across them, which gives partial column sums in the pass
that has the rows in registers anyway.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from jitcore.ir import layout, prims
from jitcore.ir.sizes import Size, below, divides, hint
from jitcore.ir.trace import Kind
from jitcore.kernel import index as indices
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.loops import Access, Loop

Assignment = dict[Variable, Index]

# A group's running sums stay in registers, so either its rows are short or it is small enough to be one block.
ROW_IN_REGISTERS, GROUP_IN_ONE_BLOCK = 8192, 8


@dataclass
class IterationSpace:
    x: Variable
    r: Variable
    assignments: dict[Loop, Assignment] = field(default_factory=dict)  # each loop's variables in terms of x and r
    accesses: list[Access] = field(default_factory=list)
    group: int = 0  # how many rows the loops in `across` sum over
    across: frozenset[Loop] = frozenset()


def _size(variables: Sequence[Variable]) -> Size:
    return prod(variable.size for variable in variables)


def _strides(access: Access) -> dict[Variable, Size]:
    """The step of an access along each loop variable that it is simply linear in."""
    direct = ((d, scale) for d, scale in access.index.terms if type(d.base) is Variable and not d.base.source)
    return {d.base: scale for d, scale in direct if d.size == d.base.size}


def _spread(flat: Index, variables: Sequence[Variable], strides: dict[Variable, Size]) -> Assignment:
    """Run through `variables` in memory order as `flat` counts up."""
    inner_first = sorted(reversed(variables), key=lambda variable: hint(strides.get(variable, 1 << 62)))
    sizes = [variable.size for variable in inner_first]
    return dict(
        zip(inner_first, indices.unravel(flat, sizes, layout.strides_in_order(tuple(sizes), range(len(sizes)))))
    )


def _by_rows(loop: Loop, space: IterationSpace, rows: Sequence[Variable], guide: Access) -> Assignment | None:
    rest = [variable for variable in loop.variables if variable not in rows]
    if _size(rows) != space.x.size or _size(rest) not in (1, space.r.size):
        return None
    return _spread(indices.of(space.x), rows, _strides(guide)) | _spread(
        indices.of(space.r), rest, _strides(_widest(loop))
    )


def _widest(loop: Loop) -> Access:
    """The access that decides the order of traversal: the store, unless the loop reduces."""
    return max(reversed(loop.accesses), key=lambda access: access.index.distinct())


def _natural(loop: Loop, space: IterationSpace) -> Assignment | None:
    if loop.reduced or _size(loop.variables) != space.x.size * space.r.size or space.r.size == 1:
        return _by_rows(loop, space, [v for v in loop.variables if v not in loop.reduced], _widest(loop))
    flat = indices.combine([indices.of(space.x), indices.of(space.r)], [space.r.size, 1])
    return _spread(flat, loop.variables, _strides(_widest(loop)))


def _linked(loop: Loop, space: IterationSpace) -> Iterator[Assignment | None]:
    """Assignments under which one of the loop's accesses is one that the kernel already makes."""
    for own in sorted(loop.accesses, key=lambda access: -access.index.distinct()):
        strides = _strides(own)
        for other in space.accesses:
            if other.tensor is own.tensor and len(strides) == len(own.index.terms):
                shifted = other.index._replace(constant=other.index.constant - own.index.constant)
                found = {variable: shifted.digit(stride, variable.size) for variable, stride in strides.items()}
                rest = [variable for variable in loop.variables if variable not in found]
                if not rest or _size(rest) == space.r.size:
                    yield found | _spread(indices.of(space.r), rest, _strides(_widest(loop)))


def _covers(assignment: Assignment, variables: Sequence[Variable], *spaces: ModularIndex) -> bool:
    """Whether the points of `spaces` map one to one onto those of `variables`."""
    digits = []
    for variable in variables:
        index = assignment[variable]
        sizes, scales = tuple(d.size for d, _ in index.terms), tuple(scale for _, scale in index.terms)
        if (
            index.constant != 0
            or not index.is_flat
            or prod(sizes) != variable.size
            or not layout.is_dense(sizes, scales)
        ):
            return False
        digits += [digit for digit, _ in index.terms]
    return _together(digits) == _together(spaces)


def _together(digits: Sequence[ModularIndex]) -> Index:
    return indices.combine([Index(0, ((digit, 1),)) for digit in digits], [digit.divisor for digit in digits])


def _independent(a: Access, b: Access) -> bool:
    """Whether two accesses can share a kernel. A program cannot see what another stores."""
    if a.tensor.storage is not b.tensor.storage or not (a.stores or b.stores):
        return True
    return a.tensor is b.tensor and (
        a.index == b.index or below(a.index.largest, b.index.constant) or below(b.index.largest, a.index.constant)
    )


def _sums_across(loop: Loop, assignment: Assignment, space: IterationSpace) -> bool:
    x, r, group = space.x, space.r, _size(loop.reduced)
    if loop.node.op is not prims.OPS["sum"] or space.group not in (0, group) or r.size == 1:
        return False
    if type(group) is not int or not divides(group, x.size):
        return False
    fits = below(r.size, ROW_IN_REGISTERS + 1) or group <= GROUP_IN_ONE_BLOCK
    return (
        fits
        and _covers(assignment, loop.reduced, ModularIndex(x, 1, group))
        and _by_group(loop, assignment, space, group)
    )


def _by_group(loop: Loop, assignment: Assignment, space: IterationSpace, group: int) -> bool:
    """Whether the loop has one result for each group and column."""
    x, r = space.x, space.r
    kept = [variable for variable in loop.variables if variable not in loop.reduced]
    return _covers(assignment, kept, ModularIndex(x, group, x.size // group), ModularIndex(r, 1, r.size))


def _try(loop: Loop, assignment: Assignment | None, space: IterationSpace, *, alone: bool = False) -> bool:
    if assignment is None:
        return False
    x, r = ModularIndex(space.x, 1, space.x.size), ModularIndex(space.r, 1, space.r.size)
    rows = [variable for variable in loop.variables if variable not in loop.reduced]
    if loop.reduced:
        fits = _covers(assignment, rows, x) and _covers(assignment, loop.reduced, r)
    else:
        fits = _covers(assignment, rows, x) or _covers(assignment, rows, x, r)
    accesses = [access._replace(index=access.index.substitute(assignment)) for access in loop.accesses]
    # The sums across a group are complete only when the program ends, so only their own epilogue may read them.
    late = {other.accesses[-1].tensor for other in space.across}
    reads_late = [access.tensor in late for access in accesses[:-1]]
    epilogue = bool(reads_late) and all(reads_late) and loop.node.op.kind is Kind.POINTWISE
    across = not fits and (
        _by_group(loop, assignment, space, space.group) if epilogue else _sums_across(loop, assignment, space)
    )
    if not (fits or across) or (any(reads_late) and not (across and epilogue)) or accesses[-1].tensor in late:
        return False
    if across and any(access.tensor is accesses[-1].tensor for access in space.accesses):
        return False
    if not all(_independent(own, other) for own in accesses for other in space.accesses):
        return False
    shared = {access[:2] for access in space.accesses}
    if not alone and shared.isdisjoint(access[:2] for access in accesses):  # nothing would be saved
        return False
    space.assignments[loop] = assignment
    if across:
        space.group, space.across = space.group or _size(loop.reduced), space.across | {loop}
    space.accesses += dict.fromkeys(access for access in accesses if access not in space.accesses)
    return True


def _along_memory(loop: Loop) -> bool:
    """Whether a loop reduces the dimension in which its main operand is contiguous."""
    digit = fastest_term(_widest(loop).index)
    return digit is not None and digit.base in loop.reduced


def place(loops: Sequence[Loop], earlier: IterationSpace | None = None) -> IterationSpace | None:
    """`earlier` is a placement of some of the loops, to build on if it can be."""
    leader = max(loops, key=lambda loop: (bool(loop.reduced), _along_memory(loop), hint(_size(loop.variables))))
    extent = _size(leader.reduced)
    space = IterationSpace(Variable("x", _size(leader.variables) // extent), Variable("r", extent))
    if earlier and leader in earlier.assignments and (earlier.x, earlier.r) == (space.x, space.r):
        space = replace(earlier, assignments=dict(earlier.assignments), accesses=list(earlier.accesses))
    else:
        _try(leader, _natural(leader, space), space, alone=True)
    waiting = [loop for loop in loops if loop not in space.assignments]
    while waiting:
        placed = [loop for loop in waiting if _fit(loop, space)]
        if not placed:
            return None
        waiting = [loop for loop in waiting if loop not in placed]
    return space


def _fit(loop: Loop, space: IterationSpace) -> bool:
    points = space.x.size * space.r.size
    if _size(loop.variables) not in (space.x.size, points, points // (space.group or 1)):
        return False
    return any(_try(loop, found, space) for found in _linked(loop, space)) or _try(loop, _natural(loop, space), space)


def fastest_term(index: Index) -> ModularIndex | None:
    """The digit along which an access moves through memory in the smallest steps."""
    return min(index.terms, key=lambda term: hint(term[1]))[0] if index.terms else None


def tiled(space: IterationSpace) -> IterationSpace:
    """An elementwise kernel with a transposed operand, as rows and columns, so that each operand is read in runs."""
    x = space.x
    digits = (fastest_term(a.index) for a in space.accesses if 2 * a.index.distinct() >= hint(x.size))
    wide = (d for d in digits if d and d.base == x and min(hint(d.divisor), hint(d.size)) >= 8)
    runs = (d.divisor for d in wide if divides(d.divisor, x.size))
    if space.r.size != 1 or (width := next(runs, 0)) == 0:
        return space
    rows, columns = Variable("x", x.size // width), Variable("r", width)
    split = {x: indices.combine([indices.of(rows), indices.of(columns)], [width, 1])}
    assignments = {loop: {v: i.substitute(split) for v, i in a.items()} for loop, a in space.assignments.items()}
    return IterationSpace(
        rows, columns, assignments, [a._replace(index=a.index.substitute(split)) for a in space.accesses]
    )
