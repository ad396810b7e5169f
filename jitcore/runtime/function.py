"""A jitted callable."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from jitcore.frontend import Recorder
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.options import Options
from jitcore.runtime.cache import Cache


class JittedFunction:
    __slots__ = ("__dict__", "__weakref__", "_cache", "_fn")

    def __init__(self, fn: Any, cache: Cache) -> None:
        self._fn, self._cache = fn, cache
        functools.update_wrapper(self, fn, updated=("__dict__",) if isinstance(fn, types.FunctionType) else ())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._fn(*args, **kwargs)
        return self._cache.call(self._fn, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._fn, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __repr__(self) -> str:
        return f"<jitted {self._fn!r}>"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda obj, part: getattr(obj, part, None), name.split("."), sys.modules.get(self.__module__)
        )
        # A decorated function has taken its original's name, so it is stored as that name.
        return name if found is self else (restore, (FORMAT, self._fn, vars(self._cache.options)))


# The version of what `__reduce__` stores, for functions and modules alike.
FORMAT = 1


def wrap(fn: Any, options: Options) -> Any:
    if isinstance(fn, torch.nn.Module):
        from jitcore.runtime.module import wrap_module

        return wrap_module(fn, options)
    fn = fn._fn if isinstance(fn, JittedFunction) else fn
    return JittedFunction(fn, Cache(getattr(fn, "__qualname__", type(fn).__name__), options))


def restore(version: int, target: Any, options: dict[str, Any]) -> Any:
    """Pickles name this function, so it must stay importable from here."""
    if version > FORMAT:
        raise ValueError(f"this was pickled by a newer jitcore (format {version}; this one reads up to {FORMAT})")
    return wrap(target, Options(**options))


@lookaside(JittedFunction.__call__)
def _inline(rec: Recorder, fn: Any, jitted: JittedFunction, /, *args: Any, **kwargs: Any) -> Any:
    """A jitted function that another calls becomes part of the caller's trace."""
    return rec.call(rec.sources.attribute(jitted, "_fn"), *args, **kwargs)
