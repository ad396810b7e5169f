"""The threads on which kernels compile."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "jitcore-build")


def submit(build: Callable[..., T], *args: Any) -> Future[T]:
    return _pool(os.getpid()).submit(build, *args)
