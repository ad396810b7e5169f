"""Logging: the `JITCORE_LOG` environment variable, and progress reports during a long compilation."""

from __future__ import annotations

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger("jitcore")
_INTERVAL, _PAUSE = 5.0, 1.0  # seconds


def configure() -> None:
    """Send jitcore's log to standard error if `JITCORE_LOG` is set to anything but "" or "0".

    The variable may name a level, and any other value means INFO. Only jitcore's own logger is changed.
    """
    if (setting := os.environ.get("JITCORE_LOG", "").upper()) not in ("", "0"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))
        log.addHandler(handler)
        log.setLevel(logging.getLevelNamesMapping().get(setting, logging.INFO))
        log.propagate = False  # otherwise a handler on the root logger would print each line again


class _Clock(threading.local):
    """The time that this thread has spent on compiling. It runs on through pauses that are shorter than `_PAUSE`."""

    name: str | None = None  # of what is being compiled
    is_awaited = True
    started = stopped = due = -math.inf


_clock = _Clock()


def mark_as_background() -> None:
    """Note that nobody waits for this thread. Its progress is only logged, and it ends when the main thread has."""
    _clock.is_awaited = False


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """Count the block as time that the program waits for the compiler, so that a `Progress` in it may report."""
    outer, now = _clock.name, time.monotonic()
    if outer is None and (pause := now - _clock.stopped) < _PAUSE:
        _clock.started, _clock.due = _clock.started + pause, _clock.due + pause
    elif outer is None:
        _clock.started, _clock.due = now, now + _INTERVAL
    try:
        _clock.name = outer or name
        yield
    finally:
        _clock.name, _clock.stopped = outer, time.monotonic()


class Progress:
    """A stage of compiling, which is called with the number of things done. It reports every few seconds.

    The report goes to the log if that is on. Otherwise it goes to standard error, if that is a terminal.
    """

    def __init__(self, stage: str, total: int | None = None, unit: str = "ops") -> None:
        self._stage, self._rest = stage, unit if total is None else f"of {total} {unit}"

    def __call__(self, done: int) -> None:
        if not _clock.is_awaited and not threading.main_thread().is_alive():
            raise SystemExit  # a daemon thread could be stopped inside torch instead, which aborts the process
        if (now := time.monotonic()) < _clock.due or _clock.name is None:
            return
        _clock.due = now + _INTERVAL
        message = f"compiling {_clock.name} for {now - _clock.started:.0f} s: {self._stage}, {done} {self._rest}"
        if log.isEnabledFor(logging.INFO):
            log.info("%s", message)
        elif _clock.is_awaited:
            with suppress(AttributeError, OSError, ValueError):  # the stream may be None or closed
                if sys.stderr.isatty():
                    print(f"jitcore: {message}", file=sys.stderr, flush=True)
