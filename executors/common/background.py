"""The thread pool on which kernels compile."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of the process with this id. Each process needs its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "jitcore-build")


class Build(Generic[T]):
    """A call of `build(*args)`, which starts at once on a thread of the pool."""

    def __init__(self, build: Callable[..., T], *args: Any) -> None:
        self._build = partial(build, *args)
        self._results: list[T] = []
        self._start()

    def _start(self) -> None:
        self._future = _pool(os.getpid()).submit(lambda: self._results.append(self._build()))
        self._process = os.getpid()

    def result(self) -> T:
        """Wait for the call and return its result. A forked child starts it again if the parent had not finished it."""
        if not self._results:
            if self._process != os.getpid():
                self._start()
            self._future.result()
        return self._results[0]
