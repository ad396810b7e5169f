"""Decides when a function has to run in eager for a while, because other threads keep interfering with its calls.

A hit reads Python state at its start, writes it at its end, and may be made twice. That gives eager's result only if no
other thread uses the same state in between. Eager itself is always right, and costs less than calls that are repeated.
"""

from __future__ import annotations

from jitcore._process import extra_threads
from jitcore.frontend import FallbackReason

# So many conflicts are resolved by trying again, before the function turns to eager.
MAX_RETRIES = 3
# The calls that run in eager the first time. Each later spell is four times as long as the one before.
FIRST_SPELL = 64
# After this many hits without a conflict, the earlier ones are forgotten.
QUIET_HITS = 1000


class Contention:
    """The conflicts that the calls of one function have had with other threads."""

    def __init__(self) -> None:
        self.reason: FallbackReason | None = None  # set during a spell in eager
        self._conflicts = self._spells = self._hits_at_last_conflict = 0
        self._calls_left = self._threads = 0

    def note(self, reason: FallbackReason, hits: int, *, can_retry: bool) -> None:
        """Count a conflict, and start a spell in eager unless the call may try again. `hits` is the cache's count."""
        if hits - self._hits_at_last_conflict > QUIET_HITS:
            self._conflicts = self._spells = 0
        self._conflicts, self._hits_at_last_conflict = self._conflicts + 1, hits
        if not self.reason and (not can_retry or self._conflicts > MAX_RETRIES):
            self._calls_left, self._threads = FIRST_SPELL * 4**self._spells, extra_threads()
            self._spells += 1
            self.reason = reason

    def lasts(self) -> FallbackReason | None:
        """Return the reason why this call has to run in eager, or None if the spell is over or a thread has ended."""
        self._calls_left -= 1
        if self._calls_left < 0 or extra_threads() < self._threads:
            self.reason = None
        return self.reason
