"""Fits several loops into one iteration space: rows `x`, each of which a program reduces over `r`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

from jitcore.executors import index as indices
from jitcore.executors.index import Index, Variable
from jitcore.executors.loops import Access, Loop
from jitcore.ir import layout

Assignment = dict[Variable, Index]


@dataclass
class Placement:
    leader: Loop
    x: Variable
    r: Variable
    assignments: dict[Loop, Assignment] = field(default_factory=dict)  # each loop's variables in terms of x and r
    accesses: list[Access] = field(default_factory=list)


def _size(variables: Sequence[Variable]) -> int:
    return prod(variable.size for variable in variables)


def _strides(access: Access) -> dict[Variable, int]:
    """The step of an access along each variable that it is simply linear in."""
    return {d.base: scale for d, scale in access.index.terms if type(d.base) is Variable and d.size == d.base.size}


def _spread(flat: Index, variables: Sequence[Variable], strides: dict[Variable, int]) -> Assignment:
    """Run through `variables` in memory order as `flat` counts up."""
    inner_first = sorted(reversed(variables), key=lambda variable: strides.get(variable, 1 << 62))
    sizes = [variable.size for variable in inner_first]
    return dict(
        zip(inner_first, indices.unravel(flat, sizes, layout.strides_in_order(tuple(sizes), range(len(sizes)))))
    )


def _by_rows(loop: Loop, placement: Placement, rows: Sequence[Variable], guide: Access) -> Assignment | None:
    rest = [variable for variable in loop.variables if variable not in rows]
    if _size(rows) != placement.x.size or _size(rest) not in (1, placement.r.size):
        return None
    return _spread(indices.of(placement.x), rows, _strides(guide)) | _spread(
        indices.of(placement.r), rest, _strides(_widest(loop))
    )


def _widest(loop: Loop) -> Access:
    """The access that decides the order of traversal: the store, unless the loop reduces."""
    return max(reversed(loop.accesses), key=lambda access: access.index.distinct())


def _natural(loop: Loop, placement: Placement) -> Assignment | None:
    if loop.reduced or _size(loop.variables) == placement.x.size:
        return _by_rows(loop, placement, [v for v in loop.variables if v not in loop.reduced], _widest(loop))
    flat = indices.combine([indices.of(placement.x), indices.of(placement.r)], [placement.r.size, 1])
    return _spread(flat, loop.variables, _strides(_widest(loop)))


def _linked(loop: Loop, placement: Placement) -> Iterator[Assignment | None]:
    """Assignments under which one of the loop's accesses is one that the kernel already makes."""
    for own in sorted(loop.accesses, key=lambda access: -access.index.distinct()):
        strides = _strides(own)
        for other in placement.accesses:
            if other.tensor is own.tensor and len(strides) == len(own.index.terms):
                shifted = other.index._replace(constant=other.index.constant - own.index.constant)
                found = {variable: shifted.digit(stride, variable.size) for variable, stride in strides.items()}
                rest = [variable for variable in loop.variables if variable not in found]
                if not rest or _size(rest) == placement.r.size:
                    yield found | _spread(indices.of(placement.r), rest, _strides(_widest(loop)))


def _covers(assignment: Assignment, variables: Sequence[Variable], *spaces: Variable) -> bool:
    """Whether the points of `spaces` map one to one onto those of `variables`."""
    digits = []
    for variable in variables:
        index = assignment[variable]
        sizes, scales = tuple(d.size for d, _ in index.terms), tuple(scale for _, scale in index.terms)
        if index.constant or not index.is_flat or prod(sizes) != variable.size or not layout.is_dense(sizes, scales):
            return False
        digits += [digit for digit, _ in index.terms]
    together = indices.combine([Index(0, ((d, 1),)) for d in digits], [d.divisor for d in digits])
    return together == indices.combine([indices.of(space) for space in spaces], [1] * len(spaces))


def _independent(a: Access, b: Access) -> bool:
    """Whether two accesses can share a kernel. A program cannot see what another stores."""
    if a.tensor.storage is not b.tensor.storage or not (a.stores or b.stores):
        return True
    return a.tensor is b.tensor and (
        a.index == b.index or a.index.largest < b.index.constant or b.index.largest < a.index.constant
    )


def _try(loop: Loop, assignment: Assignment | None, placement: Placement, *, alone: bool = False) -> bool:
    if assignment is None:
        return False
    x, r = placement.x, placement.r
    rows = [variable for variable in loop.variables if variable not in loop.reduced]
    if loop.reduced:
        fits = _covers(assignment, rows, x) and _covers(assignment, loop.reduced, r)
    else:
        fits = _covers(assignment, rows, x) or _covers(assignment, rows, x, r)
    if not fits:
        return False
    accesses = [access._replace(index=access.index.substitute(assignment)) for access in loop.accesses]
    if not all(_independent(own, other) for own in accesses for other in placement.accesses):
        return False
    shared = {access[:2] for access in placement.accesses}
    if not alone and shared.isdisjoint(access[:2] for access in accesses):  # nothing would be saved
        return False
    placement.assignments[loop] = assignment
    placement.accesses += dict.fromkeys(access for access in accesses if access not in placement.accesses)
    return True


def place(loops: Sequence[Loop], earlier: Placement | None = None) -> Placement | None:
    """`earlier` is a placement of some of the loops, to build on if it can be."""
    leader = next((loop for loop in loops if loop.reduced), None) or max(loops, key=lambda loop: _size(loop.variables))
    extent = _size(leader.reduced)
    placement = Placement(leader, Variable("x", _size(leader.variables) // extent), Variable("r", extent))
    if earlier and (earlier.x, earlier.r) == (placement.x, placement.r):
        placement = Placement(earlier.leader, earlier.x, earlier.r, dict(earlier.assignments), list(earlier.accesses))
    else:
        _try(leader, _natural(leader, placement), placement, alone=True)
    waiting = [loop for loop in loops if loop not in placement.assignments]
    while waiting:
        placed = [loop for loop in waiting if _fit(loop, placement)]
        if not placed:
            return None
        waiting = [loop for loop in waiting if loop not in placed]
    return placement


def _fit(loop: Loop, placement: Placement) -> bool:
    if _size(loop.variables) not in (placement.x.size, placement.x.size * placement.r.size):
        return False
    return any(_try(loop, found, placement) for found in _linked(loop, placement)) or _try(
        loop, _natural(loop, placement), placement
    )
