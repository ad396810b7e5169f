"""Every change that jitcore makes to the state of the whole Python process, each undone when its block ends.

The state follows from the set of open blocks, and `_update` makes it so whenever that set changes. So blocks may end
in any order and in any thread, and one that an interrupt or a fork has cut short only has to be taken out of the set.

Changes to torch's own global state are in `jitcore._torch`. This module may import only the standard library, because
`executors/triton/standalone.py` pastes its source into reproducer scripts.
"""

from __future__ import annotations

import _thread
import functools
import gc
import logging
import os
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_MAX_IMPORT_SECONDS = 30
_YOUNG_COLLECTIONS = 200  # twenty times Python's default
_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()
# Returns the number of threads that Python has started and that are still running. The main thread is not among them.
extra_threads = _thread._count


def new_lock() -> threading.RLock:
    """Return a reentrant lock that is free in a forked child, unless the thread that forked was holding it."""
    _LOCKS.add(lock := threading.RLock())
    return lock


class cached_property(functools.cached_property[R]):
    """`functools.cached_property` without the lock of Python 3.11, which a forked child could find held for ever."""

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value


@dataclass(eq=False)
class _Block:
    """An open block, and what it asks of the process."""

    is_quiet: bool = False
    pauses_collector: bool = False
    is_interpreting: bool = False
    extra_frames: int = 0
    thread: int = field(default_factory=threading.get_ident)


class _QuietThreads(threading.local):
    """Takes the place of the pattern in a warning filter, and matches only in a thread that is in a quiet block."""

    match: Callable[[str], object] = frozenset[str]().__contains__


_STATE_LOCK, _QUIET_LOCK = new_lock(), new_lock()
_quiet, _beside_program = _QuietThreads(), threading.local()
_QUIET_FILTER = ("ignore", _quiet, Warning, None, 0)
_open_blocks: set[_Block] = set()
_has_paused_collector = False
_recursion_limits = (0, 0)  # the limit that the program set, and the limit that `_update` last set in its place
_young_collections = (0, 0)  # the same for how many collections of the youngest objects come before one of older ones


def _update() -> None:
    """Make the process agree with the open blocks. If this is interrupted, another call finishes the job."""
    global _has_paused_collector, _recursion_limits, _young_collections
    with _STATE_LOCK:
        blocks = list(_open_blocks)
        if any(block.pauses_collector for block in blocks):
            _has_paused_collector |= gc.isenabled()
            gc.disable()
        elif _has_paused_collector:
            gc.enable()
            _has_paused_collector = False

        (programs, spaced), (first, now, last) = _young_collections, gc.get_threshold()
        programs = programs if now == spaced else now
        spaced = max(programs, _YOUNG_COLLECTIONS) if any(block.is_interpreting for block in blocks) else programs
        gc.set_threshold(first, (_young_collections := (programs, spaced))[1], last)

        limit = recursion_limit()
        raised = limit + sum(block.extra_frames for block in blocks)
        # This is one statement, so that no interrupt can come between noting the limit and setting it.
        sys.setrecursionlimit((_recursion_limits := (limit, raised))[1])

        _silence({block.thread for block in blocks if block.is_quiet})


def _silence(threads: set[int]) -> None:
    """Have the warning filter in place while any thread is quiet, and have it match here if this thread is."""
    filters: Any = warnings.filters
    if threads and filters[:1] != [_QUIET_FILTER]:
        filters.insert(0, _QUIET_FILTER)
    while not threads and _QUIET_FILTER in filters:
        filters.remove(_QUIET_FILTER)
    if threading.get_ident() in threads:
        _quiet.match = id
        return
    vars(_quiet).clear()
    _release_fully(_QUIET_LOCK)


def _release_fully(lock: threading.RLock) -> None:
    with suppress(RuntimeError):  # raised once this thread no longer holds the lock
        while True:
            lock.release()


@contextmanager
def _opened(block: _Block) -> Iterator[None]:
    try:
        _open_blocks.add(block)
        _update()
        yield
    finally:
        _open_blocks.discard(block)
        _update()


def _close_where(is_stale: Callable[[_Block], bool]) -> None:
    _open_blocks.difference_update([block for block in list(_open_blocks) if is_stale(block)])
    _update()


