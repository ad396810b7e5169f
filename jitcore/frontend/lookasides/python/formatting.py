"""Lookasides that turn objects into text: `str`, `repr` and `format`. `templates` covers `str.format` and `%`.

They record each `__str__`, `__repr__` or `__format__` of the program that CPython would call.
"""

from __future__ import annotations

import threading
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.python.attributes import instance_dict
from jitcore.frontend.lookasides.registry import family, lookaside, methods, refuse
from jitcore.frontend.lookasides.torch import tensor_objects
from jitcore.interpreter import MISSING

_SPECIAL: dict[Any, str] = {str: "__str__", repr: "__repr__", format: "__format__"}
# The methods of an object that the `repr` of a container may call.
_SHOWING = ("__repr__", "__str__", "__iter__", "__getitem__", "items", "keys")


class _Showing(threading.local):
    """The ids of the containers whose `repr` this thread is recording, by which one that holds itself is noticed."""

    ids: frozenset[int] = frozenset()


_showing = _Showing()


@lookaside(str)
def _new_string(rec: TensorContext, fn: Any, /, object: Any = data.OMITTED, *args: Any, **kwargs: Any) -> Any:
    if object is data.OMITTED:
        return data.call_pure(rec, fn, **kwargs)
    return data.call_pure(rec, fn, object, *args, **kwargs) if args or kwargs else _to_text(rec, fn, object)


@lookaside(repr, format)
def _to_text(rec: TensorContext, fn: Any, value: Any, /, *spec: Any) -> Any:
    """Record `str`, `repr` or `format` of an object."""
    if not all(kinds.is_a(text, str) for text in spec):
        return refuse(rec, fn, value, *spec)
    if kinds.is_atom(value):
        return data.call_pure(rec, fn, value, *(data.plain_value(rec, text) for text in spec))
    if kinds.is_tensor(value):
        return tensor_objects.format_tensor(rec, fn, value, *spec)
    text = rec.call(rec.special(value, _SPECIAL[fn]), *(spec or [""] * (fn is format)))
    if not kinds.is_a(text, str):
        raise TypeError(f"{_SPECIAL[fn]} returned non-string (type {type(text).__name__})")
    return text


@lookaside(ascii)
def _ascii(rec: PythonContext, fn: Any, value: Any, /) -> str:
    rec.builder.specialize(plain := data.plain_value(rec, text := rec.call(repr, value)))
    return text if plain.isascii() else plain.encode("ascii", "backslashreplace").decode()


@lookaside(object.__str__)
def _default_str(rec: PythonContext, fn: Any, obj: Any, /) -> str:
    return rec.call(rec.special(obj, "__repr__"))


@lookaside(*methods((object, *kinds.SCALARS), "__format__"))
def _default_format(rec: PythonContext, fn: Any, obj: Any, spec: Any, /) -> str:
    """Record the `__format__` of `object`, of a number or of a string. An empty specification stands for `str`."""
    if not kinds.is_a(spec, str):
        return refuse(rec, fn, obj, spec)
    if not rec.truth(spec := data.plain_value(rec, spec)):
        return rec.call(str, obj)
    return fn(obj, spec) if fn.__objclass__ is object else data.call_pure(rec, fn, data.plain_value(rec, obj), spec)


@lookaside(*methods((object, type, types.FunctionType, types.ModuleType), "__repr__"))
def _default_repr(rec: PythonContext, fn: Any, obj: Any, /) -> str:
    if rec.sources.get(obj):
        return rec.sources.read_call(fn, obj)
    _class_name(rec, obj)
    return fn(obj)


def _class_name(rec: PythonContext, obj: Any) -> str:
    """Return and guard the name of the class of an object."""
    cls = type(obj)
    return cls.__name__ if kinds.is_builtin_type(cls) else rec.sources.slot(cls, vars(type)["__name__"])


def _fill(template: str, *parts: str) -> str:
    """Fill the NUL characters of `template` with `parts`. If a part is a run-time string, the trace calls this."""
    first, *rest = template.split("\0")
    return first + "".join(part + after for part, after in zip(parts, rest))


def _show(rec: PythonContext, container: Any, template: str, items: Any, ellipsis: str) -> str:
    """Fill a template with the `repr` of each of a container's items. Return `ellipsis` if it is inside itself."""
    if id(container) in (outer := _showing.ids):
        return ellipsis
    _showing.ids = outer | {id(container)}
    try:
        parts = [data.plain_value(rec, rec.call(repr, item)) for item in items]
    finally:
        _showing.ids = outer
    return data.call_pure(rec, _fill, template, *parts)


