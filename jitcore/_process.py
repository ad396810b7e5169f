"""Every change that jitcore makes to the state of the whole Python process, each undone when its block ends.

Changes to torch's own global state are in `jitcore._torch`. This module may import only the standard library, because
`executors/triton/standalone.py` pastes its source into reproducer scripts.
"""

from __future__ import annotations

import gc
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_WARNINGS_LOCK = threading.RLock()


@contextmanager
def without_warnings() -> Iterator[None]:
    """Ignore all warnings in the block, and let only one thread at a time into such a block.

    jitcore runs the program's ops again on stand-in tensors, and the user must not see warnings that eager would not
    give. The filters belong to the whole process, so without the lock two threads could restore each other's filters.
    """
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def logger_disabled(name: str) -> Iterator[None]:
    """Disable the logger called `name` in the block, for a library that logs errors which jitcore goes on to handle.

    Use this inside `without_warnings`, whose lock keeps two threads from restoring each other's setting.
    """
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class _CollectorPauses:
    """The number of open `collector_paused` blocks in all threads, and the collector's state before the first."""

    lock = threading.RLock()
    count = 0
    was_enabled = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cyclic garbage collector until the last such block, in any thread, has ended.

    Compiling makes many long-lived objects, and each collection would scan them all again while freeing almost nothing.
    During the capture of a CUDA graph, a collection could destroy another graph, which would invalidate the capture.
    """
    with _CollectorPauses.lock:
        if not _CollectorPauses.count:
            _CollectorPauses.was_enabled = gc.isenabled()
            gc.disable()
        _CollectorPauses.count += 1
    try:
        yield
    finally:
        with _CollectorPauses.lock:
            _CollectorPauses.count -= 1
            if not _CollectorPauses.count and _CollectorPauses.was_enabled:
                gc.enable()


class _RecursionHeadroom:
    """The number of frames that the open `recursion_limit_raised` blocks have added to the recursion limit."""

    lock = threading.Lock()
    frames = 0

    @classmethod
    def add(cls, frames: int) -> None:
        with cls.lock:
            sys.setrecursionlimit(sys.getrecursionlimit() + frames)
            cls.frames += frames


@contextmanager
def recursion_limit_raised(frames: int) -> Iterator[None]:
    """Raise the recursion limit by `frames` in the block.

    The interpreter uses several real frames for each frame of the program. Without the extra room, a program that runs
    in eager could raise `RecursionError` while it is recorded. Python has no limit for a single thread.
    """
    _RecursionHeadroom.add(frames)
    try:
        yield
    finally:
        _RecursionHeadroom.add(-frames)


def recursion_limit() -> int:
    """Return the recursion limit that the program set, without what `recursion_limit_raised` has added."""
    with _RecursionHeadroom.lock:
        return sys.getrecursionlimit() - _RecursionHeadroom.frames
