"""Formatting, and what a program says: `print`, logging and warnings."""

from __future__ import annotations

import io
import logging
import re
import string
import sys
import threading
import types
import warnings
from collections import deque
from typing import TYPE_CHECKING, Any

from jitcore.frontend import kinds, process_state
from jitcore.frontend.epilogue import Effect
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.python.iteration import iterate
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.frontend.lookasides.torch import tensors
from jitcore.ir.values import leaves

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_SPECIAL: dict[Any, str] = {str: "__str__", repr: "__repr__", format: "__format__"}
_PLACEHOLDER = re.compile(r"%(?:\([^)]*\))?[-#0 +]*\d*(?:\.\d+)?(.)")


def _is_simple(value: Any) -> bool:
    """Formats without running the program's code."""
    return all(kinds.is_atom(leaf) for leaf in leaves(value))


@lookaside(*_SPECIAL)
def _text(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or kwargs or kinds.is_atom(args[0]):
        return data.pure(rec, fn, *args, **kwargs)
    if kinds.is_tensor(args[0]):
        return tensors.format_tensor(rec, fn, *args)
    return rec.call(rec.special(args[0], _SPECIAL[fn]), *(args[1:] or [""] * (fn is format)))


@lookaside(ascii)
def _ascii(rec: Recorder, fn: Any, value: Any, /) -> str:
    rec.builder.specialize(text := rec.call(repr, value))
    return text.encode("ascii", "backslashreplace").decode()


@lookaside(*methods(object, "__str__ __format__"))
def _default_text(rec: Recorder, fn: Any, obj: Any, spec: Any = None, /) -> str:
    return fn(obj, spec) if spec else rec.call(repr if spec is None else str, obj)


@lookaside(*methods((object, type, types.FunctionType, types.ModuleType), "__repr__"))
def _default_repr(rec: Recorder, fn: Any, obj: Any, /) -> str:
    return rec.sources.read_call(fn, obj) if rec.sources.get(obj) else fn(obj)


class _Verbatim(str):
    __slots__ = ()

    def __repr__(self) -> str:
        return self


def _show(template: str, *parts: str) -> str:
    first, *rest = template.split("\0")
    return first + "".join(part + after for part, after in zip(parts, rest))


@lookaside(*methods((list, tuple, dict), "__repr__"))
def _container_repr(rec: Recorder, fn: Any, container: Any, /) -> str:
    rec.sources.expand(container)
    held, hole = kinds.contents(container), _Verbatim("\0")
    if type(held) is dict:
        template, items = "{" + ", ".join(["\0: \0"] * len(held)) + "}", [x for pair in held.items() for x in pair]
    else:
        template, items = repr(fn.__objclass__([hole] * len(held))), list(held)
    return data.pure(rec, _show, template, *(rec.call(repr, item) for item in items))


@lookaside(types.SimpleNamespace.__repr__)
def _namespace_repr(rec: Recorder, fn: Any, namespace: Any, /) -> str:
    held = rec.call(dict, rec.call(vars, namespace))
    name = "namespace" if type(namespace) is types.SimpleNamespace else type(namespace).__name__
    template = ", ".join(f"{key}=\0" for key in held)
    return data.pure(rec, _show, f"{name}({template})", *(rec.call(repr, item) for item in held.values()))


@lookaside(*methods((set, frozenset, deque, *data.VIEWS, *kinds.MAPPINGS[:2]), "__repr__"))
def _data_repr(rec: Recorder, fn: Any, container: Any, /) -> str:
    return data.pure(rec, fn, container)


@family(
    lambda fn: (
        type(fn) is types.WrapperDescriptorType
        and issubclass(fn.__objclass__, BaseException)
        and fn.__name__ in _SPECIAL.values()
    )
)
def _exception_text(rec: Recorder, fn: Any, error: Any, /) -> str:
    if not data.specialized(rec, rec.sources.attribute(error, "args")):
        rec.stop("it formats an exception that holds objects")
    return fn(error)


@lookaside(str.join)
def _join(rec: Recorder, fn: Any, separator: str, parts: Any, /) -> str:
    return data.pure(rec, fn, separator, list(iterate(rec, parts)))


@lookaside(str.format)
def _format_method(rec: Recorder, fn: Any, template: str, /, *args: Any, **kwargs: Any) -> str:
    if _is_simple((args, kwargs)):
        return data.pure(rec, fn, template, *args, **kwargs)
    rec.builder.specialize(template)
    parts, automatic = [], iter(range(len(args)))
    for text, field, spec, conversion in string.Formatter().parse(template):
        parts.append(text)
        if field is None:
            continue
        if not re.fullmatch(r"\w*", field) or "{" in (spec or ""):
            return rec.fall_back("it formats objects with nested fields", fn, template, *args, **kwargs)
        value = kwargs[field] if field.isidentifier() else args[int(field or next(automatic, len(args)))]
        value = rec.call({"s": str, "r": repr, "a": ascii}[conversion], value) if conversion else value
        parts.append(rec.call(format, value, spec))
    return rec.call(str.join, "", parts)


@lookaside(str.__mod__)
def _percent(rec: Recorder, fn: Any, template: str, values: Any, /) -> str:
    codes = [code for code in _PLACEHOLDER.findall(template) if code != "%"]
    if kinds.is_a(values, tuple):
        rec.sources.expand(values)
        values = kinds.contents(values)
    elif codes and "%(" not in template:
        values = (values,)
    if type(values) is tuple and len(codes) == len(values):
        rec.builder.specialize(template)
        convert = {"s": str, "r": repr, "a": ascii, **dict.fromkeys("dixXoc", int)}
        odd = [not kinds.is_atom(value) for value in values]
        values = tuple(rec.call(convert.get(c, float), v) if o else v for c, v, o in zip(codes, values, odd))
        plain = iter(odd)  # a value that is text by now takes %s
        template = _PLACEHOLDER.sub(
            lambda m: m[0][:-1] + "s" if m[1] != "%" and next(plain) and m[1] in "ra" else m[0], template
        )
    return data.pure(rec, fn, template, values)


def _say(rec: Recorder, depth: int, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call now and in the epilogue, both as if from the program's own line."""
    if rec.dry:
        return None
    return rec.effects.perform(rec.caller(depth), fn, *args, **kwargs)


@lookaside(print)
def _print(rec: Recorder, fn: Any, /, *values: Any, **options: Any) -> None:
    texts, stream = [rec.call(str, value) for value in values], options.get("file")
    if stream is None and (scope := rec.sources.get(vars(sys))) and scope.original is not None:  # maybe redirected
        stream = rec.call(getattr, sys, "stdout")
    if stream is None or rec.effects.outlives(stream):
        _say(rec, 0, print, *texts, **options)
        return
    # The epilogue rebuilds a stream that the call made as it ends up, so its writes must not be replayed as well.
    between, end = (
        usual if options.get(name) is None else options[name] for name, usual in (("sep", " "), ("end", "\n"))
    )
    for piece in (*[part for text in texts for part in (between, text)][1:], end):
        rec.call(rec.call(getattr, stream, "write"), piece)
    if options.get("flush"):
        rec.call(rec.call(getattr, stream, "flush"))


@lookaside(*methods((io.TextIOWrapper, io.StringIO), "flush"))
def _flush(rec: Recorder, fn: Any, stream: Any, /) -> None:
    _say(rec, 0, fn, stream)


@lookaside(*methods((io.TextIOWrapper, io.StringIO), "write"))
def _write(rec: Recorder, fn: Any, stream: Any, text: str, /) -> int:
    _say(rec, 0, fn, stream, text)
    return rec.call(len, text)


@lookaside(warnings.warn)
def _warn(rec: Recorder, fn: Any, /, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
    if rec.may_catch():
        process_state.depend_on(rec, process_state.raising_filters)
    _say(rec, max(stacklevel - 1, 0), fn, message, category, **options)


class _OpenScopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []


_SCOPES = _OpenScopes()


def _open_warning_scope(*args: Any) -> None:
    _SCOPES.stack.append(scope := warnings.catch_warnings())
    scope.__enter__()
    if args:
        warnings.simplefilter(*args)


def _close_warning_scope() -> None:
    _SCOPES.stack.pop().__exit__(None, None, None)


@lookaside(warnings.catch_warnings.__enter__)
def _catch_warnings(rec: Recorder, fn: Any, manager: Any, /) -> Any:
    settings = rec.call(vars, manager)
    if settings["_record"] or rec.effects.outlives(manager):
        return rec.fall_back("it collects warnings", fn, manager)
    fn(manager)  # the recording may stop before the block ends, and then the manager's own `__exit__` runs
    if not rec.dry:
        rec.effects.permit()
        rec.effects.log.append(Effect(_open_warning_scope, settings["_filter"] or (), {}))
    return None


@lookaside(warnings.catch_warnings.__exit__)
def _stop_catching(rec: Recorder, fn: Any, manager: Any, /, *error: Any) -> None:
    if rec.effects.outlives(manager):
        rec.stop("it leaves a `catch_warnings` block that began before the call")
    fn(manager, *error)
    if not rec.dry:
        rec.effects.log.append(Effect(_close_warning_scope, (), {}))


@lookaside(warnings.simplefilter, warnings.filterwarnings)
def _filter_warnings(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    _say(rec, 0, fn, *args, **kwargs)


_LEVELS = ("debug", "info", "warning", "error", "critical", "log")


@lookaside(*methods(logging.Logger, " ".join(_LEVELS)), *(getattr(logging, level) for level in _LEVELS))
def _log(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        rec.fall_back("it logs a traceback", fn, *args, **kwargs)
        return
    logger = args[0] if fn.__qualname__.startswith("Logger.") else rec.call(logging.getLogger)
    head = (logger is args[0]) + (fn.__name__ == "log")
    if not all(map(kinds.is_atom, args[head:])):
        # A handler would format the objects in the epilogue, after any later writes to them.
        level = args[head - 1] if fn.__name__ == "log" else getattr(logging, fn.__name__.upper())
        if not rec.call(logging.Logger.isEnabledFor, logger, level):
            return
        text, values = rec.call(str, args[head]), args[head + 1 :]
        named = len(values) == 1 and type(values[0]) is dict and "%(" in text
        args = (*args[:head], rec.call(str.__mod__, text, values[0] if named else values) if values else text)
    _say(rec, max(kwargs.pop("stacklevel", 1) - 1, 0), fn, *args, **kwargs)


@lookaside(logging.getLogger, *methods(logging.Logger, "isEnabledFor getEffectiveLevel"))
def _ask_logger(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.sources.read_call(fn, *args, **kwargs)
