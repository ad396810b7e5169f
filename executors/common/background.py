"""The thread pool on which kernels compile."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of the process with this id. Each process needs its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "jitcore-build")


def submit(build: Callable[..., T], *args: Any) -> Future[T]:
    """Start `build(*args)` on a thread of the pool."""
    return _pool(os.getpid()).submit(build, *args)
