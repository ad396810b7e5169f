"""Fits several loops into one iteration space, so that one kernel can run them all.

An iteration space has two variables. `x` numbers the rows, which are independent, and `r` runs along a row. Reductions
run over `r` inside one program. If no loop reduces, `r` has size 1. A loop joins a space through an assignment, which
gives each of the loop's variables in terms of `x` and `r`. For a contiguous `t` of shape [2, 3, 8], both loops of
`t - t.sum(-1, keepdim=True)` fit a space of 6 rows of 8 with this assignment:

    d0 = x // 3,  d1 = x % 3,  d2 = r

The first loop then stores its sum at index `x`, and the second loads the sum at the same index, so the value never has
to leave its program. That is the rule for all loops of a kernel: where one stores what another accesses, the two
indices must be equal, or their ranges must not overlap.

A program may also take a group of consecutive rows and sum across them, which gives one partial sum for each group and
column. The backward of a layer norm uses this to begin the column sums for its weight's gradient while it has the rows
in registers anyway. A second kernel adds up the partial sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from jitcore.ir import layout, prims
from jitcore.ir.sizes import Size, below, divides, hint
from jitcore.ir.trace import Kind
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.contraction import Contraction
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.loops import Access, Loop
from jitcore.kernel.scalars import in_order

Assignment = dict[Variable, Index]  # each variable of a loop in terms of `x` and `r`

# The running sums of a group stay in registers, so its rows must be short, or the group must be a single block.
ROW_IN_REGISTERS = 8192  # the most elements in a row that registers hold
GROUP_IN_ONE_BLOCK = 8  # the most rows in a group that is a single block
_SHORTEST_TILE_SIDE = 8
_OUTERMOST = 1 << 62  # the stride assumed for a variable that an access has no stride for


@dataclass
class IterationSpace:
    """The rows `x` and columns `r` of one kernel, and the loops that have been fitted into them."""

    x: Variable
    r: Variable
    assignments: dict[Loop, Assignment] = field(default_factory=dict)
    accesses: list[Access] = field(default_factory=list)  # those of all the loops, with indices in `x` and `r`
    group: int = 0  # the number of rows in a group, or 0 if no loop sums across rows
    per_group: frozenset[Loop] = frozenset()  # the sums across a group, and the pointwise loops that finish them
    parts: int = 0  # if not 0, there are this many groups however many rows there are, and `group` is only a hint

    @property
    def contraction(self) -> Contraction | None:
        """Return the traversal of the loop that has matrix products, if there is one."""
        return next((loop.contraction for loop in self.assignments if loop.contraction), None)

    @property
    def group_results(self) -> set[Proxy]:
        """Return the tensors that have one element for each group and column."""
        return {loop.store.tensor for loop in self.per_group}


def fit_loops(loops: Sequence[Loop], earlier: IterationSpace | None = None) -> IterationSpace | None:
    """Return an iteration space that holds all of the loops, or None if none is found.

    One loop, the leader, decides the sizes of `x` and `r`. It is a reduction if there is one, preferably along memory,
    and otherwise the largest loop. `earlier` is a space that already holds some of the loops. If it holds the leader
    and has those sizes, a copy of it is extended, which saves fitting its loops again.
    """
    if any(loop.contraction for loop in loops) and not _are_epilogues(loops):
        return None
    leader = max(loops, key=lambda loop: (bool(loop.reduced), _reduces_along_memory(loop), hint(_size(loop.variables))))
    extent = _size(leader.unreduced if leader.parts else leader.reduced)
    space = IterationSpace(Variable("x", _size(leader.variables) // extent), Variable("r", extent))
    if earlier and leader in earlier.assignments and (earlier.x, earlier.r) == (space.x, space.r):
        space = replace(earlier, assignments=dict(earlier.assignments), accesses=list(earlier.accesses))
    else:
        _try_assignment(leader, _in_memory_order(leader, space), space, is_leader=True)
    # A loop has to share an access with those in the space, so it may fit only after another one has joined.
    waiting = [loop for loop in loops if loop not in space.assignments]
    while waiting:
        added = [loop for loop in waiting if _try_loop(loop, space)]
        if not added:
            return None
        waiting = [loop for loop in waiting if loop not in added]
    return space


def _are_epilogues(loops: Sequence[Loop]) -> bool:
    """Return whether one loop has products, and the others run once for each of its results and feed no product."""
    leader, *others = sorted(loops, key=lambda loop: not loop.contraction)
    dots = (scalar for scalar in in_order([leader.body]) if scalar.op == "dot")
    multiplied = {scalar.tensor.storage for scalar in in_order(dots) if scalar.tensor}
    return all(
        not loop.reduced
        and _size(loop.variables) == _size(leader.unreduced)
        and loop.store.tensor.storage not in multiplied
        for loop in others
    )


def fastest_term(index: Index) -> ModularIndex | None:
    """Return the modular index with the smallest coefficient, along which an access takes its shortest steps."""
    return min(index.terms, key=lambda term: hint(term[1]))[0] if index.terms else None


def tiled(space: IterationSpace) -> IterationSpace:
    """Split the `x` of an elementwise space into rows and columns if an operand is transposed. Return others as is.

    A program can then take a rectangular tile, of which every operand is read in contiguous runs. For `a + b.t()` of
    shape [64, 32], the index of `b` changes from `x // 32 + 64 * (x % 32)` to `x + 64 * r`.
    """
    if space.r.size != 1 or (width := _tile_width(space)) == 0:
        return space
    rows, columns = Variable("x", space.x.size // width), Variable("r", width)
    split = {space.x: indices.combine([indices.of(rows), indices.of(columns)], [width, 1])}
    assignments = {
        loop: {variable: index.substitute(split) for variable, index in assignment.items()}
        for loop, assignment in space.assignments.items()
    }
    accesses = [access._replace(index=access.index.substitute(split)) for access in space.accesses]
    return IterationSpace(rows, columns, assignments, accesses)


def _tile_width(space: IterationSpace) -> Size:
    """Return the row length `n` for which a large operand is contiguous along `x // n`, or 0 if there is none."""
    x = space.x
    for access in space.accesses:
        fastest = fastest_term(access.index)
        if fastest is None or fastest.base != x or 2 * access.index.distinct() < hint(x.size):
            continue
        if min(hint(fastest.divisor), hint(fastest.size)) >= _SHORTEST_TILE_SIDE and divides(fastest.divisor, x.size):
            return fastest.divisor
    return 0


# Proposing assignments


def _size(variables: Sequence[Variable]) -> Size:
    return prod(variable.size for variable in variables)


def _strides(access: Access) -> dict[Variable, Size]:
    """Return the stride of an access along each loop variable that appears in it whole, with no `//` or `%`."""
    direct = ((m, scale) for m, scale in access.index.terms if type(m.base) is Variable and not m.base.source)
    return {modular.base: scale for modular, scale in direct if modular.size == modular.base.size}


def _largest_access(loop: Loop) -> Access:
    """Return the access that touches most elements, which decides the order of traversal. The store wins a tie."""
    if loop.store.index.is_indirect:  # it has no stride along the indices, so a load that is as large knows better
        whole = (load for load in loop.loads if len(_strides(load)) == len(loop.variables))
        return next(whole, loop.store)
    return max(reversed(loop.accesses), key=lambda access: access.index.distinct())


def _reduces_along_memory(loop: Loop) -> bool:
    """Return whether a loop reduces the dimension in which its largest operand is contiguous."""
    fastest = fastest_term(_largest_access(loop).index)
    return fastest is not None and fastest.base in loop.reduced


def _unravel_onto(flat: Index, variables: Sequence[Variable], loop: Loop) -> Assignment:
    """Assign `variables` so that the loop's largest access moves forward through memory as `flat` counts up."""
    strides = _strides(_largest_access(loop))
    inner_first = sorted(reversed(variables), key=lambda variable: hint(strides.get(variable, _OUTERMOST)))
    sizes = tuple(variable.size for variable in inner_first)
    return dict(zip(inner_first, indices.unravel(flat, sizes, layout.strides_in_order(sizes, range(len(sizes))))))


