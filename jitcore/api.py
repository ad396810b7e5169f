"""The public functions."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, overload

from jitcore import options as option_parser
from jitcore import planning
from jitcore.executors.protocol import Executor
from jitcore.frontend import registry
from jitcore.ir.trace import Trace
from jitcore.options import Options, Pass
from jitcore.runtime.cache import Cache, CacheInfo
from jitcore.runtime.function import JittedFunction, wrap
from jitcore.runtime.module import JittedModule

F = TypeVar("F", bound=Callable[..., Any])
_NOTHING: Any = object()


@overload
def jit(fn_or_module: F, **options: Any) -> F: ...
@overload
def jit(**options: Any) -> Callable[[F], F]: ...
def jit(
    fn_or_module: Any = _NOTHING,
    *,
    executors: Sequence[str | Executor] | None = None,
    strict: bool = False,
    dynamic: bool | None = None,
    fast_random: bool = False,
    cuda_graphs: bool = False,
    passes: Sequence[Pass] = (),
    **unknown: Any,
) -> Any:
    """Compile a function, method or module. Also a decorator, as `@jit` or `@jit(...)`.

    The first call runs as in eager and is recorded; later calls that pass its guards run compiled code.
    For a module, the result is a new module that shares the original's state. See docs/api.md for the options.
    """
    given = {"executors": executors, "strict": strict, "dynamic": dynamic, "fast_random": fast_random}
    options = option_parser.parse({**given, "cuda_graphs": cuda_graphs, "passes": passes, **unknown})
    return partial(_jit, options=options) if fn_or_module is _NOTHING else _jit(fn_or_module, options)


def _jit(target: Any, options: Options) -> Any:
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_jit(target.__func__, options))
    if not callable(target):
        raise TypeError(f"jit takes a function, a method or a module, not {type(target).__name__}")
    return wrap(target, options)


def lookaside(function: Callable[..., Any]) -> Callable[[F], F]:
    """A decorator. From now on, jitted code that calls `function` records the decorated function in its place.

    Inside the replacement, `function` is itself again. Eager code is not affected. See docs/extending.md.
    """
    if not callable(function):
        raise TypeError(f"lookaside takes the function to replace, as in @lookaside(function), not {function!r:.80}")
    if isinstance(function, types.MethodType):
        raise TypeError(f"a bound method is made anew at each use; name {function.__qualname__} through its class")

    def register(replacement: F) -> F:
        if not callable(replacement):
            raise TypeError(f"a lookaside must be a function, not {replacement!r:.80}")
        registry.substitute(function, replacement)
        return replacement

    return register


def _jitted(f: Any) -> JittedFunction | None:
    f = f.__func__ if isinstance(f, types.MethodType) else f
    return f._jitcore_call if isinstance(f, JittedModule) else f if isinstance(f, JittedFunction) else None


def _cache(f: Any) -> Cache:
    if (jitted := _jitted(f)) is None:
        raise TypeError(f"expected the result of jit(...), not {f!r:.80}")
    return jitted._cache


def last_traces(f: Any) -> list[Trace]:
    """Every stage of the last call, from the source trace to the one that runs. Empty if it ran in eager."""
    return list(last.forward_traces) if (last := _cache(f).last) else []


def last_backward_traces(f: Any) -> list[Trace]:
    """Every stage of the last call's backward. Empty if it has none."""
    return last.backward_traces() if (last := _cache(f).last) else []


def cache_info(f: Any) -> CacheInfo:
    """How many calls ran compiled code, were recorded, and ran in eager. A call that raised counts as none."""
    cache = _cache(f)
    return CacheInfo(cache.hits, cache.misses, cache.fallbacks)


def explain(f: Any) -> str:
    """Why each call was recorded or ran in eager, with the line of the program that caused it."""
    cache = _cache(f)
    counts = f"{cache.name}: {cache.hits} hits, {cache.misses} misses, {cache.fallbacks} fallbacks"
    return "\n".join([counts, *(f"  {event}" for event in cache.history)])


def plan(f: Any, /, *args: Any, **kwargs: Any) -> planning.Plan:
    """Compile a call without launching its kernels, and list the launches of its forward and backward.

    Tensors, Python state and the random number generators are left as they were. Arguments may be meta or fake tensors.
    """
    jitted = _jitted(f) or _jitted(jit(f))
    assert jitted
    receiver = (f.__self__,) if isinstance(f, types.MethodType) and f.__func__ is jitted else ()
    return planning.plan(jitted._fn, jitted._cache, (*receiver, *args), kwargs)
