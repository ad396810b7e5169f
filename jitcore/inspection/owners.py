"""Finds the caches behind whatever the user holds: a jitted function or module, or the result of torch.compile."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
import weakref
from typing import Any

import torch

from jitcore.runtime.cache import Cache
from jitcore.runtime.function import JittedFunction
from jitcore.runtime.module import JittedModule

_clock = itertools.count(1)
_GRAPHS: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Graph]] = weakref.WeakKeyDictionary()


class Graph:
    """What Dynamo calls for one of its graphs. It knows when it last ran."""

    def __init__(self, jitted: JittedFunction) -> None:
        self.fn, self.cache, self.ran = jitted._fn, jitted._cache, 0
        frame: Any = sys._getframe()
        while frame:
            if frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__", "").startswith("torch."):
                for key in _keys(frame.f_locals.get("fn")):
                    with contextlib.suppress(TypeError):  # an object without weak references
                        _GRAPHS.setdefault(key, weakref.WeakSet()).add(self)
            frame = frame.f_back

    def run(self, *args: Any) -> Any:
        self.ran = next(_clock)
        return self.cache.call(self.fn, args, {})


def _keys(target: Any) -> list[Any]:
    """What torch.compile was given, then its code, by which Dynamo shares graphs between such objects."""
    for _ in range(8):
        if isinstance(target, torch.nn.Module):
            target = target._modules.get("_orig_mod", target)
            return [target, getattr(type(target).forward, "__code__", None)]
        if isinstance(target, types.MethodType):
            target = target.__self__ if isinstance(target.__self__, torch.nn.Module) else target.__func__
        else:
            target = getattr(target, "__wrapped__", target)
    return [target, getattr(target, "__code__", None)]


def _is_compiled(f: Any) -> bool:
    candidates = f, getattr(f, "forward", None), getattr(f, "_compiled_call_impl", None)
    return any(hasattr(candidate, "_torchdynamo_orig_callable") for candidate in candidates)


def jitted(f: Any) -> JittedFunction | None:
    f = f.__func__ if isinstance(f, types.MethodType) else f
    return f._jitcore_call if isinstance(f, JittedModule) else f if isinstance(f, JittedFunction) else None


def caches(f: Any) -> list[Cache]:
    """One for the result of `jit`. For that of torch.compile, one for each graph, with the last to run at the end."""
    if found := jitted(f):
        return [found._cache]
    if not _is_compiled(f):
        raise TypeError(f"expected the result of jit(...) or of torch.compile(..., backend='jitcore'), not {f!r:.80}")
    for key in _keys(f):
        with contextlib.suppress(TypeError):
            if graphs := _GRAPHS.get(key):
                return [graph.cache for graph in sorted(graphs, key=lambda graph: graph.ran)]
    return []
