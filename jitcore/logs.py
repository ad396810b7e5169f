"""Logging: the `JITCORE_LOG` environment variable, and progress reports during a long compilation."""

from __future__ import annotations

import logging
import os
import time

log = logging.getLogger("jitcore")
_INTERVAL = 5.0  # seconds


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


class Progress:
    """A progress report for a long activity. Called with the number of ops done, it logs every few seconds."""

    def __init__(self, stage: str, total: int | None = None) -> None:
        self.stage, self.total = stage, total
        self._next = time.monotonic() + _INTERVAL

    def __call__(self, done: int) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + _INTERVAL
            log.info("%s: %d%s ops", self.stage, done, "" if self.total is None else f" of {self.total}")
