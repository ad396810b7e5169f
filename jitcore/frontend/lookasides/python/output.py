"""Lookasides for a program's output: `print`, writes to streams, warnings and logging.

Each is logged as a side effect, so that the epilogue repeats it in every later call.
"""

from __future__ import annotations

import io
import logging
import sys
import threading
import warnings
from typing import Any

from jitcore.frontend import kinds, process_state
from jitcore.frontend.epilogue import Effect
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside, methods


def _emit(rec: PythonContext, depth: int, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` now and again in the epilogue, as if from the frame `depth` levels out. A dry run skips the call."""
    if rec.dry:
        return None
    return rec.effects.perform(rec.caller(depth), fn, *args, **kwargs)


@lookaside(print)
def _print(rec: PythonContext, fn: Any, /, *values: Any, **options: Any) -> None:
    texts, stream = [rec.call(str, value) for value in values], options.get("file")
    # If the call has written to `sys`, it may have redirected `stdout`.
    if stream is None and (scope := rec.sources.get(vars(sys))) and scope.original is not None:
        stream = rec.call(getattr, sys, "stdout")
    if stream is None or rec.effects.outlives(stream):
        _emit(rec, 0, print, *texts, **options)
        return
    # The epilogue rebuilds a stream that the call made in its final state, so the `print` must not be logged as well.
    separator = " " if options.get("sep") is None else options["sep"]
    end = "\n" if options.get("end") is None else options["end"]
    separated = [piece for text in texts for piece in (separator, text)][1:]
    for piece in (*separated, end):
        rec.call(rec.call(getattr, stream, "write"), piece)
    if options.get("flush"):
        rec.call(rec.call(getattr, stream, "flush"))


@lookaside(*methods((io.TextIOWrapper, io.StringIO), "flush"))
def _flush(rec: PythonContext, fn: Any, stream: Any, /) -> None:
    _emit(rec, 0, fn, stream)


@lookaside(*methods((io.TextIOWrapper, io.StringIO), "write"))
def _write(rec: PythonContext, fn: Any, stream: Any, text: str, /) -> int:
    _emit(rec, 0, fn, stream, text)
    return rec.call(len, text)


@lookaside(warnings.warn)
def _warn(
    rec: PythonContext, fn: Any, /, message: Any, category: Any = None, stacklevel: int = 1, **options: Any
) -> None:
    """Emit a warning. If the program could catch it as an error, guard the filters that would make it one."""
    if rec.may_catch():
        process_state.depend_on(rec, process_state.raising_filters)
    _emit(rec, max(stacklevel - 1, 0), fn, message, category, **options)


class _WarningScopes(threading.local):
    """The `catch_warnings` blocks that the epilogues on this thread have entered and not yet left."""

    def __init__(self) -> None:
        self.stack: list[Any] = []


_SCOPES = _WarningScopes()


def _open_warning_scope(*args: Any) -> None:
    """Enter a `catch_warnings` block in the epilogue. `args`, if given, are those of a `simplefilter` call."""
    _SCOPES.stack.append(scope := warnings.catch_warnings())
    scope.__enter__()
    if args:
        warnings.simplefilter(*args)


def _close_warning_scope() -> None:
    """Leave the innermost block that `_open_warning_scope` entered."""
    _SCOPES.stack.pop().__exit__(None, None, None)


@lookaside(warnings.catch_warnings.__enter__)
def _catch_warnings(rec: PythonContext, fn: Any, manager: Any, /) -> Any:
    """Enter a `catch_warnings` block, and log an effect so that the epilogue's warnings are filtered alike."""
    settings = rec.call(vars, manager)
    if settings["_record"] or rec.effects.outlives(manager):
        return rec.fall_back("it collects warnings", fn, manager)
    fn(manager)  # the recording may stop before the block ends, and then the manager's own `__exit__` runs
    if not rec.dry:
        rec.effects.stop_if_forbidden()
        rec.effects.log.append(Effect(_open_warning_scope, settings["_filter"] or (), {}))
    return None


@lookaside(warnings.catch_warnings.__exit__)
def _stop_catching(rec: PythonContext, fn: Any, manager: Any, /, *error: Any) -> None:
    if rec.effects.outlives(manager):
        rec.stop("it leaves a `catch_warnings` block that began before the call")
    fn(manager, *error)
    if not rec.dry:
        rec.effects.log.append(Effect(_close_warning_scope, (), {}))


@lookaside(warnings.simplefilter, warnings.filterwarnings)
def _filter_warnings(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    _emit(rec, 0, fn, *args, **kwargs)


_LEVELS = ("debug", "info", "warning", "error", "critical", "log")


@lookaside(*methods(logging.Logger, " ".join(_LEVELS)), *(getattr(logging, level) for level in _LEVELS))
def _log(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    """Emit a log message. If it has arguments that are objects, format it now."""
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        rec.fall_back("it logs a traceback", fn, *args, **kwargs)
        return
    logger = args[0] if fn.__qualname__.startswith("Logger.") else rec.call(logging.getLogger)
    head = (logger is args[0]) + (fn.__name__ == "log")  # the number of arguments before the message
    if not all(map(kinds.is_atom, args[head:])):
        # A handler would format the objects in the epilogue, after any later writes to them.
        level = args[head - 1] if fn.__name__ == "log" else getattr(logging, fn.__name__.upper())
        if not rec.call(logging.Logger.isEnabledFor, logger, level):
            return
        text, values = rec.call(str, args[head]), args[head + 1 :]
        named = len(values) == 1 and type(values[0]) is dict and "%(" in text
        args = (*args[:head], rec.call(str.__mod__, text, values[0] if named else values) if values else text)
    _emit(rec, max(kwargs.pop("stacklevel", 1) - 1, 0), fn, *args, **kwargs)


@lookaside(logging.getLogger, *methods(logging.Logger, "isEnabledFor getEffectiveLevel"))
def _query_logger(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.sources.read_call(fn, *args, **kwargs)
