"""Compiles a prologue into the callable that runs an entry's guards.

The *plain* prologue is the script as it was written, with a line for each read and guard. A long one is wrapped in a
`QuickPrologue`, which steps through the script in its first few calls, and then runs a pruned form of it. The plain
prologue is compiled only if a call needs it: to explain a miss, or because the pruned form cannot decide.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from jitcore._process import cached_property
from jitcore.frontend.guards import versions
from jitcore.frontend.guards.baseline import Baseline, Changes
from jitcore.frontend.guards.pruning import GuardFailed, PrunedPrologue, prune
from jitcore.frontend.guards.script import PrologueScript
from jitcore.frontend.guards.stepping import SteppedPrologue
from jitcore.ir import codegen

# A prologue with fewer lines than this costs less to run than the bookkeeping of a `QuickPrologue`.
MIN_LINES = 100
# Pruning costs as much as a hundred runs of the prologue, so it waits until the entry has had this many hits.
PLAIN_HITS = 2
# The most calls that step through the script. An entry that keeps missing, or cannot be pruned, is compiled after that.
STEPPED_CALLS = 8
# The fewest hits between two renewals of the baseline. A dict that changes in each call then costs only its own guards,
# and not a new baseline each time.
RENEWAL_HITS = 32


def compile_prologue(script: PrologueScript, parameters: list[str], result: str) -> tuple[Callable[..., Any], str]:
    """Return the callable that runs the guards and then evaluates `result`, and the source of the plain prologue."""
    if len(script.lines) < MIN_LINES:
        return script.finish(parameters, result)
    source = script.source(parameters, result)
    define = partial(codegen.define, script.name, source, script.namespace)
    stepped = SteppedPrologue(script, parameters, result)
    return QuickPrologue(define, stepped, partial(prune, script, parameters, result)), source


def plain_form(prologue: Callable[..., Any]) -> Any:
    """Return the plain prologue behind a result of `compile_prologue`. `trace.prologue` shows its source."""
    return prologue.plain if isinstance(prologue, QuickPrologue) else prologue


class QuickPrologue:
    """A faster stand-in for the prologue `plain`, which hits for exactly the same calls.

    It runs the pruned prologue, and runs `plain` only where that has no answer. If several guards fail, the two may
    return the numbers of different ones.

    Threads need no lock. A call reads the baseline once, and a baseline from any earlier hit is as sound as the latest.
    But an item that another thread replaces just after its dict's version was compared escapes that call's guards.
    """

    def __init__(
        self, define: Callable[[], Callable[..., Any]], stepped: SteppedPrologue, prune: Callable[[], PrunedPrologue]
    ) -> None:
        self._define = define
        self._stepped: SteppedPrologue | None = stepped
        self._prune: Callable[[], PrunedPrologue] | None = prune
        self._state: tuple[PrunedPrologue, Baseline] | None = None
        self._calls = self._hits = self._next_renewal = 0

    @cached_property
    def plain(self) -> Callable[..., Any]:
        return self._define()

    def __call__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (state := self._state) is None:
            return self._warm_up(fn, args, kwargs)
        pruned, baseline = state
        changed: Changes = {}
        try:
            found = pruned.function(fn, args, kwargs, baseline, changed)
        except GuardFailed as failure:
            return failure.args[0]
        except Exception:  # a read that pruning made cheaper has raised, so the plain prologue decides
            found = None
        if type(found) is int:
            return found
        # Otherwise `found` holds the prologue's result and the unversioned objects.
        if found is None or not baseline.are_distinct(found[1], changed):
            return self.plain(fn, args, kwargs)
        self._hits += 1
        if changed and self._hits >= self._next_renewal:
            self._next_renewal = self._hits + RENEWAL_HITS
            self._state = pruned, baseline.renewed(changed)
        return found[0]

    def _warm_up(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the whole script, and prune it once it has hit often enough."""
        stepped, self._calls = self._stepped, self._calls + 1
        if self._calls >= STEPPED_CALLS:
            self._stepped = None
        found = (stepped or self.plain)(fn, args, kwargs)
        if type(found) is tuple and (prune := self._prune):
            self._hits += 1
            if self._hits >= PLAIN_HITS:
                self._prune = self._stepped = None
                if versions.are_reliable():
                    pruned = prune()
                    self._state = pruned, Baseline.blank(pruned.dict_count, pruned.constants)
        return found
