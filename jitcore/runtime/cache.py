"""Finds the cache entry that serves a call, records a new one, or falls back to eager."""

from __future__ import annotations

import itertools
import logging
import os
import sys
import time
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from jitcore._process import closes_its_blocks, collector_paused, extra_threads
from jitcore.compiler.compilation import Compilation
from jitcore.errors import FallbackWarning, KernelWarning, TraceError
from jitcore.executors.selection import Selection
from jitcore.frontend import FallbackReason, Recorder, Recording, ShapeProfile, Stopped
from jitcore.interpreter import MISSING, exceptions
from jitcore.ir.trace import Trace, specialize_trace
from jitcore.ir.verifier import InvalidTrace
from jitcore.options import Options
from jitcore.runtime import reasons, reserving
from jitcore.runtime.compiling import compile_trace
from jitcore.runtime.contention import Contention
from jitcore.runtime.entry import Entry, Failure, Rejection
from jitcore.runtime.rollback.collectives import CollectiveLog
from jitcore.runtime.rollback.draws import Drawer

MAX_ENTRIES = 64
Rejections = tuple[tuple[Entry, Rejection], ...]  # each entry that was tried, and why it did not serve the call
log = logging.getLogger(__name__)


def is_disabled() -> bool:
    """Return whether the environment variable JITCORE_DISABLE forbids recording."""
    return os.environ.get("JITCORE_DISABLE", "0") not in ("", "0")


class CacheInfo(NamedTuple):
    """The numbers of calls that ran compiled code, that were recorded, and that ran in eager."""

    hits: int
    misses: int
    fallbacks: int


