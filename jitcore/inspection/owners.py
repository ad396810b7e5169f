"""Finds the caches behind whatever the user holds: a jitted function or module, or the result of torch.compile."""

from __future__ import annotations

import contextlib
import types
import weakref
from typing import Any

import torch

from jitcore._torch import modules
from jitcore.runtime.cache import Cache
from jitcore.runtime.function import JittedFunction
from jitcore.runtime.module import JittedModule
from jitcore.runtime.routing import CLOCK

_MAX_WRAPPERS = 8  # how many layers of decorators and bound methods are looked through
# The graphs that Dynamo has handed to the backend, under each of the `_keys` of the callable that it was compiling.
_GRAPHS: weakref.WeakKeyDictionary[Any, weakref.WeakSet[DynamoGraph]] = weakref.WeakKeyDictionary()


class DynamoGraph:
    """One graph that Dynamo has handed to the backend. Dynamo calls `run`, and `caches` finds it by its owner."""

    def __init__(self, jitted: JittedFunction) -> None:
        self.fn, self.cache = jitted._fn, jitted._cache
        for owner in modules.running_under_dynamo():
            for key in _keys(owner):
                with contextlib.suppress(TypeError):  # an object without weak references
                    _GRAPHS.setdefault(key, weakref.WeakSet()).add(self)

    def run(self, *args: Any) -> Any:
        self.cache.last_run = next(CLOCK)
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
    """Return the caches behind `f`. The one that ran last comes last.

    A jitted function has one, and a result of torch.compile has one for each graph. A jitted module has one more for
    each submodule that its methods have called. Any other module has those of its parts.
    """
    if (found := _find_caches(f)) is None:
        raise TypeError(
            "expected the result of jit(...) or of torch.compile(..., backend='jitcore'), or a module that holds one, "
            f"not {f!r:.80}"
        )
    return sorted(dict.fromkeys(found), key=lambda cache: cache.last_run)


def is_jitted(f: Any) -> bool:
    """Return whether `f` is a result of `jit`, or a module that holds one. Raise for a result of torch.compile."""
    if modules.is_compiled_by_dynamo(f):
        raise TypeError("expected the result of jit(...) or a plain function or module, not that of torch.compile")
    return _find_caches(f) is not None


def _find_caches(f: Any) -> list[Cache] | None:
    if (found := _own_caches(f)) is not None:
        return found
    module = f.__self__ if isinstance(f, types.MethodType) else f
    return _caches_within(module) if isinstance(module, torch.nn.Module) else None


def _own_caches(f: Any) -> list[Cache] | None:
    """Return the caches of a result of `jit` or of torch.compile, or None for any other object."""
    if isinstance(f, JittedModule):
        return f._jitcore_submodules.caches()
    if found := jitted_function(f):
        return [found._cache]
    if not modules.is_compiled_by_dynamo(f):
        return None
    for key in _keys(f):
        with contextlib.suppress(TypeError):
            if graphs := _GRAPHS.get(key):
                return [graph.cache for graph in graphs]
    return []


def _caches_within(root: torch.nn.Module) -> list[Cache] | None:
    """Return the caches of the modules and methods in `root` that are compiled, or None if none is."""
    parts = [*root.modules()]
    namespaces = [*map(vars, parts), *map(vars, {cls for module in parts for cls in type(module).__mro__})]
    parts += [member for namespace in namespaces for member in namespace.values() if jitted_function(member)]
    found = [own for part in parts if (own := _own_caches(part)) is not None]
    return [cache for own in found for cache in own] if found else None
