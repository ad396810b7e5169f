"""Builds kernels in the background, several to a library if there are more than threads to build them.

More than half of the time that a small kernel takes goes on starting the compiler and the linker.
"""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from jitcore._process import cached_property, new_lock
from jitcore.executors.common import background, disk
from jitcore.executors.cpp.toolchain import CompileError, Toolchain

_MAX_KERNELS = 16  # in one library. The cache on disk has a copy of it for each, so that each can be evicted alone.
_GAP = 0.01  # seconds, which is longer than generating a kernel takes
_LOCK = new_lock()


class Source(NamedTuple):
    """The C++ of one kernel."""

    support: tuple[str, ...]  # the declarations and helpers that it needs, which other kernels may share
    functions: str  # the function `name`, and the entry point for `calling.function`
    name: str

    @property
    def entry(self) -> str:
        return f"{self.name}_packed"

    def renamed(self) -> Source:
        """Return this source with functions whose names no other kernel's have."""
        name = f"{self.name}_{disk.digest(file_of([self]).encode())[:16]}"
        return Source(self.support, self.functions.replace(self.name, name), name)


def file_of(sources: Sequence[Source]) -> str:
    """Return a C++ file that holds some kernels."""
    support = dict.fromkeys(part for source in sources for part in source.support)
    return "\n".join([*support, "", *(source.functions for source in sources)])


@dataclass(eq=False)
class _Batch:
    """Kernels that are built together, by the first thread that needs one of them."""

    tools: Toolchain
    sources: list[Source]
    _lock: Any = field(default_factory=new_lock)

    @cached_property
    def _shared(self) -> ctypes.CDLL | None:
        """The library of all the kernels, or None if each is to be built alone, so that an error is its own."""
        with suppress(CompileError):
            parts = [file_of([source]) for source in self.sources]
            return self.tools.build(file_of(self.sources), parts=parts) if len(parts) > 1 else None
        return None

    def library(self, source: Source) -> ctypes.CDLL:
        with self._lock:
            shared = self._shared
        return shared or self.tools.library(file_of([source]))


@cache
def _queue(process: int, tools: Toolchain) -> dict[Source, _Batch | None]:
    """Return the kernels that wait for a thread of the process with this id, each with its batch if it has one yet."""
    return {}


def _entry_point(tools: Toolchain, source: Source) -> Any:
    """Build a kernel, with a share of those that wait behind it, and return its entry point."""
    queue, seen = _queue(os.getpid(), tools), 0
    # While the queue grows, more of a trace's kernels are on their way.
    while not queue.get(source) and seen < len(queue) < _MAX_KERNELS * background.THREADS:
        seen = len(queue)
        time.sleep(_GAP)
    with _LOCK:
        if (batch := queue.pop(source, None)) is None:
            # The other threads take kernels from the front. One core is left to the thread that generates them.
            waiting = [other for other, taken in reversed(queue.items()) if not taken]
            others = waiting[: min(len(waiting) // max(background.THREADS - 1, 1), _MAX_KERNELS - 1)]
            queue.update(dict.fromkeys(others, batch := _Batch(tools, [source, *others])))
    return batch.library(source)[source.entry]


@lru_cache(maxsize=4096)
def start(tools: Toolchain, source: Source) -> Callable[[], Any]:
    """Start building a kernel, and return a function that waits for its entry point. Equal sources share one."""
    source = source.renamed()
    # The cache is read here, since a thread of the pool would wait for the GIL after each system call.
    if library := tools.cached(file_of([source])):
        return partial(library.__getitem__, source.entry)
    with _LOCK:
        _queue(os.getpid(), tools).setdefault(source, None)
    return background.Build(_entry_point, tools, source).result
