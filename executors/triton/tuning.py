"""A short search among schedules on the device, remembered on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_WORTH_CHANGING = 0.97  # of the heuristic's time; a smaller gain is noise


def _directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jitcore"
    return Path(os.environ.get("JITCORE_CACHE_DIR") or default) / "tuning"


def fastest(key: str, count: int, measure: Callable[[int], float]) -> int:
    """Which candidate to use; the first is the heuristic's. A damaged or read-only cache only costs time."""
    file = _directory() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if 0 <= (remembered := int(file.read_text())) < count:
            return remembered
    times = [measure(0) * _WORTH_CHANGING, *map(measure, range(1, count))]
    best = times.index(min(times))
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            draft.write(str(best))
        os.replace(draft.name, file)  # whole or not at all, for other processes
    return best
