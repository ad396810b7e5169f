"""Finds, during one recording, a branch whose rounds each go their own way.

A trace through such a loop holds one of 2^n paths, which the next call is unlikely to take. It is better not to finish
recording it, and to make the branch a boundary at once.
"""

from __future__ import annotations

from collections import Counter

from jitcore.frontend.builder import Builder
from jitcore.frontend.guards.sources import GuardSource
from jitcore.frontend.segments.sites import Position
from jitcore.ir import checks, traits
from jitcore.ir.traits import Trait

INDEPENDENT_ROUNDS = 4  # a branch that goes its own way in this many has more paths than are worth a trace each


class Branches:
    """The outcomes of the branches on values in one recording."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._outcomes: dict[Position, Counter[bool]] = {}
        # Those that have gone both ways on data that is new in each call. If one comes again, it is no loop's exit.
        self.erratic: set[Position] = set()
        self._judged: set[Position] = set()

    def observe(self, position: Position) -> None:
        """Take note of an instruction that has just appended nodes to the trace."""
        node = self._builder.nodes[-1]
        if node.op is not checks.CHECK or type(outcome := node.args[1]) is not bool:
            return
        outcomes = self._outcomes.setdefault(position, Counter())
        outcomes[outcome] += 1
        if len(outcomes) > 1 and outcomes.total() + 1 >= INDEPENDENT_ROUNDS and position not in self._judged:
            self._judged.add(position)
            if self._is_new_in_each_call():
                self.erratic.add(position)

    def _is_new_in_each_call(self) -> bool:
        """Return whether the last node depends on an argument or on a draw, and not only on a schedule or a buffer."""
        builder = self._builder
        needed = set(builder.nodes[-1].inputs)
        for node in reversed(builder.nodes):
            if not needed.isdisjoint((*node.outputs, *node.writes)):
                if traits.has(node, Trait.DRAWS):
                    return True
                needed.update(node.inputs)
        return any(_is_argument(builder.sources.get(obj)) for value, obj in builder.inputs.items() if value in needed)


def _is_argument(source: GuardSource | None) -> bool:
    """Return whether an object is in the call's arguments, other than as a parameter or a buffer of a module."""
    while source and source.parent and not source.is_module_state:
        source = source.parent
    return source is not None and source.expression.startswith(("args[", "kwargs["))
