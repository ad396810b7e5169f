"""Room on the real stack. An interpreted frame takes several real ones, which the program must not be charged for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_DEPTH = 120  # interpreted frames; well within the C stack of every supported Python
_HEADROOM = 16 * MAX_DEPTH
_LOCK = threading.Lock()
_added = 0


def _adjust(change: int) -> None:
    global _added
    with _LOCK:
        sys.setrecursionlimit(sys.getrecursionlimit() + change)
        _added += change


def recursion_limit() -> int:
    """As the program set it."""
    with _LOCK:
        return sys.getrecursionlimit() - _added


@contextmanager
def deep_stack() -> Iterator[None]:
    _adjust(_HEADROOM)
    try:
        yield
    finally:
        _adjust(-_HEADROOM)