def closes_its_blocks(fn: Callable[P, R]) -> Callable[P, R]:
    """Return `fn` wrapped so that it leaves none of this module's blocks open, even if it is interrupted.

    A `with` statement is not enough, because a `KeyboardInterrupt` can arrive inside `__enter__` or `__exit__`.
    """

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        outer, thread = set(_open_blocks), threading.get_ident()
        held_lock = _STATE_LOCK._is_owned()  # type: ignore[attr-defined]  # a finalizer may run inside `_update`
        try:
            return fn(*args, **kwargs)
        except BaseException:
            if not held_lock:  # in Python 3.14, an interrupt can come between taking a lock and its block
                _release_fully(_STATE_LOCK)
            _close_where(lambda block: block.thread == thread and block not in outer)
            raise

    return wrapper


@contextmanager
def without_warnings(*loggers: str) -> Iterator[None]:
    """Drop this thread's warnings in the block, and its messages to the named loggers.

    jitcore runs the program's ops again on stand-in tensors, and the user must not see warnings that eager would not
    give. Only one thread at a time is let in, because fake tensors and Triton's interpreter keep state in globals.
    """
    for name in loggers:
        logging.getLogger(name).addFilter(_is_outside_quiet_block)
    with _opened(_Block(is_quiet=True)):
        _QUIET_LOCK.acquire()  # `_silence` releases it
        yield


@contextmanager
def warnings_collected(category: type[Warning]) -> Iterator[list[warnings.WarningMessage]]:
    """Collect the warnings of all threads in a list, with each one of `category`. Only `check` may use this.

    Unlike the other blocks, it must not overlap with a like one in another thread.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", category)
        yield caught


def _is_outside_quiet_block(record: logging.LogRecord) -> bool:
    return not _quiet.match("")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cyclic garbage collector until the last such block, in any thread, has ended.

    Compiling makes many long-lived objects, and each collection would scan them all again while freeing almost nothing.
    During the capture of a CUDA graph, a collection could destroy another graph, which would invalidate the capture.
    """
    with _opened(_Block(pauses_collector=not hasattr(_beside_program, "runs"))):
        yield


def leave_collector_running() -> None:
    """Have `collector_paused` do nothing in this thread, which works for long while the program makes garbage."""
    _beside_program.runs = True


@contextmanager
def interpreting(frames: int) -> Iterator[None]:
    """Raise the recursion limit by `frames` in the block, and have the collector look at older objects less often.

    The interpreter uses several real frames for each frame of the program. Without the extra room, a program that runs
    in eager could raise `RecursionError` while it is recorded. Python has no limit for a single thread.

    A recording makes many long-lived objects, which would set off several collections of the whole heap. The collector
    is not paused, since the program runs meanwhile and may leave tensors in cycles.
    """
    with _opened(_Block(is_interpreting=True, extra_frames=frames)):
        yield


def recursion_limit() -> int:
    """Return the recursion limit that the program set, without what `interpreting` has added."""
    with _STATE_LOCK:
        (programs, raised), now = _recursion_limits, sys.getrecursionlimit()
        return programs if now == raised else now


@contextmanager
def watching_calls(on_call: Callable[[Any], None]) -> Iterator[None]:
    """Pass `on_call` the frame of each Python call that this thread makes in the block, unless it is being profiled."""
    if sys.getprofile() is not None:
        yield
        return
    try:
        sys.setprofile(lambda frame, event, _: on_call(frame) if event == "call" else None)
        yield
    finally:
        sys.setprofile(None)


def _is_importing(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    stack = traceback.walk_stack(frame) if frame else ()
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in stack)


def _before_fork() -> None:
    """Wait for the imports that other threads have begun inside a block.

    torch imports much of its compiler on first use. A child would find such a module half made and locked for ever.
    """
    deadline, thread = time.monotonic() + _MAX_IMPORT_SECONDS, threading.get_ident()
    others = {block.thread for block in list(_open_blocks)} - {thread}
    while any(map(_is_importing, others)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _after_fork_in_child() -> None:
    """Release the locks and close the blocks of the threads that the child does not have, and resume collecting."""
    for lock in _LOCKS:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    thread = threading.get_ident()
    _close_where(lambda block: block.thread != thread or block.pauses_collector)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