def _in_memory_order(loop: Loop, space: IterationSpace) -> Assignment | None:
    """Return the assignment that follows the loop's own memory order, or None if the loop's sizes do not fit."""
    x, r = indices.of(space.x), indices.of(space.r)
    if loop.contraction:
        return loop.contraction.assignment
    if loop.parts:
        return dict(zip(loop.variables, (x, r)))
    if not loop.reduced and space.r.size != 1 and _size(loop.variables) == space.x.size * space.r.size:
        return _unravel_onto(indices.combine([x, r], [space.r.size, 1]), loop.variables, loop)
    along_row = [variable for variable in loop.variables if variable in loop.reduced]
    if _size(loop.unreduced) != space.x.size or _size(along_row) not in (1, space.r.size):
        return None
    return _unravel_onto(x, loop.unreduced, loop) | _unravel_onto(r, along_row, loop)


def _sharing_an_access(loop: Loop, space: IterationSpace) -> Iterator[Assignment]:
    """Yield the assignments under which an access of the loop equals one that the space makes, largest access first.

    If the loop accesses `t[8*d0 + d1]` and the space accesses `t[i]`, the assignment is `d0 = i // 8` and `d1 = i % 8`.
    Any variables that the access does not mention run along `r`.
    """
    for own in sorted(loop.accesses, key=lambda access: -access.index.distinct()):
        strides = _strides(own)
        for other in space.accesses:
            if other.tensor is own.tensor and len(strides) == len(own.index.terms):
                shifted = other.index._replace(constant=other.index.constant - own.index.constant)
                found = {variable: shifted.floordiv_mod(stride, variable.size) for variable, stride in strides.items()}
                rest = [variable for variable in loop.variables if variable not in found]
                if not rest or _size(rest) == space.r.size:
                    yield found | _unravel_onto(indices.of(space.r), rest, loop)


