"""Finds the caches behind whatever the user holds: a jitted function or module, or the result of torch.compile."""

from __future__ import annotations

import contextlib
import itertools
import types
import weakref
from typing import Any

import torch

from jitcore._torch import modules
from jitcore.runtime.cache import Cache
from jitcore.runtime.function import JittedFunction
from jitcore.runtime.module import JittedModule

_MAX_WRAPPERS = 8  # how many layers of decorators and bound methods are looked through
_clock = itertools.count(1)
# The graphs that Dynamo has handed to the backend, under each of the `_keys` of the callable that it was compiling.
_GRAPHS: weakref.WeakKeyDictionary[Any, weakref.WeakSet[DynamoGraph]] = weakref.WeakKeyDictionary()


class DynamoGraph:
    """One graph that Dynamo has handed to the backend. Dynamo calls `run`, and `caches` finds it by its owner."""

    def __init__(self, jitted: JittedFunction) -> None:
        self.fn, self.cache, self.last_run = jitted._fn, jitted._cache, 0
        for owner in modules.running_under_dynamo():
            for key in _keys(owner):
                with contextlib.suppress(TypeError):  # an object without weak references
                    _GRAPHS.setdefault(key, weakref.WeakSet()).add(self)

    def run(self, *args: Any) -> Any:
        self.last_run = next(_clock)
        return self.cache.call(self.fn, args, {})


def _keys(target: Any) -> list[Any]:
    """Return the keys for a callable's graphs: the function or module that torch.compile was given, and then its code.

    The code is needed because Dynamo shares graphs between the objects that have the same code.
    """
    for _ in range(_MAX_WRAPPERS):
        if isinstance(target, torch.nn.Module):
            target = modules.without_dynamo_wrapper(target)
            return [target, getattr(type(target).forward, "__code__", None)]
        if isinstance(target, types.MethodType):
            target = target.__self__ if isinstance(target.__self__, torch.nn.Module) else target.__func__
        else:
            target = getattr(target, "__wrapped__", target)
    return [target, getattr(target, "__code__", None)]


def jitted_function(f: Any) -> JittedFunction | None:
    """Return the JittedFunction that a jitted function, method or module calls, or None for any other object."""
    f = f.__func__ if isinstance(f, types.MethodType) else f
    f = f._jitcore_call if isinstance(f, JittedModule) else f
    return f if isinstance(f, JittedFunction) else None


def caches(f: Any) -> list[Cache]:
    """Return the caches behind `f`.

    A result of `jit` has one. A result of torch.compile has one for each graph, and the one that ran last comes last.
    """
    if found := jitted_function(f):
        return [found._cache]
    if not modules.is_compiled_by_dynamo(f):
        raise TypeError(f"expected the result of jit(...) or of torch.compile(..., backend='jitcore'), not {f!r:.80}")
    for key in _keys(f):
        with contextlib.suppress(TypeError):
            if graphs := _GRAPHS.get(key):
                return [graph.cache for graph in sorted(graphs, key=lambda graph: graph.last_run)]
    return []
