"""Guards one fact about many tensors in a single line, such as that none of a model's parameters has a hook.

A training step reads hundreds of tensors. Its prologue runs with cold caches, so it pays for each line that it has.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from jitcore._torch import autograd
from jitcore.frontend.guards.facts import PlainTest
from jitcore.frontend.guards.tracker import SourceTracker
from jitcore.ir.printer import tuple_source


class Lack(NamedTuple):
    """Something that a plain tensor may lack. `read` gives a false value then, and runs none of the program's code."""

    read: Callable[[Any], Any]
    what: str


ATTRIBUTES = Lack(vars, "attributes of its own")
HISTORY = Lack(attrgetter("grad_fn"), "a history")
HOOKS = {
    table: Lack(attrgetter(table.__name__), "hooks") for table in (autograd.GRADIENT_HOOKS, autograd.ACCUMULATION_HOOKS)
}


class Batches:
    """The tensors of one recording that have been found to lack something."""

    def __init__(self, sources: SourceTracker) -> None:
        self._sources = sources
        self._variables: dict[Lack, dict[str, None]] = defaultdict(dict)

    def lacks(self, tensor: Any, lack: Lack) -> bool:
        """Return whether a plain tensor lacks something. If so, guard that it does at the start of each call."""
        if lack.read(tensor):
            return False
        if source := self._sources.get(tensor):
            self._variables[lack][source.variable] = None
        return True

    def guard(self) -> None:
        """Write the guards, once the call has ended."""
        constant = self._sources.script.constant
        for lack, variables in self._variables.items():
            failure = f"{constant(any)}({constant(map)}({constant(lack.read, 'read')}, {tuple_source([*variables])}))"
            self._sources.guard(failure, f"no tensor that lacked {lack.what} now has any", fact=PlainTest(failure))
