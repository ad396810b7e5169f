"""Lookasides for `contextvars`."""

from __future__ import annotations

import contextlib
from contextvars import Context, ContextVar, copy_context
from typing import Any

from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.interpreter import MISSING


@lookaside(ContextVar, copy_context)
def _create(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a variable or copy the context. Neither needs a guard until a variable is read."""
    return fn(*args, **kwargs)


@lookaside(ContextVar.get)
def _read_context(rec: PythonContext, fn: Any, variable: Any, /, *default: Any) -> Any:
    """Return the value of a context variable, and guard it unless the call has made or set the variable."""
    untouched = variable not in rec.effects.context and rec.sources.get(variable)
    if untouched and rec.sources.read_call(fn, variable, MISSING) is MISSING and not default:
        return rec.sources.read_call(fn, variable)
    return fn(variable, *default)


@lookaside(ContextVar.set, ContextVar.reset)
def _write_context(rec: PythonContext, fn: Any, variable: Any, value: Any, /) -> Any:
    """Set or reset a context variable, and note its first value, so that `Effects.so_far` can log the net change."""
    effects = rec.effects
    if fn is ContextVar.reset and rec.sources.get(value):
        return rec.fall_back("it resets a context variable that was set before the call", fn, variable, value)
    if variable not in effects.context:
        with contextlib.suppress(LookupError):  # guard its first value, which a reset makes visible again
            _read_context(rec, ContextVar.get, variable)
        effects.context[variable] = variable.get(MISSING)
    effects.writes += 1
    return fn(variable, value)


@lookaside(Context.run)
def _run_in_context(rec: PythonContext, fn: Any, context: Any, /, *args: Any, **kwargs: Any) -> Any:
    if rec.sources.get(context):
        return rec.fall_back("it enters a context that is older than the call", fn, context, *args, **kwargs)
    return fn(context, rec.call, *args, **kwargs)