class Cache:
    """The entries of one jitted function or module, and the statistics that `cache_info` and `explain` show."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        # The most recently used entry is first. The tuple is replaced whole, so that other threads can iterate over it.
        self.entries: tuple[Entry, ...] = ()
        self.fallback_entries: tuple[Entry, ...] = ()  # calls that pass their guards run in eager
        self.hits = self.misses = self.fallbacks = 0
        self.last: Compilation | None = None  # that of the last call, or None if the call ran in eager
        self.events: deque[str] = deque(maxlen=4 * MAX_ENTRIES)  # why calls were recorded or ran in eager
        self.shape_profile = ShapeProfile(options.dynamic)
        self._executors = Selection(options)
        self._hold_inputs = True  # see `compile_trace`
        self.reserving_obstacle: str | None = None  # why the latest entry leaves its random draws to torch
        self._contention = Contention()
        # The generators that failed runs have drawn from. Calls that are not compiled announce that they use them too.
        self._generators: tuple[Any, ...] = ()
        self._warned: set[FallbackReason] = set()

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of `fn(*args, **kwargs)`, from the first entry whose guards and checks all pass.

        The loop is the path of every hit. It is written out in one function because each Python call would add to it.
        """
        if self._contention.reason and (contended := self._contention.lasts()):
            return self._run_in_eager(contended, fn, args, kwargs, None)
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
            elif (outputs := entry.attempt(inputs, collectives)) is None:
                fallback = FallbackReason("it checks values under saved-tensor hooks", None)
                return self._run_in_eager(fallback, fn, args, kwargs, collectives)
            if type(outputs) is Failure:
                rejections += ((entry, outputs),)
                collectives = outputs.collectives or collectives
                if outputs.generators and (contended := self._note_draws(outputs)):
                    return self._run_in_eager(contended, fn, args, kwargs, collectives)
                continue
            if entry.find_conflict is None:
                result = entry.epilogue(*objects + outputs)
            elif (result := self._commit(entry, objects + outputs)) is MISSING:
                return self.call(fn, args, kwargs)
            self.hits += 1
            self.last = entry.compilation
            if rejections:
                self.entries = (entry, *(other for other in self.entries if other is not entry))
            return result
        return self._miss(fn, args, kwargs, rejections, collectives)

    def _note_draws(self, failure: Failure) -> FallbackReason | None:
        """Note a failed run that has drawn random numbers. Return a reason if the call now has to run in eager.

        Another attempt would draw new numbers, and could fail on them in turn. That would favour some branches.
        """
        self._generators = failure.generators
        if not failure.kept_draws:
            return None
        reason = FallbackReason(
            "it checks values after drawing random numbers, as another thread draws", failure.location
        )
        self._contention.note(reason, self.hits, can_retry=False)
        return reason

    def _commit(self, entry: Entry, values: tuple[Any, ...]) -> Any:
        """Return the result of a call that depends on what it overwrites, or `MISSING` to make the call again."""
        changed, result = entry.commit(values)
        if changed is not None:
            self._note_change(changed, can_retry=result is MISSING)
        return result

    def _note_change(self, path: str, *, can_retry: bool) -> None:
        reason = FallbackReason(f"{path} changes while it runs, as it does when threads share it", None)
        self._contention.note(reason, self.hits, can_retry=can_retry)

    def _miss(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rejections: Rejections,
        collectives: CollectiveLog | None,
    ) -> Any:
        """Make a call that no compiled entry has served, by recording it or in eager."""
        if is_disabled():
            return fn(*args, **kwargs)
        for entry in self.fallback_entries:
            if entry.fallback and _guards_pass(entry, fn, args, kwargs):
                return self._run_in_eager(entry.fallback, fn, args, kwargs, collectives)
        if len(self.entries) + len(self.fallback_entries) >= MAX_ENTRIES:
            limit = FallbackReason(f"it has been recorded {MAX_ENTRIES} times; explain() says why", None)
            return self._run_in_eager(limit, fn, args, kwargs, collectives)
        return self._record(fn, args, kwargs, rejections, collectives)

    def _run_in_eager(
        self,
        fallback: FallbackReason,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        collectives: CollectiveLog | None,
    ) -> Any:
        """Make the call without compiled code, or raise if the options are strict."""
        if self.options.strict:
            raise self._strict_error(fallback)
        with self._drawing(), collectives.rewind().replaying() if collectives else nullcontext():
            result = fn(*args, **kwargs)
        self._report_fallback(fallback)
        return result

    def _drawing(self) -> AbstractContextManager[None]:
        """Return a context that keeps other threads from rewinding the generators that this function draws from."""
        return Drawer(self._generators) if self._generators else nullcontext()

    def _strict_error(self, fallback: FallbackReason) -> TraceError:
        return TraceError(f"{self.name} cannot be compiled: {fallback}")

    def _report_fallback(self, fallback: FallbackReason) -> None:
        """Count a call that ran in eager, and warn the first time that its reason comes up."""
        self.fallbacks += 1
        self.last = None
        if fallback not in self._warned:
            self._warned.add(fallback)
            self.events.append(f"ran in eager: {fallback}")
            log.info("%s", message := f"{self.name} runs in eager: {fallback}")
            if fallback.location:
                warnings.warn_explicit(message, FallbackWarning, fallback.location.file, fallback.location.line)
            else:
                warnings.warn(message, FallbackWarning, stacklevel=_frames_of_ours() + 1)

    def _record(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rejections: Rejections,
        collectives: CollectiveLog | None,
    ) -> Any:
        """Make the call in the recorder, add an entry for the recording, and return the call's result."""
        failures = [(entry, why) for entry, why in rejections if isinstance(why, Failure)]
        self.shape_profile.failed_check_lines.update(failure.location for _, failure in failures if failure.location)
        # The entry that got furthest differs least from this call. Ask now, before the call changes what guards read.
        nearest = max(rejections, key=_progress, default=None)
        reason = reasons.describe_rejection(*nearest, fn, args, kwargs) if nearest else "first call"
        started = time.perf_counter()
        log.info("recording %s: %s", self.name, reason)
        recorder = Recorder(strict=self.options.strict, profile=self.shape_profile)
        if collectives:
            recorder.builder.around = collectives.rewind().replaying
        try:
            with self._drawing():
                result = closes_its_blocks(recorder.run)(fn, args, kwargs)
            recording = recorder.finish(result)
        except BaseException as error:
            # As Stopped unwinds the program, cleanup code that was not meant to run yet may raise another exception.
            if recorder.strict and recorder.fallback and isinstance(error, (Stopped, Exception)):
                raise self._strict_error(recorder.fallback) from None
            exceptions.blame(error, None)
            raise
        finally:
            recorder.release()

        if changed := recording.changed or _changed_generator(recording, failures):
            self._note_change(changed, can_retry=True)
        if changed or recorder.was_interrupted:
            self.events.append(f"recorded, but was disturbed and not kept: {reason}")
            self.misses, self.last = self.misses + 1, None
            return result
        recorded = time.perf_counter()
        entry = self._make_entry(recording, failures)
        if entry.fallback:
            if self.options.strict:
                raise self._strict_error(entry.fallback)
            self.fallback_entries += (entry,)
            self._report_fallback(entry.fallback)
            return result
        self.entries = (entry, *self.entries)
        self.events.append(f"recorded: {reason}")
        times = recorded - started, time.perf_counter() - recorded
        log.info("%s: recorded %d ops in %.2f s, compiled in %.2f s", self.name, len(recorder.builder.nodes), *times)
        self.misses += 1
        self.last = entry.compilation
        return result

    @closes_its_blocks
    @collector_paused()
    def _make_entry(self, recording: Recording, failures: list[tuple[Entry, Failure]]) -> Entry:
        """Return the entry for a recording. `failures` are the entries that passed their guards and then failed."""
        trace = recording.trace
        if trace is None:
            return Entry(recording, None)
        for failed, failure in _failed_on(trace, failures):
            # Eager has just run the very trace that this entry failed on, so the fault is in the compiled code.
            self.entries = tuple(entry for entry in self.entries if entry is not failed)
            fallback = FallbackReason(f"its compiled code failed with {failure.error}", failure.location)
            return Entry(recording, None, fallback)
        self._note_obstacle(trace, failures)
        entry = self._compile(recording, trace)
        if entry.fallback and trace.dynamic_values and not trace.frozen:  # it may still compile without symbolic sizes
            self.events.append(f"kept its sizes fixed: {entry.fallback}")
            entry = self._compile(recording, replace(trace, frozen=True))
        return entry

    def _note_obstacle(self, trace: Trace, failures: list[tuple[Entry, Failure]]) -> None:
        """Note what would keep this call's kernels from drawing eager's random numbers, if anything does."""
        refusals = (failure.error for _, failure in failures if failure.on_reserving)
        self.reserving_obstacle = next(refusals, None) or reserving.obstacle(trace.devices())

    def _compile(self, recording: Recording, trace: Trace) -> Entry:
        """Return an entry that runs `trace` compiled, or one that falls back to eager if compiling fails."""
        # The reference is weak so that an autograd graph does not keep the cache alive.
        stop_holding_inputs = weakref.WeakMethod(self._stop_holding_inputs)
        try:
            compilation = compile_trace(
                trace,
                self._executors,
                self.options.passes,
                hold_inputs=self._hold_inputs,
                may_reserve=self.reserving_obstacle is None,
                on_overwritten_input=lambda: (method := stop_holding_inputs()) and method(),
            )
            return Entry(recording, compilation)
        except Exception as error:
            # The user has to see a warning that their filter has made an error, and a fault in a pass of their own.
            may_be_users_pass = self.options.passes and isinstance(error, (InvalidTrace, TypeError))
            if isinstance(error, KernelWarning) or may_be_users_pass:
                raise
            log.debug("compiling %s failed", self.name, exc_info=True)
            location = next((node.location for node in trace.nodes), None)
            fallback = FallbackReason(f"compiling it failed with {type(error).__name__}: {error}", location)
            return Entry(recording, None, fallback)

    def _stop_holding_inputs(self) -> None:
        """Drop all compiled entries, and compile later ones so that their backward reads only what eager's would."""
        self._hold_inputs, self.entries = False, ()


def _frames_of_ours() -> int:
    """Return how many frames lie between the caller and the program's call of the jitted function, both included."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return sum(1 for _ in itertools.takewhile(lambda frame: frame.f_globals.get("__package__") == __package__, frames))


def _guards_pass(entry: Entry, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        return type(entry.prologue(fn, args, kwargs)) is tuple
    except Exception:  # something that the guards read no longer exists
        return False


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
