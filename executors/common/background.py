"""The thread pool on which kernels compile."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, Generic, TypeVar

from jitcore.logs import Progress, compiling

T = TypeVar("T")
THREADS = min(os.cpu_count() or 1, 16)
_POLL = 0.25  # seconds


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of the process with this id. Each process needs its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(THREADS, "jitcore-build")


@cache
def _unfinished(process: int) -> set[Future[None]]:
    """Return the builds that the process with this id has started, and that have not ended."""
    return set()


def wait(builds: Iterable[Future[None]] | None = None) -> None:
    """Wait for some builds to end, by default for all that have been started."""
    unfinished = _unfinished(os.getpid())
    waiting, progress = set(unfinished if builds is None else builds), Progress("building", unit="left")
    with compiling("kernels"):
        while futures.wait(waiting, _POLL).not_done:
            progress(len(unfinished))


class Build(Generic[T]):
    """A call of `build(*args)`, which starts at once on a thread of the pool."""

    def __init__(self, build: Callable[..., T], *args: Any) -> None:
        self._build = partial(build, *args)
        self._results: list[T] = []
        self._start()

    def _start(self) -> None:
        self._future = _pool(os.getpid()).submit(lambda: self._results.append(self._build()))
        self._process = os.getpid()
        (unfinished := _unfinished(self._process)).add(self._future)
        self._future.add_done_callback(unfinished.discard)

    def result(self) -> T:
        """Wait for the call and return its result. A forked child starts it again if the parent had not finished it."""
        if not self._results:
            if self._process != os.getpid():
                self._start()
            wait([self._future])
            self._future.result()
        return self._results[0]
