"""A SIMD loop, with the conditions that are the same in all its lanes decided outside it.

GCC would make a branch of such a `where`, and then vectorise nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jitcore.executors.cpp.writer import Writer
from jitcore.ir.sizes import hint
from jitcore.kernel.index import Index, ModularIndex
from jitcore.kernel.scalars import REDUCTIONS, Scalar

_WORTH_COPIES = 1 << 20  # points
_MOST_BRANCHES = 2


def moves(digit: ModularIndex, name: str) -> bool:
    """Whether it varies in the loop with this name."""
    return any(variable.name == name for variable in Index(0, ((digit, 1),)).variables())


def _uniform(writer: Writer, name: str, given: Sequence[Scalar]) -> set[Scalar]:
    found = set(given)
    for scalar in writer.subkernel.scalars:
        moving = any(moves(digit, name) for digit, _ in writer.as_looped(scalar.index).terms)
        derived = scalar.op not in (*REDUCTIONS, "across") and found.issuperset(scalar.operands) and not moving
        if derived or all(variable.name != name for variable in writer.subkernel.depends[scalar]):
            found.add(scalar)
    return found


@contextmanager
def _both_ways(writer: Writer, condition: Scalar) -> Iterator[str]:
    """A copy of the code for each outcome, from which the compiler drops what that outcome does not need."""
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
    """It will compute `scalars`. `masks` do not change within these bounds."""
    subkernel, conditions = writer.subkernel, list(dict.fromkeys(s.operands[0] for s in scalars if s.op == "where"))
    uniform = _uniform(writer, name, masks) if conditions else set()
    conditions = [condition for condition in conditions if condition in uniform]
    branching = conditions[-_MOST_BRANCHES:] if hint(subkernel.x.size * subkernel.r.size) >= _WORTH_COPIES else []
    with ExitStack() as stack:
        if conditions:
            stack.enter_context(writer.block())
            writer.line(f"const i64 {name} = {bounds[0]};")
            writer.compute(writer.missing(conditions))
        writer.blends = {
            condition: stack.enter_context(_both_ways(writer, condition))
            if condition in branching
            else writer.assign("const int", f"opaque({writer.names[condition]} ? -1 : 0)", "mask")
            for condition in conditions
        }
        with writer.loop(name, *bounds, pragma=f"simd{clauses}" + " reduction(|:bad)" * subkernel.validates):
            yield
        writer.blends = {}
