"""Finds or records the entry for a call."""

from __future__ import annotations

import logging
import os
import time
import warnings
import weakref
from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from jitcore._process import without_collecting
from jitcore.compiler.compilation import Compilation
from jitcore.errors import FallbackWarning, KernelWarning, TraceError
from jitcore.executors.selection import Selection
from jitcore.frontend import FallbackReason, Recorder, Recording, ShapeProfile, Stopped
from jitcore.interpreter import exceptions
from jitcore.ir.trace import Trace, specialize_trace
from jitcore.ir.verifier import InvalidTrace
from jitcore.options import Options
from jitcore.runtime import reasons
from jitcore.runtime.compiling import compile_trace
from jitcore.runtime.entry import Entry, Failure
from jitcore.runtime.rollback.collectives import CollectiveLog

MAX_ENTRIES = 64
Rejections = tuple[tuple[Entry, Any], ...]  # each entry that was tried, and why it did not serve
log = logging.getLogger(__name__)


def is_disabled() -> bool:
    return os.environ.get("JITCORE_DISABLE", "0") not in ("", "0")


class CacheInfo(NamedTuple):
    """Calls that ran compiled code, that were recorded, and that ran in eager."""

    hits: int
    misses: int
    fallbacks: int


class Cache:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.entries: tuple[Entry, ...] = ()  # replaced whole, so that other threads can iterate over it
        self.fallback_entries: tuple[Entry, ...] = ()
        self.hits = self.misses = self.fallbacks = 0
        self.last: Compilation | None = None
        self.history: deque[str] = deque(maxlen=4 * MAX_ENTRIES)
        self.sizes_seen = ShapeProfile(options.dynamic)
        self._executors = Selection(options)
        self._hold_inputs = True
        self._warned: set[FallbackReason] = set()

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rejections: Rejections = ()
        collectives = None
        for entry in self.entries:
            try:
                found = entry.prologue(fn, args, kwargs)
            except Exception:  # something that it reads is no longer there to read
                found = None
            if type(found) is not tuple:
                rejections += ((entry, found),)
                continue
            inputs, objects = found
            if entry.direct and not collectives:
                try:
                    outputs = entry.run.function(*inputs)
                except Exception as error:
                    outputs = entry.run.failed(error)
            elif (outputs := entry.attempt(inputs, collectives)) is None:
                fallback = FallbackReason("it checks values under saved-tensor hooks", None)
                return self._in_eager(fallback, fn, args, kwargs, collectives)
            if type(outputs) is Failure:
                rejections += ((entry, outputs),)
                collectives = outputs.collectives or collectives
                continue
            result = entry.epilogue(*objects + outputs)
            self.hits += 1
            self.last = entry.compilation
            if rejections:
                self.entries = (entry, *(other for other in self.entries if other is not entry))
            return result
        if is_disabled():
            return fn(*args, **kwargs)
        for entry in self.fallback_entries:
            if entry.fallback and type(_admit(entry, fn, args, kwargs)) is tuple:
                return self._in_eager(entry.fallback, fn, args, kwargs, collectives)
        if len(self.entries) + len(self.fallback_entries) >= MAX_ENTRIES:
            limit = FallbackReason(f"it has been recorded {MAX_ENTRIES} times; explain() says why", None)
            return self._in_eager(limit, fn, args, kwargs, collectives)
        return self._record(fn, args, kwargs, rejections, collectives)

    def _in_eager(
        self,
        fallback: FallbackReason,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        collectives: CollectiveLog | None,
    ) -> Any:
        if self.options.strict:
            raise self._error(fallback)
        with collectives.rewound().while_behind() if collectives else nullcontext():
            result = fn(*args, **kwargs)
        self._fell_back(fallback)
        return result

    def _error(self, fallback: FallbackReason) -> TraceError:
        return TraceError(f"{self.name} cannot be compiled: {fallback}")

    def _fell_back(self, fallback: FallbackReason) -> None:
        self.fallbacks += 1
        self.last = None
        if fallback not in self._warned:
            self._warned.add(fallback)
            self.history.append(f"ran in eager: {fallback}")
            log.info("%s", message := f"{self.name} runs in eager: {fallback}")
            if fallback.location:
                warnings.warn_explicit(message, FallbackWarning, fallback.location.file, fallback.location.line)
            else:
                warnings.warn(message, FallbackWarning, stacklevel=5)

    def _record(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rejections: Rejections,
        collectives: CollectiveLog | None,
    ) -> Any:
        self.sizes_seen.unsteady.update(why.location for _, why in rejections if type(why) is Failure and why.location)
        # The entry that got furthest differs least. What it saw has to be looked at before the call changes it.
        nearest = max(rejections, key=_progress, default=None)
        reason, started = reasons.why(*nearest, fn, args, kwargs) if nearest else "first call", time.perf_counter()
        log.info("recording %s: %s", self.name, reason)
        recorder = Recorder(strict=self.options.strict, profile=self.sizes_seen)
        if collectives:
            recorder.builder.around = collectives.rewound().while_behind
        try:
            result = recorder.run(fn, args, kwargs)
            recording = recorder.finish(result)
        except BaseException as error:
            # Cleanup code that was not meant to run yet may have raised over the Stopped.
            if recorder.strict and recorder.fallback and isinstance(error, (Stopped, Exception)):
                raise self._error(recorder.fallback) from None
            exceptions.blame(error, None)
            raise
        finally:
            recorder.release()
        recorded = time.perf_counter()
        with without_collecting():
            entry = self._compile(recording, rejections)
        if entry.fallback:
            if self.options.strict:
                raise self._error(entry.fallback)
            self.fallback_entries += (entry,)
            self._fell_back(entry.fallback)
            return result
        self.entries = (entry, *self.entries)
        self.history.append(f"recorded: {reason}")
        times = recorded - started, time.perf_counter() - recorded
        log.info("%s: recorded %d ops in %.2f s, compiled in %.2f s", self.name, len(recorder.builder.nodes), *times)
        self.misses += 1
        self.last = entry.compilation
        return result

    def _compile(self, recording: Recording, rejections: Rejections) -> Entry:
        if recording.trace is None:
            return Entry(recording, None)
        for failed, failure in rejections:
            # The same trace again, and eager ran it: the fault was the compiled code's.
            if (
                type(failure) is Failure
                and not failure.on_numbers
                and failed.compilation
                and _as_recorded(failed.compilation.source) == _as_recorded(recording.trace)
            ):
                self.entries = tuple(entry for entry in self.entries if entry is not failed)
                return Entry(
                    recording, None, FallbackReason(f"its compiled code failed with {failure.error}", failure.location)
                )
        entry = self._build(recording, recording.trace)
        if entry.fallback and recording.trace.varying and not recording.trace.frozen:
            self.history.append(f"kept its sizes fixed: {entry.fallback}")
            entry = self._build(recording, replace(recording.trace, frozen=True))
        return entry

    def _build(self, recording: Recording, trace: Trace) -> Entry:
        forget = weakref.WeakMethod(self._stop_holding_inputs)
        try:
            compilation = compile_trace(
                trace,
                self._executors,
                self.options.passes,
                hold_inputs=self._hold_inputs,
                on_overwritten_input=lambda: (method := forget()) and method(),
            )
            return Entry(recording, compilation)
        except Exception as error:
            if isinstance(error, KernelWarning) or (
                self.options.passes and isinstance(error, (InvalidTrace, TypeError))
            ):
                raise
            log.debug("compiling %s failed", self.name, exc_info=True)
            where = next((node.location for node in trace.nodes), None)
            return Entry(
                recording, None, FallbackReason(f"compiling it failed with {type(error).__name__}: {error}", where)
            )

    def _stop_holding_inputs(self) -> None:
        self._hold_inputs, self.entries = False, ()


def _admit(entry: Entry, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The entry's inputs, or the number of the guard that failed."""
    try:
        return entry.prologue(fn, args, kwargs)
    except Exception:  # something that it reads is no longer there to read
        return None


def _progress(rejection: tuple[Entry, Any]) -> float:
    entry, why = rejection
    return 2 if type(why) is Failure else (why or 0) / len(entry.guards)


def _as_recorded(source: Trace) -> str:
    return str(specialize_trace(source, None))
