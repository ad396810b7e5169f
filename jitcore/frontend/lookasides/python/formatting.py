"""Lookasides that turn objects into text: `str`, `repr`, `format`, `str.format` and `%`.

They record each `__str__`, `__repr__` or `__format__` of the program that CPython would call.
"""

from __future__ import annotations

import re
import string
import types
from collections import deque
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.python.iteration import iterate
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.frontend.lookasides.torch import tensor_objects
from jitcore.ir.values import leaves

_SPECIAL: dict[Any, str] = {str: "__str__", repr: "__repr__", format: "__format__"}
# What `%` applies to an object for each conversion character. The others apply `float`.
_CONVERSIONS: dict[str, Any] = {"s": str, "r": repr, "a": ascii, **dict.fromkeys("dixXoc", int)}
_PLACEHOLDER = re.compile(r"%(?:\([^)]*\))?[-#0 +]*\d*(?:\.\d+)?(.)")


def _holds_only_atoms(value: Any) -> bool:
    """Return whether a value can be formatted without running the program's code."""
    return all(kinds.is_atom(leaf) for leaf in leaves(value))


@lookaside(*_SPECIAL)
def _to_text(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `str`, `repr` or `format`."""
    if not args or kwargs or kinds.is_atom(args[0]):
        return data.call_pure(rec, fn, *args, **kwargs)
    if kinds.is_tensor(args[0]):
        return tensor_objects.format_tensor(rec, fn, *args)
    value, *rest = args
    if fn is format and not rest:
        rest = [""]
    return rec.call(rec.special(value, _SPECIAL[fn]), *rest)


@lookaside(ascii)
def _ascii(rec: PythonContext, fn: Any, value: Any, /) -> str:
    rec.builder.specialize(text := rec.call(repr, value))
    return text.encode("ascii", "backslashreplace").decode()


@lookaside(*methods(object, "__str__ __format__"))
def _default_text(rec: PythonContext, fn: Any, obj: Any, spec: Any = None, /) -> str:
    """Record the defaults of `object`, by which `format` calls `str` and `str` calls `repr`."""
    return fn(obj, spec) if spec else rec.call(repr if spec is None else str, obj)


@lookaside(*methods((object, type, types.FunctionType, types.ModuleType), "__repr__"))
def _default_repr(rec: PythonContext, fn: Any, obj: Any, /) -> str:
    return rec.sources.read_call(fn, obj) if rec.sources.get(obj) else fn(obj)


class _Verbatim(str):
    """A string whose `repr` is the string itself, without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self


def _show(template: str, *parts: str) -> str:
    """Fill the NUL characters of `template` with `parts`. If a part is a run-time string, the trace calls this."""
    first, *rest = template.split("\0")
    return first + "".join(part + after for part, after in zip(parts, rest))


@lookaside(*methods((list, tuple, dict), "__repr__"))
def _container_repr(rec: PythonContext, fn: Any, container: Any, /) -> str:
    """Return the `repr` of a list, tuple or dict, and record the `repr` of each item."""
    rec.sources.guard_contents(container)
    held, marker = kinds.contents(container), _Verbatim("\0")
    if type(held) is dict:
        template, items = "{" + ", ".join(["\0: \0"] * len(held)) + "}", [x for pair in held.items() for x in pair]
    else:
        template, items = repr(fn.__objclass__([marker] * len(held))), list(held)
    return data.call_pure(rec, _show, template, *(rec.call(repr, item) for item in items))


@lookaside(types.SimpleNamespace.__repr__)
def _namespace_repr(rec: PythonContext, fn: Any, namespace: Any, /) -> str:
    held = rec.call(dict, rec.call(vars, namespace))
    name = "namespace" if type(namespace) is types.SimpleNamespace else type(namespace).__name__
    template = ", ".join(f"{key}=\0" for key in held)
    return data.call_pure(rec, _show, f"{name}({template})", *(rec.call(repr, item) for item in held.values()))


@lookaside(*methods((set, frozenset, deque, *data.VIEWS, *kinds.MAPPINGS[:2]), "__repr__"))
def _data_repr(rec: PythonContext, fn: Any, container: Any, /) -> str:
    return data.call_pure(rec, fn, container)


def _formats_exception(fn: Any) -> bool:
    is_exception_method = type(fn) is types.WrapperDescriptorType and issubclass(fn.__objclass__, BaseException)
    return is_exception_method and fn.__name__ in _SPECIAL.values()


@family(_formats_exception)
def _exception_text(rec: PythonContext, fn: Any, error: Any, /) -> str:
    if not data.specialize(rec, rec.sources.attribute(error, "args")):
        rec.stop("it formats an exception that holds objects")
    return fn(error)


@lookaside(str.join)
def _join(rec: PythonContext, fn: Any, separator: str, parts: Any, /) -> str:
    return data.call_pure(rec, fn, separator, list(iterate(rec, parts)))


@lookaside(str.format)
def _format_method(rec: PythonContext, fn: Any, template: str, /, *args: Any, **kwargs: Any) -> str:
    """Record `str.format`, one field at a time if any argument is an object."""
    if _holds_only_atoms((args, kwargs)):
        return data.call_pure(rec, fn, template, *args, **kwargs)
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
def _percent(rec: PythonContext, fn: Any, template: str, values: Any, /) -> str:
    """Record `template % values`."""
    codes = [code for code in _PLACEHOLDER.findall(template) if code != "%"]
    if kinds.is_a(values, tuple):
        rec.sources.guard_contents(values)
        values = kinds.contents(values)
    elif codes and "%(" not in template:
        values = (values,)
    if type(values) is tuple and len(codes) == len(values):
        template, values = _convert_objects(rec, template, codes, values)
    return data.call_pure(rec, fn, template, values)


def _convert_objects(
    rec: PythonContext, template: str, codes: list[str], values: tuple[Any, ...]
) -> tuple[str, tuple[Any, ...]]:
    """Record the conversions that `template % values` applies to objects, and return an equivalent pair without any.

    `codes` holds the conversion character for each value.
    """
    rec.builder.specialize(template)
    converted = tuple(
        value if kinds.is_atom(value) else rec.call(_CONVERSIONS.get(code, float), value)
        for code, value in zip(codes, values)
    )
    was_converted = (not kinds.is_atom(value) for value in values)

    def adjust(match: re.Match[str]) -> str:
        is_text_now = match[1] != "%" and next(was_converted) and match[1] in "ra"
        return match[0][:-1] + "s" if is_text_now else match[0]

    return _PLACEHOLDER.sub(adjust, template), converted
