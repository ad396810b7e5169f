"""Splits a prologue into the guards that a loop has to repeat in each round, and those that it need not.

Most guards of a short segment are *invariant*: they are on classes, modules, functions and torch's global state. Once
they have passed, they hold until the program's own code runs or a segment has effects. Only what is read from the
frames may differ meanwhile.

Both parts are lines of Python that return None on a miss. As in any prologue, an error also counts as a miss.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jitcore.frontend.guards import facts
from jitcore.frontend.guards.script import PrologueScript
from jitcore.frontend.guards.variables import Line, compact_locals, words_in

FIRST_ROUND = "_first_round"  # the variable that tells the variant part whether the invariant one has just run


class SplitPrologue(NamedTuple):
    """The two parts of a prologue, each with all the reads that it needs. The invariant one has to pass first."""

    invariant: list[str]
    variant: list[str]
    frames: str  # the variable in which the variant part expects the frames
    results: list[str]  # its expressions for the inputs of the trace, and then for the objects that the epilogue takes
    namespace: dict[str, Any]


def split(script: PrologueScript, frames: str, results: list[str]) -> SplitPrologue:
    """Split a prologue that finds the `results` from its parameter `frames`."""
    varying = {frames}
    invariant, variant = list[Line](), list[Line]()
    for index, text in enumerate(script.lines):
        fact = script.facts.get(index)
        if is_guard := index in script.guard_numbers:
            variable, expression = "", script.failure_of(index)
        else:
            variable, _, expression = text.partition(" = ")
        is_variant = fact is None or not varying.isdisjoint(words_in(expression))
        if isinstance(fact, facts.DictRead) and fact.key:  # this is faster, and raises where a guard would miss
            expression = f"{expression.partition('.get(')[0]}[{fact.key}]"
        if is_variant and index in script.relaxed:
            expression = f"{FIRST_ROUND} and {expression}"
        text = f"if {expression}: return None" if is_guard else f"{variable} = {expression}" if fact else text
        line = Line(text, variable if fact else "", verbatim=not fact)
        if is_variant:
            varying.add(variable)
        else:
            invariant.append(line)
        if is_variant or not is_guard:
            variant.append(line)
    variant.append(Line(" ".join(results), verbatim=True))  # this keeps their reads and their names
    return SplitPrologue(compact_locals(invariant), compact_locals(variant)[:-1], frames, results, script.namespace)