# Checking assignments


def _try_loop(loop: Loop, space: IterationSpace) -> bool:
    """Add a loop to the space under the first assignment that is legal, and return whether there was one."""
    points = space.x.size * space.r.size
    if _size(loop.variables) not in (space.x.size, points, points // (space.group or 1)):
        return False
    if any(_try_assignment(loop, assignment, space) for assignment in _sharing_an_access(loop, space)):
        return True
    return _try_assignment(loop, _in_memory_order(loop, space), space)


def _try_assignment(
    loop: Loop, assignment: Assignment | None, space: IterationSpace, *, is_leader: bool = False
) -> bool:
    """Add a loop to the space if the assignment is legal and saves an access, and return whether it was added."""
    if assignment is None:
        return False
    by_rows = _runs_by_rows(loop, assignment, space)
    if not by_rows and not _runs_by_groups(loop, assignment, space):
        return False
    # A group's results are complete only when its program ends, so only a loop that finishes them may read them.
    reads_group_results = not space.group_results.isdisjoint(load.tensor for load in loop.loads)
    if reads_group_results and (by_rows or not _finishes_group_results(loop, space)):
        return False
    accesses = [access._replace(index=access.index.substitute(assignment)) for access in loop.accesses]
    if _conflicts(accesses, space, per_group=not by_rows) or not (is_leader or _saves_an_access(accesses, space)):
        return False
    space.assignments[loop] = assignment
    if not by_rows:
        space.group = space.group or -(-hint(_size(loop.reduced)) // (loop.parts or 1))
        space.parts = space.parts or loop.parts
        space.per_group |= {loop}
    space.accesses += dict.fromkeys(access for access in accesses if access not in space.accesses)
    return True


def _runs_by_rows(loop: Loop, assignment: Assignment, space: IterationSpace) -> bool:
    """Return whether the loop reduces each row over `r`, or else runs once for each row or once for each point."""
    x, r = ModularIndex(space.x, 1, space.x.size), ModularIndex(space.r, 1, space.r.size)
    if loop.parts:
        return False
    if loop.reduced:
        return _is_bijection(assignment, loop.unreduced, x) and _is_bijection(assignment, loop.reduced, r)
    return _is_bijection(assignment, loop.variables, x) or _is_bijection(assignment, loop.variables, x, r)


def _runs_by_groups(loop: Loop, assignment: Assignment, space: IterationSpace) -> bool:
    """Return whether the loop sums across each group of rows, or finishes such sums."""
    if loop.parts or space.parts:
        is_in_order = [(variable.size, assignment[variable]) for variable in loop.variables] == [
            (axis.size, indices.of(axis)) for axis in (space.x, space.r)
        ]
        return is_in_order and loop.parts == (space.parts if space.group else loop.parts)
    if _finishes_group_results(loop, space):
        return _stores_per_group(loop, assignment, space, space.group)
    x, r, group = space.x, space.r, _size(loop.reduced)
    if loop.node.op is not prims.OPS["sum"] or space.group not in (0, group) or r.size == 1:
        return False
    if type(group) is not int or not divides(group, x.size):
        return False
    fits_in_registers = below(r.size, ROW_IN_REGISTERS + 1) or group <= GROUP_IN_ONE_BLOCK
    return (
        fits_in_registers
        and _is_bijection(assignment, loop.reduced, ModularIndex(x, 1, group))
        and _stores_per_group(loop, assignment, space, group)
    )


def _finishes_group_results(loop: Loop, space: IterationSpace) -> bool:
    """Return whether the loop is pointwise and reads only the results of groups, as a cast of partial sums does."""
    loaded = {load.tensor for load in loop.loads}
    return loop.node.op.kind is Kind.POINTWISE and bool(loaded) and loaded <= space.group_results


def _stores_per_group(loop: Loop, assignment: Assignment, space: IterationSpace, group: int) -> bool:
    """Return whether the loop stores exactly one element for each group of `group` rows and each column."""
    x, r = space.x, space.r
    return _is_bijection(
        assignment, loop.unreduced, ModularIndex(x, group, x.size // group), ModularIndex(r, 1, r.size)
    )


def _is_bijection(assignment: Assignment, variables: Sequence[Variable], *axes: ModularIndex) -> bool:
    """Return whether the assignment maps the points of `axes` one to one onto the points of `variables`.

    It does if each variable is built from modular indices without gaps or overlaps, and those of all the variables
    together make up the axes. For example, `x // 3` and `x % 3` make up `x`.
    """
    used: list[ModularIndex] = []
    for variable in variables:
        index = assignment[variable]
        sizes, scales = tuple(m.size for m, _ in index.terms), tuple(scale for _, scale in index.terms)
        if index.constant != 0 or not index.is_flat:
            return False
        if prod(sizes) != variable.size or not layout.is_dense(sizes, scales):
            return False
        used += [modular for modular, _ in index.terms]
    return _reassemble(used) == _reassemble(axes)


def _reassemble(parts: Sequence[ModularIndex]) -> Index:
    """Return the sum of the parts, each times its divisor. Parts that make up a variable simplify to that variable."""
    return indices.combine([Index(0, ((part, 1),)) for part in parts], [part.divisor for part in parts])


def _conflicts(accesses: list[Access], space: IterationSpace, *, per_group: bool) -> bool:
    """Return whether a loop's accesses, of which the last is its store, could race with those of the space."""
    stored = accesses[-1].tensor
    # The results of a group are stored when its program ends, out of order with all other accesses.
    if stored in space.group_results or (per_group and any(access.tensor is stored for access in space.accesses)):
        return True
    return not all(_can_share_a_kernel(own, other) for own in accesses for other in space.accesses)


def _can_share_a_kernel(a: Access, b: Access) -> bool:
    """Return whether two accesses are safe in one kernel, where a program cannot see what another one stores."""
    if a.tensor.storage is not b.tensor.storage or not (a.stores or b.stores):
        return True
    # At an indirect index, two points may meet in one element.
    is_same_element = a.index == b.index and not a.index.is_indirect
    return a.tensor is b.tensor and (
        is_same_element or below(a.index.largest, b.index.constant) or below(b.index.largest, a.index.constant)
    )


def _saves_an_access(accesses: list[Access], space: IterationSpace) -> bool:
    """Return whether the space already touches the elements of one of these accesses, so that fusing saves traffic."""
    made = {(access.tensor, access.index) for access in space.accesses}
    return any((access.tensor, access.index) in made for access in accesses)
