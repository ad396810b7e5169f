"""Process-wide settings under which jitcore does its own work, as opposed to the program's."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def alone_and_quiet() -> Iterator[None]:
    """One thread at a time, since the warning filters belong to the whole process."""
    with _LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class _Pauses:
    lock, count, was_enabled = threading.RLock(), 0, False


@contextmanager
def without_collecting() -> Iterator[None]:
    """Compiling makes many objects that last, and looking through them again and again takes quadratic time."""
    with _Pauses.lock:
        if not _Pauses.count:
            _Pauses.was_enabled = gc.isenabled()
            gc.disable()
        _Pauses.count += 1
    try:
        yield
    finally:
        with _Pauses.lock:
            _Pauses.count -= 1
            if not _Pauses.count and _Pauses.was_enabled:
                gc.enable()
