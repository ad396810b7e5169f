"""Makes the callable that runs an entry's guards: the prologue itself, or its pruned form with the prologue behind."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from jitcore.frontend.guards import versions
from jitcore.frontend.guards.baseline import Baseline, Changes
from jitcore.frontend.guards.pruning import GuardFailed, Pruned, prune
from jitcore.frontend.script import Script

# A shorter prologue costs less than the bookkeeping here.
MIN_LINES = 100
# Pruning costs as much as a hundred runs of the prologue, so it waits until the entry has been of use.
PLAIN_HITS = 2
# The fewest hits between two renewals of the baseline, so that a dict which changes in each call costs only its check.
RENEWAL_HITS = 32


def finish(script: Script, parameters: list[str], result: str) -> tuple[Callable[..., Any], str]:
    """Return the callable that runs a prologue's guards and gives `result`, and the prologue's readable source."""
    plain, source = script.finish(parameters, result)
    if len(script.lines) < MIN_LINES:
        return plain, source
    return QuickPrologue(plain, partial(prune, script, parameters, result)), source


def plain_form(prologue: Callable[..., Any]) -> Any:
    """Return the function whose source `trace.prologue` shows."""
    return prologue.plain if isinstance(prologue, QuickPrologue) else prologue


class QuickPrologue:
    """A callable that hits where the prologue `plain` hits, and runs it wherever the pruned form has no answer.

    If several guards fail, it may give the number of another one than `plain` does.
    Threads need no lock. A call reads the baseline once, and a baseline from any earlier hit is as sound as the latest.
    """

    __slots__ = ("_hits", "_next_renewal", "_prune", "_state", "plain")

    def __init__(self, plain: Callable[..., Any], prune: Callable[[], Pruned]) -> None:
        self.plain = plain
        self._prune: Callable[[], Pruned] | None = prune
        self._state: tuple[Pruned, Baseline] | None = None
        self._hits = self._next_renewal = 0

    def __call__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (state := self._state) is None:
            return self._warm_up(fn, args, kwargs)
        pruned, baseline = state
        changed: Changes = {}
        try:
            found = pruned.function(fn, args, kwargs, baseline, changed)
        except GuardFailed as failure:
            return failure.args[0]
        except Exception:
            found = None
        if type(found) is int:
            return found
        if found is None or not baseline.are_distinct(found[1], changed):
            return self.plain(fn, args, kwargs)
        self._hits += 1
        if changed and self._hits >= self._next_renewal:
            self._next_renewal = self._hits + RENEWAL_HITS
            self._state = pruned, baseline.renewed(changed)
        return found[0]

    def _warm_up(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = self.plain(fn, args, kwargs)
        if type(found) is tuple and (prune := self._prune):
            self._hits += 1
            if self._hits >= PLAIN_HITS:
                self._prune = None
                if versions.are_reliable():
                    pruned = prune()
                    self._state = pruned, Baseline.blank(pruned.dict_count, pruned.constants)
        return found