@lookaside(*methods((list, tuple), "__repr__"))
def _sequence_repr(rec: PythonContext, fn: Any, sequence: Any, /) -> str:
    rec.sources.guard_contents(sequence)
    items, base = kinds.contents(sequence), fn.__objclass__
    return _show(rec, sequence, repr(base([0] * len(items))).replace("0", "\0"), items, "...".join(repr(base())))


@lookaside(dict.__repr__)
def _dict_repr(rec: PythonContext, fn: Any, mapping: Any, /) -> str:
    rec.sources.guard_contents(mapping)
    template = "{" + ", ".join(["\0: \0"] * dict.__len__(mapping)) + "}"
    return _show(rec, mapping, template, [x for pair in dict.items(mapping) for x in pair], "{...}")


@lookaside(types.SimpleNamespace.__repr__)
def _namespace_repr(rec: PythonContext, fn: Any, namespace: Any, /) -> str:
    held = {
        key: value for key, value in rec.call(dict, instance_dict(rec, namespace)).items() if type(key) is str and key
    }
    name = "namespace" if type(namespace) is types.SimpleNamespace else _class_name(rec, namespace)
    template = ", ".join(f"{key}=\0" for key in held)
    return _show(rec, namespace, f"{name}({template})", held.values(), f"{name}(...)")


def _is_shown_in_c(rec: PythonContext, value: Any) -> bool:
    """Return whether the `repr` of some data runs none of the program's code. That of a plain enum counts as C."""
    if kinds.is_atom(value):
        return True
    hooks = [hook for name in _SHOWING if data.is_hook(hook := rec.class_attribute(type(value), name))]
    if any(getattr(hook, "__module__", None) not in ("enum", "collections") for hook in hooks):
        return False
    return not kinds.container_base(value) or all(_is_shown_in_c(rec, part) for part in _parts(rec, value))


def _parts(rec: PythonContext, container: Any) -> list[Any]:
    """Return the objects that the `repr` of a container or a dict view shows."""
    if type(container) in data.VIEWS:
        return list(container)
    _class_name(rec, container)
    held = kinds.contents(container)
    parts = [*held, *held.values()] if type(held) is dict else list(held)
    return [*parts, container.default_factory] if kinds.is_a(container, defaultdict) else parts


def _show_natively(rec: PythonContext, fn: Any, obj: Any, parts: Any) -> str:
    """Return the text that C code makes of `obj` from `parts`, or fall back if that is more than data."""
    if not (data.specialize(rec, parts) and all(_is_shown_in_c(rec, part) for part in parts)):
        return rec.fall_back(f"it formats {kinds.describe(obj)} that holds objects", fn, obj)
    return fn(obj)


@lookaside(*methods((set, frozenset, deque, *data.VIEWS, OrderedDict, defaultdict), "__repr__"))
def _data_repr(rec: PythonContext, fn: Any, container: Any, /) -> str:
    if not data.is_data(rec, container, []) or data.overrides(rec, type(container), "items", "keys"):
        return rec.fall_back(f"it formats {kinds.describe(container)} that holds objects", fn, container)
    return _show_natively(rec, fn, container, _parts(rec, container))


def _formats_exception(fn: Any) -> bool:
    is_exception_method = type(fn) is types.WrapperDescriptorType and issubclass(fn.__objclass__, BaseException)
    return is_exception_method and fn.__name__ in _SPECIAL.values()


@family(_formats_exception)
def _exception_text(rec: PythonContext, fn: Any, error: Any, /) -> str:
    """Record the `str` or the `repr` of an exception, which shows its arguments or the fields of its class."""
    args = rec.call(tuple, rec.sources.slot(error, vars(BaseException)["args"]))
    if fn is BaseException.__repr__:
        return _show(rec, [], f"{_class_name(rec, error)}({', '.join(chr(0) * len(args))})", args, "")
    if fn is KeyError.__str__ and len(args) == 1:
        return rec.call(repr, *args)
    if fn.__objclass__ in (BaseException, KeyError):
        return rec.call(str, args[0] if len(args) == 1 else args) if args else ""
    members = (each for each in vars(fn.__objclass__).values() if type(each) is types.MemberDescriptorType)
    fields = [rec.sources.slot(error, member) for member in members if member.__name__ != "obj"]
    if fn.__objclass__ is BaseExceptionGroup:  # it shows its message, and counts its exceptions
        args, fields = (), [error.message, rec.call(len, error.exceptions)]
    return _show_natively(rec, fn, error, [*args, *(field for field in fields if field is not MISSING)])
