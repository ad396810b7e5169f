"""The cache of one jitted function: the start point of its calls, and the statistics of those calls."""

from __future__ import annotations

import itertools
import logging
import sys
import threading
import traceback
import warnings
from collections import deque
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from jitcore.errors import FallbackWarning
from jitcore.frontend import FallbackReason
from jitcore.frontend.segments.recorder import SegmentRecorder
from jitcore.frontend.segments.sites import Site
from jitcore.interpreter.frame import Exit, Frame
from jitcore.options import Options
from jitcore.runtime import reasons
from jitcore.runtime.compiling import EntryCompiler
from jitcore.runtime.entry import Entry
from jitcore.runtime.limits import Budget
from jitcore.runtime.segments import Tally, run_frames
from jitcore.runtime.start_points import Call, Recorded, StartPoint, strict_error

_MAX_EVENTS = 256
# If the boundaries in one call of a function cost more microseconds than this and than its ops, it is left to CPython.
_MAX_OVERHEAD = 4000
_MEANWHILE = "ran in eager: it was being compiled in the background"
log = logging.getLogger(__name__)


class CacheInfo(NamedTuple):
    """The numbers of calls in which nothing was recorded, in which something was, and that ran ops as plain Python."""

    hits: int
    misses: int
    fallbacks: int


class CurrentTally(threading.local):
    """The tally of the call that this thread is running, for the generators that C code advances in it."""

    tally: Tally | None = None


class Cache(StartPoint):
    """The entries of one jitted function or module, and the statistics that `cache_info` and `explain` show."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options, self.budget = name, options, Budget(options.max_recordings)
        super().__init__(options, self.budget, "first call")
        self.misses = self.fallbacks = 0
        self.last_run = 0  # of several caches, the one that was called last has the largest
        self.events: deque[str] = deque(maxlen=_MAX_EVENTS)  # why calls were recorded or ran in eager
        self.note = self.events.append
        self.compiler = EntryCompiler(options, self.note, self._drop_all_entries)
        self.root_site = Site()
        self.abandoned: FallbackReason | None = None  # set by `abandon`
        self._current = CurrentTally()
        self._last_segments: list[Entry] = []
        self._warned: set[FallbackReason] = set()

    @property
    def last_segments(self) -> list[Entry]:
        """The entries that the last call ran, if it had a boundary."""
        segments = self._last_segments
        return segments if segments and self.last and segments[-1].compilation is self.last else []

    def abandon(self, reason: FallbackReason) -> None:
        """Record no more boundaries. From now on, a call runs in eager unless one recording covers all of it."""
        self.entries = tuple(entry for entry in self.entries if entry.is_whole_call)
        self._limits.forget_entries()
        self.abandoned = self.abandoned or reason

    def _drop_all_entries(self) -> None:
        for start in (self, *(start for site in self.root_site.subtree() for start in site.start_points.values())):
            start.forget_entries()

    def run_generator(self, frame: Frame, error: BaseException | None) -> Exit:
        """Run a generator's frame, in segments of its own, until it yields or returns."""
        frame.site = frame.site or self.root_site.child(-1, frame)
        try:
            return run_frames(self, [frame], self._current.tally or Tally(), error=error)
        finally:
            del error  # its traceback leads back to this frame

    @property
    def _owner(self) -> Cache:
        return self

    def _run_disabled(self, call: Call) -> Any:
        return call[0](*call[1], **call[2])

    def _run_meanwhile(self, call: Call) -> Any:
        result = self._run_disabled(call)
        self.last, self.fallbacks = None, self.fallbacks + 1
        if _MEANWHILE not in self.events:
            self.note(_MEANWHILE)
        return result

    def _go_on(self, entry: Entry, result: Any) -> Any:
        tally = Tally()
        tally.entries[entry] = None
        return self._finish_call(result, tally, at_boundary=True)

    def _run_plain(self, reason: FallbackReason, call: Call, context: AbstractContextManager[Any]) -> Any:
        with context:
            if self.options.strict:
                raise strict_error(self, reason)
            result = call[0](*call[1], **call[2])
        self.last = None
        self._report_fallback(reason, "runs in eager")
        return result

    def _run_recorder(self, recorder: SegmentRecorder, call: Call) -> Any:
        return recorder.run(*call)

    def _after_recording(self, recorded: Recorded, call: Call) -> Any:
        if recorded.frames:
            (tally := Tally()).add(recorded)
            return self._finish_call(recorded.frames, tally, at_boundary=False)
        self.last = recorded.entry.compilation if recorded.entry else None
        if recorded.fallback:
            self._report_fallback(recorded.fallback, "runs in eager")
        else:
            self.misses += 1
        return recorded.result

    def _finish_call(self, frames: Any, tally: Tally, *, at_boundary: bool) -> Any:
        """Run a call from its first boundary on, count it, and return its result."""
        outer, self._current.tally = self._current.tally, tally
        try:
            result = run_frames(self, frames, tally, at_boundary=at_boundary).value
        finally:
            self._current.tally = outer
        self._last_segments = segments = [*tally.entries]
        self.last = segments[-1].compilation if segments else None
        if tally.fallback:
            self._report_fallback(tally.fallback, "runs partly in eager")
        elif tally.has_recorded:
            self.misses += 1
        else:
            self.hits += 1
        if tally.costs and not tally.has_recorded:
            self._leave_to_cpython(tally)
        return result

    def _leave_to_cpython(self, tally: Tally) -> None:
        """Make one boundary of each function whose many boundaries have cost more than compiling it can gain."""
        for site in [site for site, cost in tally.costs.items() if cost > _MAX_OVERHEAD and not site.code.is_generator]:
            cost, work = (sum(table.get(each, 0) for each in site.subtree()) for table in (tally.costs, tally.work))
            is_outermost = site.caller and site.caller.site is self.root_site
            if cost < work or (self.options.strict and (work or is_outermost)):
                continue
            site.plain = f"{site.location(0).function} has many boundaries, and little tensor work between them"
            self._drop_all_entries()
            if is_outermost:
                self._limits.reached = FallbackReason(site.plain, site.location(0))

    def _report_fallback(self, fallback: FallbackReason, what: str) -> None:
        """Count a call that ran tensor ops as plain Python, and warn the first time that its reason comes up."""
        self.fallbacks += 1
        if fallback not in self._warned:
            self._warned.add(fallback)
            self.note(f"{what.replace('runs', 'ran')}: {fallback}")
            log.info("%s", message := f"{self.name} {what}: {fallback}. {reasons.advice(fallback)}")
            if fallback.location:
                warnings.warn_explicit(message, FallbackWarning, fallback.location.file, fallback.location.line)
            else:
                warnings.warn(message, FallbackWarning, stacklevel=_frames_of_ours() + 1)


def _frames_of_ours() -> int:
    """Return how many frames lie between the caller and the program's call of the jitted function, both included."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return sum(1 for _ in itertools.takewhile(lambda frame: frame.f_globals.get("__package__") == __package__, frames))
