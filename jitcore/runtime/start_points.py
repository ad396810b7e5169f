"""Finds the cache entry that serves a segment, records a new one, or leaves the segment to plain Python.

A *start point* is a position at which segments start. The start of the call is one, and `cache.py` has its subclass.
The others follow boundaries, and `segments.py` has theirs.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

from jitcore._process import closes_its_blocks, extra_threads
from jitcore.compiler.compilation import Compilation
from jitcore.errors import TraceError
from jitcore.frontend import FallbackReason, Recording, ShapeProfile, Stopped
from jitcore.frontend.segments.recorder import Segment, SegmentRecorder
from jitcore.frontend.segments.sites import Site
from jitcore.interpreter import MISSING, Frame, exceptions
from jitcore.interpreter.frame import Exit, Suspended
from jitcore.interpreter.stack import call_with_room
from jitcore.ir.trace import Trace, specialize_trace
from jitcore.logs import compiling
from jitcore.options import Options
from jitcore.runtime import reasons
from jitcore.runtime.compiling import EntryCompiler
from jitcore.runtime.contention import Contention
from jitcore.runtime.entry import Entry, Failure, Rejection
from jitcore.runtime.joining import Joiner
from jitcore.runtime.limits import Budget, Limits
from jitcore.runtime.pending import PendingEntry
from jitcore.runtime.rollback.collectives import CollectiveLog
from jitcore.runtime.rollback.draws import Drawer

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]  # the arguments of a prologue
Rejections = tuple[tuple[Entry, Rejection], ...]  # each entry that was tried, and why it did not serve the call
log = logging.getLogger(__name__)


def is_disabled() -> bool:
    """Return whether the environment variable JITCORE_DISABLE forbids recording."""
    return os.environ.get("JITCORE_DISABLE", "0") not in ("", "0")


class Owner(Protocol):
    """What the start points of one jitted function share. `Cache` describes each member."""

    name: str
    options: Options
    compiler: EntryCompiler
    root_site: Site
    abandoned: FallbackReason | None
    budget: Budget

    def note(self, event: str) -> None: ...

    def abandon(self, reason: FallbackReason) -> None: ...

    def run_generator(self, frame: Frame, error: BaseException | None) -> Exit: ...


def strict_error(owner: Owner, reason: FallbackReason) -> TraceError:
    return TraceError(f"{owner.name} cannot be compiled: {reason}. {reasons.advice(reason)}")


class Recorded:
    """What has come of recording one segment."""

    def __init__(self) -> None:
        self.entry: Entry | None = None
        self.fallback: FallbackReason | None = None  # set if tensor ops have run that no entry will run compiled
        self.plain: FallbackReason | None = None  # set if its entry leaves the segment to plain Python
        self.result: Any = None
        self.frames: list[Frame] | None = None  # set if the call is not over. The boundary has run.
        self.error: Exception | None = None  # what the compiler raised, which the program must not be able to catch


class StartPoint:
    """The entries for the segments that start at one point of a jitted function."""

    def __init__(self, options: Options, budget: Budget, first_reason: str) -> None:
        """Begin without entries. `first_reason` is what `explain` gives as the cause of the first recording."""
        self._first_reason = first_reason
        # The most recently used entry is first. The tuple is replaced whole, so that other threads can iterate over it.
        self.entries: tuple[Entry, ...] = ()
        self.hits = 0
        self.last: Compilation | None = None  # that of the last call, or None if the call ran in eager
        self.shape_profile = ShapeProfile(options.dynamic)
        self._limits, self._joiner = Limits(budget), Joiner()
        self._contention = Contention()
        # The generators that failed runs have drawn from. Calls that are not compiled announce that they use them too.
        self._generators: tuple[Any, ...] = ()

    # What a subclass provides

    @property
    def _owner(self) -> Owner:
        raise NotImplementedError

    def _go_on(self, entry: Entry, result: Any) -> Any:
        """Return the outcome of `call`, after an entry that is not a whole call has given `result`."""
        raise NotImplementedError

    def _run_plain(self, reason: FallbackReason, call: Call, context: AbstractContextManager[Any]) -> Any:
        """Return the outcome of `call` without compiled code. What runs has to run in `context`."""
        raise NotImplementedError

    def _run_disabled(self, call: Call) -> Any:
        """Return the outcome of `call` without compiled code, and without counting that as a fallback."""
        raise NotImplementedError

    def _run_meanwhile(self, call: Call) -> Any:
        """Return the outcome of `call` while its code is being compiled in the background."""
        return self._run_disabled(call)

    def _run_recorder(self, recorder: SegmentRecorder, call: Call) -> Any:
        """Run the segment in the recorder, and return the program's result or raise `Suspended`."""
        raise NotImplementedError

    def _after_recording(self, recorded: Recorded, call: Call) -> Any:
        """Return the outcome of `call` after a recording."""
        raise NotImplementedError

    def _absorbs(self, segment: Segment) -> bool:
        """Return whether a segment is better left to plain Python, and has been marked so."""
        return False

    # Looking for an entry

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the first entry whose guards and checks all pass. At the start of a call, return the call's result.

        The loop is the path of every hit. It is written out in one function because each Python call would add to it.
        """
        if self._contention.reason and (contended := self._contention.lasts()):
            return self._fall_back(contended, (fn, args, kwargs), None)
        rejections: Rejections = ()
        collectives = None  # the log of the collectives that failed attempts have run
        for entry in self.entries:
            try:
                found = entry.prologue(fn, args, kwargs)
            except Exception:  # something that the guards read no longer exists
                found = None
            if type(found) is not tuple:
                rejections += ((entry, found),)
                continue
            inputs, objects = found
            if entry.has_fast_path and not collectives:
                try:
                    outputs = entry.run.function(*inputs)
                except Exception as error:
                    outputs = entry.run.recover(error)
            elif type(entry) is PendingEntry:
                return self._call_pending(entry, (fn, args, kwargs), collectives)
            elif (outputs := entry.attempt(inputs, collectives)) is None:
                fallback = FallbackReason("it checks values under saved-tensor hooks", None)
                return self._fall_back(fallback, (fn, args, kwargs), collectives)
            if type(outputs) is Failure:
                rejections += ((entry, outputs),)
                collectives = outputs.collectives or collectives
                if contended := self._note_failure(entry, outputs):
                    return self._fall_back(contended, (fn, args, kwargs), collectives)
                continue
            if entry.find_conflict is None:
                result = entry.epilogue(*objects + outputs)
            elif (result := self._commit(entry, objects + outputs)) is MISSING:
                return self.call(fn, args, kwargs)
            if rejections:
                self.entries = (entry, *(other for other in self.entries if other is not entry))
            if entry.is_whole_call:
                self.hits += 1
                self.last = entry.compilation
                return result
            del found, inputs, objects, outputs  # the rest of the call may want to free them
            return self._go_on(entry, result)
        return self._miss((fn, args, kwargs), rejections, collectives)

    def _call_pending(self, entry: PendingEntry, call: Call, collectives: CollectiveLog | None) -> Any:
        """Run a segment in eager while its entry is being compiled. Once that is over, put the result in its place."""
        compiler = self._owner.compiler
        # The rest of a call is faster in eager than stepped through, so a first segment waits for the later ones.
        if collectives or not (entry.is_done if entry.is_whole_call else compiler.is_idle):
            with self._drawing(), collectives.rewind().replaying() if collectives else _NO_CONTEXT:
                return self._run_meanwhile(call)
        if entry.finished:
            self.entries = tuple(entry.finished if each is entry else each for each in self.entries)
        else:
            compiler.leave_background()
            self._drop(entry)
        return self.call(*call)

    def forget_entries(self) -> None:
        self.entries = ()
        self._limits.forget_entries()

    def _drop(self, *dropped: Entry) -> None:
        self.entries = tuple(entry for entry in self.entries if entry not in dropped)

    def _note_failure(self, entry: Entry, failure: Failure) -> FallbackReason | None:
        """Note a failed run, and return a reason if the segment now has to run as plain Python.

        That is so if its random draws could not be rewound. Another attempt would draw new numbers, and could fail on
        them in turn, which would favour some branches.
        """
        if failure.on_values and self._joiner.makes_needless(entry, failure, self.hits):
            self._drop(entry)
        self._generators = failure.generators or self._generators
        if not failure.kept_draws:
            return None
        reason = FallbackReason(
            "it checks values after drawing random numbers, as another thread draws", failure.location
        )
        self._contention.note(reason, self.hits, can_retry=False)
        return reason

    def _commit(self, entry: Entry, values: tuple[Any, ...]) -> Any:
        """Return the result of a run that depends on what it overwrites, or `MISSING` to make the run again."""
        changed, result = entry.commit(values)
        if changed is not None:
            self._note_change(changed, can_retry=result is MISSING)
        return result

    def _note_change(self, path: str, *, can_retry: bool) -> None:
        reason = FallbackReason(f"{path} changes while it runs, as it does when threads share it", None)
        self._contention.note(reason, self.hits, can_retry=can_retry)

    # When no entry serves

    def _miss(self, call: Call, rejections: Rejections, collectives: CollectiveLog | None) -> Any:
        """Run a segment that no compiled entry has served, in the recorder or as plain Python."""
        limits = self._limits
        if is_disabled():
            return self._run_disabled(call)
        if limits.reached:
            self.entries = limits.worth_trying(self.entries, self.hits)
        if reason := limits.reached or limits.known_fallback(call):
            return self._fall_back(reason, call, collectives)
        # The entry that got furthest differs least from this call. Ask now, before the call changes what guards read.
        nearest = max(rejections, key=_progress, default=None)
        cause = reasons.describe_rejection(*nearest, *call) if nearest else FallbackReason(self._first_reason, None)
        if reason := limits.refusal(cause):
            return self._fall_back(reason, call, collectives)
        if nearest and self._joiner.marks_cause(*nearest, cause):
            self._drop(nearest[0])
        failures = [(entry, why) for entry, why in rejections if isinstance(why, Failure)]
        with compiling(self._owner.name):
            recorded = self._record(call, cause, failures, collectives)
        return self._after_recording(recorded, call)

    def _fall_back(self, reason: FallbackReason, call: Call, collectives: CollectiveLog | None) -> Any:
        if not collectives:
            return self._run_plain(reason, call, self._drawing())
        with ExitStack() as context:
            context.enter_context(self._drawing())
            context.enter_context(collectives.rewind().replaying())
            return self._run_plain(reason, call, context.pop_all())

    def _drawing(self) -> AbstractContextManager[None]:
        """Return a context that keeps other threads from rewinding the generators that this function draws from."""
        return Drawer(self._generators) if self._generators else _NO_CONTEXT

    def _record(
        self,
        call: Call,
        cause: FallbackReason,
        failures: list[tuple[Entry, Failure]],
        collectives: CollectiveLog | None,
    ) -> Recorded:
        """Run a segment in the recorder, and add an entry for it. `failures` passed their guards and then failed."""
        owner, recorded, started = self._owner, Recorded(), time.perf_counter()
        self.shape_profile.failed_check_lines.update(failure.location for _, failure in failures if failure.location)
        log.info("recording %s: %s", owner.name, cause)

        def keep(segment: Segment) -> None:
            try:
                self._keep(segment, recorded, cause, failures, started, is_disturbed=recorder.was_interrupted)
            except Exception as error:
                recorded.error = error
                raise Stopped(None) from None

        # A segment that ended earlier than a failed attempt would leave that one's collectives to be made twice.
        recorder = SegmentRecorder(
            owner.root_site,
            owner.run_generator,
            keep,
            strict=owner.options.strict,
            profile=self.shape_profile,
            heeds_marks=not collectives and not owner.abandoned,
            leaves_cpu_to_torch=owner.compiler.leaves_cpu_to_torch,
        )
        recorder.abandoned = owner.abandoned if self is owner else None
        if collectives:
            recorder.builder.around = collectives.rewind().replaying
        try:
            with self._drawing():
                recorded.result = call_with_room(closes_its_blocks(self._run_recorder), recorder, call)
            if segment := recorder.last_segment(recorded.result):
                keep(segment)
        except Suspended as suspended:
            recorded.frames = suspended.frames
        except BaseException as error:
            if recorded.error:
                raise recorded.error from recorded.error.__cause__
            # As Stopped unwinds the program, cleanup code that was not meant to run yet may raise another exception.
            if recorder.has_refused and recorder.fallback and isinstance(error, (Stopped, Exception)):
                raise strict_error(owner, recorder.fallback) from None
            exceptions.blame(error, None)
            raise
        finally:
            recorder.release()
            if recorder.abandoned:
                owner.abandon(recorder.abandoned)
        if recorder.is_dropped:
            self.entries, recorded.entry = tuple(each for each in self.entries if each is not recorded.entry), None
            self._limits.count_recording()
            owner.note(f"recorded, and found where a segment has to end: {recorder.fallback or cause}")
        recorded.fallback = recorded.fallback or recorder.uncompiled
        return recorded

    def _keep(
        self,
        segment: Segment,
        recorded: Recorded,
        cause: FallbackReason,
        failures: list[tuple[Entry, Failure]],
        started: float,
        *,
        is_disturbed: bool,
    ) -> None:
        """Make the entry for a segment that has just been recorded, unless the recording is of no use."""
        owner, recording, finished = self._owner, segment.recording, time.perf_counter()
        if changed := recording.changed or _changed_generator(recording, failures):
            self._note_change(changed, can_retry=True)
        if changed or is_disturbed:
            owner.note(f"recorded, but was disturbed and not kept: {cause}")
            return
        self._limits.count_recording()
        if self._absorbs(segment):
            return
        entry = self._make_entry(segment, failures)
        if entry.fallback and entry.is_irreversible and self._joiner.marks_checks(segment):
            owner.note(f"recorded, and found where a segment has to end: {entry.fallback}")
        elif entry.fallback:
            if owner.options.strict and recording.trace:
                raise strict_error(owner, entry.fallback)
            self._limits.add_fallback(entry)
            recorded.plain = entry.fallback
            if recording.trace or self is owner:  # otherwise the recorder knows whether any ops have run
                recorded.fallback = entry.fallback
        else:
            self.entries, recorded.entry = (entry, *self.entries), entry
            owner.note(f"recorded: {cause}")
            count, times = (
                len(recording.trace.nodes if recording.trace else ()),
                (finished - started, time.perf_counter() - finished),
            )
            log.info("%s: recorded %d ops in %.2f s, compiled in %.2f s", owner.name, count, *times)

    def _make_entry(self, segment: Segment, failures: list[tuple[Entry, Failure]]) -> Entry:
        if (trace := segment.recording.trace) is None:
            return Entry(segment, None)
        for failed, failure in _failed_on(trace, failures):
            # Eager has just run the very trace that this entry failed on, so the fault is in the compiled code.
            self._drop(failed)
            fallback = FallbackReason(f"its compiled code failed with {failure.error}", failure.location)
            return Entry(segment, None, fallback)
        refusal = next((failure.error for _, failure in failures if failure.on_reserving), None)
        is_whole_call = self is self._owner and not segment.boundary
        return self._owner.compiler.entry(segment, is_whole_call=is_whole_call, refusal=refusal)


_NO_CONTEXT = nullcontext()


def _progress(rejection: tuple[Entry, Rejection]) -> float:
    """Return how far a rejected entry got: how many of its guards passed, or infinity if its trace began to run."""
    _, why = rejection
    return float("inf") if isinstance(why, Failure) else why or 0


def _failed_on(trace: Trace, failures: list[tuple[Entry, Failure]]) -> Iterator[tuple[Entry, Failure]]:
    """Yield those of `failures` whose entry was compiled from a trace like `trace`."""
    for failed, failure in failures:
        if not failure.on_numbers and failed.compilation and _same_trace(failed.compilation.source, trace):
            yield failed, failure


def _changed_generator(recording: Recording, failures: list[tuple[Entry, Failure]]) -> str:
    """Return a phrase for the generator if a recording may repeat a failed entry only because it drew other numbers."""
    drew = [(entry, failure) for entry, failure in failures if failure.generators and extra_threads()]
    return "the random number generator" if recording.trace and any(_failed_on(recording.trace, drew)) else ""


def _same_trace(first: Trace, second: Trace) -> bool:
    """Return whether two source traces print alike once each symbol is replaced by its recorded value."""
    return str(specialize_trace(first, None)) == str(specialize_trace(second, None))
