"""The callable that `jit` returns for a function, and the functions that make jitted objects and unpickle them."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import torch

from jitcore._torch.tracers import is_read_by_tracer, is_tracing
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.options import Options
from jitcore.runtime.cache import Cache
from jitcore.runtime.module import original_of, wrap_module
from jitcore.runtime.routing import CLOCK, call_compiled, current

# The version of the arguments that a pickle passes to `restore`, for functions and modules alike.
FORMAT = 1


class JittedFunction:
    """A callable that sends each call of `_fn` through `_cache`. It has the name and the docstring of `_fn`."""

    __slots__ = ("__dict__", "__weakref__", "_cache", "_fn")

    def __init__(self, fn: Any, cache: Cache) -> None:
        self._fn, self._cache = fn, cache
        functools.update_wrapper(self, fn, updated=("__dict__",) if isinstance(fn, types.FunctionType) else ())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self._fn(*args, **kwargs)
        if current.submodules or current.is_eager:
            return call_compiled(self._cache, self._fn, *args, **kwargs)
        self._cache.last_run = next(CLOCK)
        return self._cache.call(self._fn, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if not isinstance(self._fn, types.FunctionType):
            return self
        function = self._fn if is_tracing() or is_read_by_tracer() else self
        if instance is None:
            return function
        # In torch 2.10, Dynamo cannot trace the binding of a method.
        is_in_dynamo = function is not self and torch.compiler.is_dynamo_compiling()
        return functools.partial(function, instance) if is_in_dynamo else types.MethodType(function, instance)

    def __eq__(self, other: object) -> bool:
        """Compare as bound methods do, since each read of a jitted module's `forward` gives a new object."""
        return isinstance(other, JittedFunction) and self._cache is other._cache and self._fn == other._fn

    def __hash__(self) -> int:
        return hash(self._cache)

    def __repr__(self) -> str:
        return f"<jitted {self._fn!r}>"

    @property
    def __code__(self) -> types.CodeType:
        """Return the original's code, which `torch.export` reads of a module's `forward`."""
        return self._fn.__code__

    def __prepare_scriptable__(self) -> Any:
        return self._fn

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        # A decorated function has taken its original's name, so the original cannot be pickled, but the name can.
        return name if found is self else self._reduce_by_value()

    def _reduce_by_value(self) -> tuple[Any, ...]:
        """Return the call of `restore` that a pickle stores. It holds the original and the options, but no entries."""
        return restore, (FORMAT, self._fn, vars(self._cache.options))

    def _wrap_another(self, target: Any) -> Any:
        """Return `target` jitted with the same options and a cache of its own."""
        return wrap(target, self._cache.options)


def wrap(target: Any, options: Options) -> Any:
    """Return a jitted function or module with an empty cache. A target that is already jitted is unwrapped first."""
    if isinstance(target, torch.nn.Module):
        module = original_of(target)
        return wrap_module(module, JittedFunction(module, Cache(type(module).__name__, options)))
    fn = target._fn if isinstance(target, JittedFunction) else target
    return JittedFunction(fn, Cache(getattr(fn, "__qualname__", type(fn).__name__), options))


def restore(version: int, target: Any, options: dict[str, Any]) -> Any:
    """Rebuild a jitted function or module from a pickle. Stored pickles name this function, so it must not move."""
    if version > FORMAT:
        raise ValueError(f"this was pickled by a newer jitcore (format {version}; this one reads up to {FORMAT})")
    return wrap(target, Options(**options))


@lookaside(JittedFunction.__call__)
def _inline(rec: PythonContext, fn: Any, jitted: JittedFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call of one jitted function by another as part of the caller's trace."""
    return rec.tail_call(rec.sources.attribute(jitted, "_fn"), *args, **kwargs)


@lookaside(is_tracing, is_read_by_tracer)
def _is_not_tracing(rec: PythonContext, fn: Any, /) -> bool:
    """Say no without a guard, since a tracer never reaches the cache."""
    return False
