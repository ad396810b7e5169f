"""A bounded cache for objects that are made once for each set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from jitcore._process import new_lock

LIMIT = 64
T = TypeVar("T")


class LruCache(Generic[T]):
    """A thread-safe cache that holds `LIMIT` items and evicts the one that was used least recently.

    Unlike `functools.lru_cache`, it makes each item only once among threads, and lets a caller look at its items.
    """

    def __init__(self) -> None:
        self.items: dict[Hashable, T] = {}
        self._lock = new_lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the item for `key`, calling `make` to create it if there is none."""
        with self._lock:
            item = self.items[key] = self.items.pop(key) if key in self.items else make()
            if len(self.items) > LIMIT:
                del self.items[next(iter(self.items))]
            return item
