"""The state of a thread that decides which cache a call goes through.

While a method of a jitted module runs, its thread has a `Submodules` in force, which sends each outermost call of a
submodule through a cache of that submodule's own. While `check` runs eager, no call goes through any cache.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from jitcore._torch import modules, tracers
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.runtime.cache import Cache

CLOCK = itertools.count(1)  # gives each `Cache.last_run`


class Submodules:
    """The caches of the submodules that the methods of one jitted module have called."""

    def __init__(self, root: nn.Module, cache: Cache) -> None:
        self._root, self._options = root, cache.options
        # By id, since a module may define its own equality. One that does not belong to the root has no cache.
        self._known: dict[int, tuple[weakref.ref[nn.Module], Cache | None]] = {id(root): (weakref.ref(root), cache)}

    def caches(self) -> list[Cache]:
        """Return the cache of the module itself, and those of its submodules."""
        return [cache for _, cache in list(self._known.values()) if cache]

    def cache_of(self, module: nn.Module) -> Cache | None:
        """Return the cache for calls of `module`, or None if it is no submodule."""
        if (key := id(module)) not in self._known:
            path = next((path for path, each in self._root.named_modules() if each is module), None)
            cache = None if path is None else Cache(f"{type(self._root).__name__}.{path}", self._options)
            self._known.setdefault(key, (weakref.ref(module, functools.partial(self._known.pop, key)), cache))
        return self._known[key][1]


class _Current(threading.local):
    submodules: Submodules | None = None
    is_eager = False


current = _Current()


@contextlib.contextmanager
def in_eager() -> Iterator[None]:
    """Make every jitted function and module run its original in this thread, and in its backward passes."""
    outer, current.is_eager = current.is_eager, True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        current.is_eager = outer


def call_with(submodules: Submodules | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` with `submodules` in force. With None, every module that it calls runs as it does anywhere else."""
    if tracers.is_tracing():
        return fn(*args, **kwargs)
    outer, current.submodules = current.submodules, submodules
    try:
        return fn(*args, **kwargs)
    finally:
        current.submodules = outer


def call_compiled(cache: Cache, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` through `cache`. That call covers the modules that it calls, even where it runs them in eager."""
    if current.is_eager:
        return fn(*args, **kwargs)
    cache.last_run = next(CLOCK)
    return call_with(None, cache.call, fn, args, kwargs)


def submodule_call(module: nn.Module) -> Callable[..., Any] | None:
    """Return what to call in place of the hooks and the `forward` of `module`, or None to leave it to torch."""
    # FSDP's hooks have to run in eager. The submodules of a sharded module come here in turn.
    if (submodules := current.submodules) is None or tracers.is_tracing() or modules.is_sharded(module):
        return None
    if (cache := submodules.cache_of(module)) is None:
        return None
    return functools.partial(call_compiled, cache, modules.plain_call(module))


@lookaside(call_with)
def _inline(rec: PythonContext, fn: Any, submodules: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a method that jitted code calls as part of the caller's trace, with the submodules that it calls."""
    return rec.tail_call(method, *args, **kwargs)


@lookaside(submodule_call)
def _no_submodule_call(rec: PythonContext, fn: Any, module: nn.Module, /) -> None:
    return None
