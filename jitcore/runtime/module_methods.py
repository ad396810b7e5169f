"""Makes the methods of a jitted module, such as `generate` or `training_step`, run its submodules compiled.

A method itself is plain Python, and sees the very submodules that the original has. While it runs, its thread has a
`Submodules` in force, which sends each outermost call of one of them through a cache of that submodule's own.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Generator, Iterator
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


def _compiled_call(module: nn.Module) -> Callable[..., Any] | None:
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


@lookaside(_compiled_call)
def _no_compiled_call(rec: PythonContext, fn: Any, module: nn.Module, /) -> None:
    return None


def _resuming_with(submodules: Submodules, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Delegate to a generator as `yield from` does, with `submodules` in force only while the generator runs."""
    resume: Callable[[Any], Any] = generator.send
    sent: Any = None
    while True:
        try:
            item = call_with(submodules, resume, sent)
        except StopIteration as stop:
            return stop.value
        try:
            resume, sent = generator.send, (yield item)
        except BaseException as error:
            resume, sent = generator.throw, error


def compiling_submodules(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of a module's class, for use as a method of the jitted module."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_with(self._jitcore_submodules, function, self, *args, **kwargs)

    def generator_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (yield from _resuming_with(self._jitcore_submodules, function(self, *args, **kwargs)))

    return functools.wraps(function)(generator_method if inspect.isgeneratorfunction(function) else method)


class Method:
    """A method of a jitted module. Read from the class, it is the original's own function, as libraries expect."""

    def __init__(self, base: type, name: str) -> None:
        self._base, self._name = base, name
        self._function = getattr(base, name)
        self._wrapper = compiling_submodules(self._function)

    def __get__(self, jitted: Any, owner: type | None = None) -> Any:
        function = getattr(self._base, self._name)
        if jitted is None:
            return function
        if function is not self._function:  # the class has been patched since
            return getattr(super(owner, jitted), self._name)
        return types.MethodType(self._wrapper, jitted)


def _forwarding(base: Any) -> Callable[[Any, str], Any]:
    """Return the `__getattr__` for a wrapper class that hands out the methods of a module inside it."""

    def __getattr__(self: Any, name: str) -> Any:
        found = base.__getattr__(self, name)
        if type(found) is types.MethodType and _is_own_method(type(found.__self__), found.__name__):
            return functools.wraps(found)(functools.partial(call_with, self._jitcore_submodules, found))
        return found

    return __getattr__


def _is_own_method(cls: type, name: str) -> bool:
    """Return whether `name` is a plain method that a module's class has added to those of torch."""
    if name.startswith("__") or not issubclass(cls, nn.Module) or hasattr(nn.Module, name):
        return False
    member = inspect.getattr_static(cls, name, None)
    if not inspect.isfunction(member) or inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member):
        return False
    return not str(member.__module__).startswith("torch.nn.")


def overrides(base: Any) -> dict[str, Any]:
    """Return the members by which a jitted subclass of `base` replaces its methods."""
    members: dict[str, Any] = {name: Method(base, name) for name in dir(base) if _is_own_method(base, name)}
    if not base.__getattr__.__module__.startswith("torch.nn."):
        members["__getattr__"] = _forwarding(base)
    if members:
        modules.offer_calls_to(_compiled_call)
    return members
