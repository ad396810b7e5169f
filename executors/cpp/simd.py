"""Writes a SIMD loop, and decides outside it the conditions that are the same in all its lanes.

GCC would turn a `where` on such a condition into a branch, and then vectorise nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jitcore.executors.cpp.writer import Writer
from jitcore.ir.sizes import hint
from jitcore.kernel.index import Index, ModularIndex
from jitcore.kernel.scalars import REDUCTIONS, Scalar

_WORTH_COPIES = 1 << 20  # points of the iteration space; a smaller subkernel gets no copy of a loop for each outcome
_MAX_BRANCHES = 2


def moves(modular: ModularIndex, name: str) -> bool:
    """Return whether a modular index varies in the loop `name`."""
    return any(variable.name == name for variable in Index(0, ((modular, 1),)).variables())


def _uniform(writer: Writer, name: str, given: Sequence[Scalar]) -> set[Scalar]:
    """Return the expressions that are the same in all lanes of the loop `name`. Those in `given` are known to be."""
    found = set(given)
    for scalar in writer.subkernel.scalars:
        moving = any(moves(modular, name) for modular, _ in writer.as_looped(scalar.index).terms)
        derived = scalar.op not in (*REDUCTIONS, "across", "dot") and found.issuperset(scalar.operands) and not moving
        if derived or all(variable.name != name for variable in writer.subkernel.depends[scalar]):
            found.add(scalar)
    return found


@contextmanager
def _branch_on(writer: Writer, condition: Scalar) -> Iterator[str]:
    """Copy the block's code for each outcome of a condition, and yield the name of the condition's mask.

    The mask is a constant in each copy, so the compiler drops what that outcome does not need.
    """
    mask = writer.fresh("mask")
    with writer.block(f"if ({writer.names[condition]})"):
        writer.line(f"constexpr int {mask} = -1;")
        start = len(writer.lines)
        yield mask
        body = writer.lines[start:]
    with writer.block("else"):
        writer.line(f"constexpr int {mask} = 0;")
        writer.lines += body


@contextmanager
def loop(
    writer: Writer,
    name: str,
    bounds: tuple[str, str],
    scalars: Sequence[Scalar],
    clauses: str,
    masks: Sequence[Scalar] = (),
) -> Iterator[None]:
    """Open a SIMD loop in which the caller will compute `scalars`. `masks` do not change within `bounds`."""
    subkernel, conditions = writer.subkernel, list(dict.fromkeys(s.operands[0] for s in scalars if s.op == "where"))
    uniform = _uniform(writer, name, masks) if conditions else set()
    conditions = [condition for condition in conditions if condition in uniform]
    branching = conditions[-_MAX_BRANCHES:] if hint(subkernel.x.size * subkernel.r.size) >= _WORTH_COPIES else []
    with ExitStack() as stack:
        if conditions:
            stack.enter_context(writer.block())
            writer.line(f"const i64 {name} = {bounds[0]};")
            writer.compute(writer.missing(conditions))
        blends = {}
        for condition in conditions:
            if condition in branching:
                blends[condition] = stack.enter_context(_branch_on(writer, condition))
            else:
                blends[condition] = writer.assign("const int", f"opaque({writer.names[condition]} ? -1 : 0)", "mask")
        writer.blends = blends
        if subkernel.validates:
            clauses += " reduction(|:bad)"
        with writer.loop(name, *bounds, pragma=f"simd{clauses}"):
            yield
        writer.blends = {}
