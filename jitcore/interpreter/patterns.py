"""The mapping and class patterns of a `match` statement."""

from __future__ import annotations

from typing import Any

from jitcore.interpreter.frame import MISSING
from jitcore.interpreter.hooks import Hooks, has_flag

# Bits of a type's flags. A class such as `int` "matches itself": its one positional sub-pattern gets the whole subject.
SEQUENCE, MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22


def match_keys(vm: Hooks, subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Return the subject's value for each key of a mapping pattern, or None if a key is missing."""
    values = []
    for position, key in enumerate(vm.read_items(keys)):
        if key in keys[:position]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        values.append(vm.call(vm.call(getattr, subject, "get"), key, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def match_class(vm: Hooks, count: int, subject: Any, cls: Any, named: tuple[str, ...]) -> tuple[Any, ...] | None:
    """Return the values for the sub-patterns of a class pattern, or None if the subject does not match.

    The pattern has `count` positional sub-patterns, followed by one for each attribute in `named`.
    """
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a class")
    if not vm.call(isinstance, subject, cls):
        return None
    fields = vm.call(getattr, cls, "__match_args__", MISSING) if count else ()
    values = [subject] if fields is MISSING and has_flag(cls, _MATCHES_ITSELF) else []
    fields = () if fields is MISSING else fields
    if type(fields) is not tuple:
        raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple (got {type(fields).__name__})")
    if count > (allowed := len(values) + len(fields)):
        plural = "" if allowed == 1 else "s"
        raise TypeError(f"{cls.__name__}() accepts {allowed} positional sub-pattern{plural} ({count} given)")
    names = (*fields[:count], *named)
    for position, name in enumerate(names):
        if name in names[:position]:
            raise TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}")
        values.append(vm.call(getattr, subject, name, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)
