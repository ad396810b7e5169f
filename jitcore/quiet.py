"""Silencing warnings that come from jitcore's own work and not from the program."""

from __future__ import annotations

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
