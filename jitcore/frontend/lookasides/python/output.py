"""Lookasides for a program's output: `print`, writes to streams, warnings and logging.

Each is logged as a side effect, so that the epilogue repeats it in every later call.
"""

from __future__ import annotations

import io
import logging
import operator
import sys
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from jitcore.frontend import kinds, process_state
from jitcore.frontend.epilogue import Effect
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside, methods


def _emit(rec: PythonContext, depth: int, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` now and again in the epilogue, as if from the frame `depth` levels out. A dry run skips the call."""
    if rec.dry:
        return None
    return rec.effects.perform(rec.caller(depth), fn, *args, **kwargs)


@lookaside(print)
def _print(
    rec: PythonContext, fn: Any, /, *values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False
) -> None:
    flush = rec.truth(flush)
    if not all(text is None or type(text) is str for text in (sep, end)):
        return rec.fall_back(
            "it prints with separators that are not plain strings",
            fn,
            *values,
            sep=sep,
            end=end,
            file=file,
            flush=flush,
        )
    sep, end, stream = " " if sep is None else sep, "\n" if end is None else end, file
    # If the call has written to `sys`, it may have redirected `stdout`.
    if stream is None and (scope := rec.sources.get(vars(sys))) and scope.original is not None:
        stream = rec.call(getattr, sys, "stdout")
    # The epilogue rebuilds a stream that the call made in its final state, so the `print` must not be logged as well.
    if stream is not None and not rec.effects.outlives(stream):
        return _print_to_new_stream(rec, stream, [*(x for value in values for x in (sep, value))][1:] + [end], flush)
    texts: list[str] = []
    for value in values:
        if texts and not (kinds.is_atom(value) or kinds.is_tensor(value)):  # its `__str__` may print or raise
            _emit(rec, 0, fn, *texts, sep=sep, end=sep, file=file)
            texts = []
        texts.append(data.plain_value(rec, rec.call(str, value)))
    _emit(rec, 0, fn, *texts, sep=sep, end=end, file=file, flush=flush)


def _print_to_new_stream(rec: PythonContext, stream: Any, pieces: list[Any], flush: bool) -> None:
    for piece in pieces:
        rec.call(rec.call(getattr, stream, "write"), rec.call(str, piece))
    if flush:
        rec.call(rec.call(getattr, stream, "flush"))


@lookaside(*methods((io.TextIOWrapper, io.StringIO), "flush"))
def _flush(rec: PythonContext, fn: Any, stream: Any, /) -> None:
    _emit(rec, 0, fn, stream)


@lookaside(*methods((io.TextIOWrapper, io.StringIO), "write"))
def _write(rec: PythonContext, fn: Any, stream: Any, text: str, /) -> int:
    _emit(rec, 0, fn, stream, text := data.plain_value(rec, text))
    return rec.call(len, text)


@lookaside(warnings.warn)
def _warn(
    rec: PythonContext, fn: Any, /, message: Any, category: Any = None, stacklevel: int = 1, **options: Any
) -> None:
    """Emit a warning. If the program could catch it as an error, guard the filters that would make it one."""
    stacklevel = operator.index(data.as_index(rec, stacklevel))
    if not kinds.is_a(message, (str, Warning)) or _is_customised(rec, type(message)) or _is_customised(rec, category):
        return rec.fall_back("it warns with objects of its own", fn, message, category, stacklevel, **options)
    if rec.may_catch():
        process_state.depend_on(rec, process_state.raising_filters)
    _emit(rec, max(stacklevel - 1, 0), fn, message, category, **options)


def _is_customised(rec: PythonContext, cls: Any) -> bool:
    """Return whether a warning's text depends on code of the program."""
    return kinds.is_a(cls, type) and data.overrides(rec, cls, "__str__")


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
    rec.effects.open_blocks += 1
    rec.effects.writes += 1
    if not rec.dry:
        rec.effects.stop_if_forbidden()
        rec.effects.log.append(Effect(_open_warning_scope, settings["_filter"] or (), {}))
    return None


@lookaside(warnings.catch_warnings.__exit__)
def _stop_catching(rec: PythonContext, fn: Any, manager: Any, /, *error: Any) -> None:
    if rec.effects.outlives(manager):
        return rec.fall_back("it leaves a `catch_warnings` block that began before the call", fn, manager, *error)
    fn(manager, *error)
    rec.effects.open_blocks -= 1
    if not rec.dry:
        rec.effects.log.append(Effect(_close_warning_scope, (), {}))


@lookaside(warnings.simplefilter, warnings.filterwarnings)
def _filter_warnings(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    data.specialize(rec, (args, kwargs))  # they decide whether a later warning of this call raises
    _emit(rec, 0, fn, *args, **kwargs)


_LEVELS = ("debug", "info", "warning", "error", "critical", "log")


@lookaside(*methods(logging.Logger, " ".join(_LEVELS)), *(getattr(logging, level) for level in _LEVELS))
def _log(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    """Emit a log message. If it has arguments that are objects, format it now."""
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        return rec.fall_back("it logs a traceback", fn, *args, **kwargs)
    is_method = fn.__qualname__.startswith("Logger.")
    head = is_method + (fn.__name__ == "log")  # the number of arguments before the message
    if len(args) == head and "msg" in kwargs:
        args = (*args, kwargs.pop("msg"))
    if len(args) <= head or not all(kinds.is_a(level, int) for level in args[is_method:head]):
        return rec.fall_back("it passes unusual arguments to a logger", fn, *args, **kwargs)
    if not all(map(kinds.is_atom, args[head:])):
        # A handler would format the objects in the epilogue, after any later writes to them.
        level = args[head - 1] if fn.__name__ == "log" else getattr(logging, fn.__name__.upper())
        logger = args[0] if is_method else rec.call(logging.getLogger)
        if not rec.truth(rec.call(rec.call(getattr, logger, "isEnabledFor"), level)):
            return
        try:
            args = (*args[:head], _format_message(rec, *args[head:]))
        except Exception:  # the handler reports such an error, and the program goes on
            return rec.fall_back("it logs a message that cannot be formatted", fn, *args, **kwargs)
    if kwargs.get("extra") is not None:
        kwargs["extra"] = rec.call(dict, kwargs["extra"])
    _emit(rec, max(data.as_index(rec, kwargs.pop("stacklevel", 1)) - 1, 0), fn, *args, **kwargs)


def _format_message(rec: PythonContext, message: Any, *values: Any) -> str:
    """Return the text of a log record. A sole mapping that is not empty gives the values by name."""
    text = data.plain_value(rec, rec.call(str, message))
    is_named = len(values) == 1 and rec.call(isinstance, values[0], Mapping) and rec.truth(values[0])
    return rec.call(operator.mod, text, values[0] if is_named else values) if values else text


@lookaside(logging.getLogger, *methods(logging.Logger, "isEnabledFor getEffectiveLevel"))
def _query_logger(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return and guard the answer to a query. The guard sees the loggers as they are before the call."""
    logger, options = (None, args) if fn.__name__ == "getLogger" else (args[0], args[1:])
    namespace = rec.sources.get(vars(logger)) if kinds.is_a(logger, logging.Logger) else None
    is_changed = namespace is not None and namespace.original is not None
    if is_changed or not all(kinds.is_a(x, (int, str)) or x is None for x in (*options, *kwargs.values())):
        return rec.fall_back("it asks about a logger in a way that no guard covers", fn, *args, **kwargs)
    return data.query(rec, fn, *args, **kwargs)
