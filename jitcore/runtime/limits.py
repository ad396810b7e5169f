"""Decides when a start point stops recording, and keeps its misses cheap from then on."""

from __future__ import annotations

from collections import Counter
from typing import Any

from jitcore.frontend import FallbackReason
from jitcore.ir.trace import Location
from jitcore.runtime.entry import Entry

# After this many recordings that fell back for one reason, the start point records ever more rarely.
_FALLBACKS_IN_A_ROW = 3
# A recursive function has a start point for each path of calls, so all together get only this multiple of the limit.
_START_POINTS = 16
_WINDOW = 8  # misses, after which a start point at its limit sets aside the entries that have not hit in that time
_RETRY = 1024  # misses, after which it tries them all again


class Budget:
    """What all the start points of one function have recorded."""

    def __init__(self, max_recordings: int) -> None:
        self.max_recordings, self.recordings = max_recordings, 0
        # The lines whose guards have brought a start point to its limit. Each later one that reaches such a line would
        # otherwise make as many recordings again.
        self.exhausted: dict[Location, FallbackReason] = {}


class Limits:
    """The recordings that one start point has made, and the entries of those that fell back."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.recordings = 0
        self.reached: FallbackReason | None = None  # set once the start point has stopped recording
        self._fallback_entries: tuple[Entry, ...] = ()  # calls that pass their guards run in eager
        self._fallbacks: Counter[FallbackReason] = Counter()
        self._pause = 0  # how many more misses run in eager for the reason of the latest fallback
        self._set_aside: tuple[Entry, ...] = ()
        self._misses = self._earlier_hits = 0

    def count_recording(self) -> None:
        self.recordings += 1
        self._budget.recordings += 1

    def add_fallback(self, entry: Entry) -> None:
        assert entry.fallback
        self._fallback_entries = (entry, *self._fallback_entries)
        self._fallbacks[entry.fallback] += 1
        if (excess := self._fallbacks[entry.fallback] - _FALLBACKS_IN_A_ROW) >= 0:
            self._pause = 16 * 8**excess

    def known_fallback(self, call: tuple[Any, ...]) -> FallbackReason | None:
        """Return why a recording of this call would fall back, or very likely would, if earlier ones tell."""
        if self._pause > 0:
            self._pause -= 1
            return self._fallback_entries[0].fallback
        return next((entry.fallback for entry in self._fallback_entries if _guards_pass(entry, call)), None)

    def refusal(self, cause: FallbackReason) -> FallbackReason | None:
        """Return a reason if there is to be no recording for a miss with this `cause`, nor any later one."""
        limit, exhausted = self._budget.max_recordings, self._budget.exhausted
        if self._budget.recordings >= _START_POINTS * limit:
            self.reached = FallbackReason(f"it has been recorded {_START_POINTS * limit} times in all", None)
        elif self.recordings >= limit:
            times = "once" if self.recordings == 1 else f"{self.recordings} times"
            self.reached = cause._replace(reason=f"it has been recorded {times}, and {cause.reason}")
            if cause.location:
                self.reached = exhausted.setdefault(cause.location, self.reached)
        elif cause.location in exhausted and self.recordings > 1:
            self.reached = exhausted[cause.location]
        return self.reached

    def worth_trying(self, entries: tuple[Entry, ...], hits: int) -> tuple[Entry, ...]:
        """Count a miss after the limit, and return the entries to try from now on. `hits` counts all hits."""
        self._misses += 1
        if self._misses % _RETRY == 0:
            entries, self._set_aside, self._earlier_hits = entries + self._set_aside, (), hits
        elif self._misses % _WINDOW == 0:
            # The entries that have hit are the first ones.
            recent, self._earlier_hits = hits - self._earlier_hits, hits
            entries, self._set_aside = entries[:recent], entries[recent:] + self._set_aside
        return entries

    def forget_entries(self) -> None:
        self._set_aside = ()


def _guards_pass(entry: Entry, call: tuple[Any, ...]) -> bool:
    try:
        return type(entry.prologue(*call)) is tuple
    except Exception:  # something that the guards read no longer exists
        return False
