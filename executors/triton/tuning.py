"""A short search among schedules on the device, remembered on disk."""

from __future__ import annotations

from collections.abc import Callable

from jitcore.executors import disk

_WORTH_CHANGING = 0.97  # of the heuristic's time; a smaller gain is noise


def fastest(key: str, count: int, measure: Callable[[int], float], prepare: Callable[[], None] = lambda: None) -> int:
    """Which candidate to use; the first is the heuristic's. `prepare` is called if they have to be timed."""
    if (remembered := disk.recall("tuning", key)) in [str(n) for n in range(count)]:
        return int(remembered or 0)
    prepare()
    times = [measure(0) * _WORTH_CHANGING, *map(measure, range(1, count))]
    disk.remember("tuning", key, str(best := times.index(min(times))))
    return best
