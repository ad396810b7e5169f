"""The public functions, which check their arguments and leave the work to `runtime` and `inspection`."""

from __future__ import annotations

import os
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, overload

from jitcore import options as option_parser
from jitcore.executors.protocol import Executor
from jitcore.executors.registry import validate
from jitcore.frontend.lookasides import registry
from jitcore.inspection import owners, planning, segments
from jitcore.inspection.checking import runs
from jitcore.inspection.explanation import explanation
from jitcore.inspection.plans import Plan
from jitcore.inspection.report import Report, build_report
from jitcore.ir.trace import Pass, Trace
from jitcore.options import Options
from jitcore.runtime.cache import CacheInfo
from jitcore.runtime.function import wrap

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
    memory_budget: float | None = None,
    max_recordings: int = 64,
    background: bool = False,
    **unknown: Any,
) -> Any:
    """Compile a function, a method or a module. This also works as a decorator, written `@jit` or `@jit(...)`.

    The first call runs as in eager and is recorded; later calls that pass its guards run compiled code.
    For a module, the result is a new module that shares the original's state. See docs/api.md for the options.
    """
    known = {
        "executors": executors,
        "strict": strict,
        "dynamic": dynamic,
        "fast_random": fast_random,
        "cuda_graphs": cuda_graphs,
        "passes": passes,
        "memory_budget": memory_budget,
        "max_recordings": max_recordings,
        "background": background,
    }
    options = option_parser.parse(known | unknown, validate)
    return partial(_jit, options=options) if fn_or_module is _NOTHING else _jit(fn_or_module, options)


def _jit(target: Any, options: Options) -> Any:
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_jit(target.__func__, options))
    if not callable(target):
        raise TypeError(f"jit takes a function, a method or a module, not {type(target).__name__}")
    return wrap(target, options)


def lookaside(function: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that makes jitted code record the decorated function wherever it calls `function`.

    The replacement itself can still call the real `function`. Eager code is not affected. See docs/extending.md.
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


def last_traces(f: Any) -> list[Trace]:
    """Return each stage of the last call of `f`, from the source trace to the one that runs, or [] if it was eager."""
    return next(map(segments.forward_traces, reversed(owners.caches(f))), [])


def last_backward_traces(f: Any) -> list[Trace]:
    """Return each stage of the backward of the last call of `f`, or [] if that call has no compiled backward."""
    return next(map(segments.backward_traces, reversed(owners.caches(f))), [])


def cache_info(f: Any) -> CacheInfo:
    """Count the calls of `f` that recorded nothing, that recorded, and that ran tensor ops as plain Python."""
    caches = owners.caches(f)
    return CacheInfo(*(sum(getattr(cache, count) for cache in caches) for count in CacheInfo._fields))


def explain(f: Any) -> str:
    """Return a text on why calls of `f` were recorded or ran in eager, what the last fused, and what did not fuse."""
    return explanation(owners.caches(f))


def check(f: Any, /, *args: Any, **kwargs: Any) -> runs.Verdict:
    """Run a call and its backward in eager and compiled, each from the present state, and put that state back.

    The result is true if the two match. Otherwise its text names the first kernel or op that differs, with its line.
    """
    return runs.check(f if owners.is_jitted(f) else jit(f), args, kwargs)


def report(f: Any, path: str | os.PathLike[str] | None = None) -> Report:
    """Return an HTML page on the last call of `f`, with the program's source beside each stage of the trace.

    A notebook displays the result. If `path` is given, the page is also written to that file.
    """
    name = next((cache.name for cache in reversed(owners.caches(f))), "")
    compilations = next(map(segments.compilations, reversed(owners.caches(f))), list[Any]())
    launches = "\n\n".join(str(planning.of_last_call(compilation)) for compilation in compilations)
    page = build_report(name, explain(f), last_traces(f), last_backward_traces(f), launches)
    if path is not None:
        page.save(path)
    return page


def plan(f: Any, /, *args: Any, **kwargs: Any) -> Plan:
    """Compile a call without launching its kernels, and list the launches of its forward and backward.

    Tensors, Python state and the random number generators are left as they were. Arguments may be meta or fake tensors.
    `device` names the GPU to plan for: "A100", "H100" (the default), "B200", "L4" or "RTX 4090". If `f` has a parameter
    called `device`, the keyword is passed to `f` instead.
    """
    jitted = owners.jitted_function(f) or owners.jitted_function(jit(f))
    assert jitted
    receiver = (f.__self__,) if isinstance(f, types.MethodType) and f.__func__ is jitted else ()
    machine = planning.take_device(jitted._fn, kwargs)
    return planning.plan(jitted._fn, jitted._cache, machine, (*receiver, *args), kwargs)
