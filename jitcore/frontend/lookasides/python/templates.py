"""Lookasides that put texts together: `str.join`, `str.format` and `%`.

A template with objects is recorded one field at a time, so that the text of a tensor can stay a run-time string.
"""

from __future__ import annotations

import itertools
import operator
import re
import string
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.stand_ins import gather
from jitcore.frontend.lookasides.registry import lookaside, refuse
from jitcore.interpreter import MISSING

_TEXT_CONVERSIONS: dict[str, Any] = {"s": str, "r": repr, "a": ascii}
# The name of a field of `str.format` is an argument's, followed by any number of attributes and subscripts.
_STEP = re.compile(r"\.(\w+)|\[([^\]]+)\]")
_FIELD = re.compile(rf"(?P<argument>\w*)(?P<steps>(?:{_STEP.pattern})*)")
_PLACEHOLDER = re.compile(
    r"%(?:\((?P<key>[^()]*)\))?(?P<flags>[-#0 +]*(?:\*|\d*)(?:\.(?:\*|\d*))?[hlL]?)(?P<code>.?)", re.S
)


def _constant(rec: PythonContext, text: str) -> str:
    rec.builder.specialize(text := data.plain_value(rec, text))
    return text


@lookaside(str.join)
def _join(rec: PythonContext, fn: Any, separator: str, parts: Any, /) -> str:
    parts = gather(rec, parts)
    if not all(kinds.is_a(part, str) for part in parts):
        return refuse(rec, fn, separator, parts)
    return data.call_pure(rec, fn, data.plain_value(rec, separator), [data.plain_value(rec, part) for part in parts])


# `str.format`


def _is_well_formed(template: str) -> bool:
    """Return whether every field of a template can be recorded, and its arguments are numbered in one way."""
    try:
        fields = [field for field in string.Formatter().parse(template) if field[1] is not None]
    except ValueError:
        return False
    names = [_FIELD.fullmatch(name or "") for _, name, _, _ in fields]
    numberings = {bool(name["argument"]) for name in names if name and not name["argument"].strip("0123456789")}
    is_simple = all(
        "{" not in (spec or "") and conversion in (None, *_TEXT_CONVERSIONS) for *_, spec, conversion in fields
    )
    return is_simple and all(names) and len(numberings) < 2


def _field_value(rec: PythonContext, field: str, argument: Callable[[str], Any]) -> Any:
    name = _FIELD.fullmatch(field)
    assert name
    value = argument(name["argument"])
    for attribute, key in _STEP.findall(name["steps"]):
        step = (getattr, attribute) if attribute else (operator.getitem, int(key) if key.isdecimal() else key)
        value = rec.call(step[0], value, step[1])
    return value


@lookaside(str.format)
def _format(rec: PythonContext, fn: Any, template: str, /, *args: Any, **kwargs: Any) -> str:
    if kinds.is_atom((template, *args, *kwargs.values())):
        return data.call_pure(rec, fn, template, *args, **kwargs)
    if not _is_well_formed(text := _constant(rec, template)):
        return rec.fall_back("it formats objects with nested or unusual fields", fn, template, *args, **kwargs)
    automatic = itertools.count()

    def argument(name: str) -> Any:
        if name and not name.isdecimal():
            return kwargs[name]
        if (position := int(name or next(automatic))) >= len(args):
            raise IndexError(f"Replacement index {position} out of range for positional args tuple")
        return args[position]

    return _fill_fields(rec, text, argument)


@lookaside(str.format_map)
def _format_map(rec: PythonContext, fn: Any, template: str, mapping: Any, /) -> str:
    if not _is_well_formed(text := _constant(rec, template)) or re.search(r"\{[\d.\[!:}]", text):
        return rec.fall_back("it formats objects with nested or unusual fields", fn, template, mapping)
    return _fill_fields(rec, text, partial(rec.call, operator.getitem, mapping))


def _fill_fields(rec: PythonContext, template: str, argument: Callable[[str], Any]) -> str:
    """Record each field of a well-formed template. `argument` gives the argument of a name or a number."""
    parts = []
    for text, field, spec, conversion in string.Formatter().parse(template):
        parts.append(text)
        if field is not None:
            value = _field_value(rec, field, argument)
            parts.append(
                rec.call(format, rec.call(_TEXT_CONVERSIONS[conversion], value) if conversion else value, spec)
            )
    return rec.call(str.join, "", parts)


# The operator `%`


@lookaside(str.__mod__)
def _percent(rec: PythonContext, fn: Any, template: str, values: Any, /) -> str:
    """Record `template % values`."""
    if type(template) is not str and "%" not in _constant(rec, template):  # CPython returns the template itself
        return rec.fall_back("it gives `%` a subclass of str without a field", fn, template, values)
    if kinds.is_a(values, tuple):
        values = kinds.contents(rec.sources.with_dynamic_items(values))
    if kinds.is_atom(values):
        return data.call_pure(rec, fn, data.plain_value(rec, template), values)
    text = _constant(rec, template)
    fields = [field for field in _PLACEHOLDER.finditer(text) if field[0] != "%%"]
    if (arguments := _arguments(rec, fields, values)) is None:
        return rec.fall_back("it gives `%` objects that do not suit its template", fn, template, values)
    parts, end = [], 0
    for field, value in zip(fields, arguments):
        code = field["code"]
        plain = _convert(rec, code, value)
        placeholder = f"%{field['flags']}{'s' if code in _TEXT_CONVERSIONS else code}"
        parts += [text[end : field.start()] % (), data.call_pure(rec, fn, placeholder, (plain,))]
        end = field.end()
    return rec.call(str.join, "", [*parts, text[end:] % ()])


def _arguments(rec: PythonContext, fields: list[re.Match[str]], values: Any) -> Iterator[Any] | None:
    """Return an iterator of the value for each field, or None unless each field simply takes one."""
    if not all(field["code"] and field["code"] in "sradiuxXoeEfFgGc" and "*" not in field["flags"] for field in fields):
        return None
    keys = [field["key"] for field in fields if field["key"] is not None]
    is_mapping = (
        not kinds.is_a(values, (tuple, str)) and rec.class_attribute(type(values), "__getitem__") is not MISSING
    )
    if is_mapping and len(keys) == len(fields):
        return map(partial(rec.call, operator.getitem, values), keys)
    values = values if type(values) is tuple else (values,)
    return iter(values) if not keys and len(values) == len(fields) else None


def _convert(rec: PythonContext, code: str, value: Any) -> Any:
    """Record the conversion that the character `code` of `%` applies to a value, and return the plain result."""
    if code in _TEXT_CONVERSIONS:
        return data.plain_value(rec, rec.call(_TEXT_CONVERSIONS[code], value))
    takes_floats, takes_integers = code in "eEfFgG", code in "xXoc"
    if kinds.is_atom(value) or kinds.is_a(value, (str, float if takes_floats else int)):
        return data.plain_value(rec, value)
    methods = ["__index__"] if takes_integers else ["__index__", "__float__" if takes_floats else "__int__"]
    if all(rec.class_attribute(type(value), method) is MISSING for method in methods):
        raise TypeError(f"%{code} format: a number is required, not {type(value).__name__}")
    return rec.call(operator.index if takes_integers else float if takes_floats else int, value)
