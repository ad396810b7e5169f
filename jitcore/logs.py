"""`JITCORE_LOG`, and progress reports for a compile that takes long."""

from __future__ import annotations

import logging
import os
import time

log = logging.getLogger("jitcore")
_INTERVAL = 5.0  # seconds


def configure() -> None:
    """The variable holds a level's name, or anything else that is not empty or 0 for INFO."""
    if (setting := os.environ.get("JITCORE_LOG", "").upper()) not in ("", "0"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))
        log.addHandler(handler)
        log.setLevel(logging.getLevelNamesMapping().get(setting, logging.INFO))
        log.propagate = False  # or a handler on the root would print each line again


class Progress:
    """Says every few seconds how far a stage has got."""

    def __init__(self, stage: str, total: int | None = None) -> None:
        self.stage, self.total = stage, total
        self._next = time.monotonic() + _INTERVAL

    def __call__(self, done: int) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + _INTERVAL
            log.info("%s: %d%s ops", self.stage, done, "" if self.total is None else f" of {self.total}")
