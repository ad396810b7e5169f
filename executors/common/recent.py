"""A bounded cache for what is made once for each size."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

LIMIT = 64
T = TypeVar("T")


class Recent(Generic[T]):
    """Forgets what has gone unused for longest."""

    def __init__(self) -> None:
        self.items: dict[Hashable, T] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            item = self.items[key] = self.items.pop(key) if key in self.items else make()
            if len(self.items) > LIMIT:
                del self.items[next(iter(self.items))]
            return item
