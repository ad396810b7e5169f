"""The tests of a `match` statement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitcore.interpreter.frame import MISSING

if TYPE_CHECKING:
    from jitcore.interpreter.machine import Interpreter

# Bits of a type's flags.
SEQUENCE, MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22


def has_flag(cls: type, flag: int) -> bool:
    return bool(cls.__flags__ & flag)


def match_keys(vm: Interpreter, subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for position, key in enumerate(keys):
        if key in keys[:position]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        values.append(vm.call(vm.call(getattr, subject, "get"), key, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def match_class(vm: Interpreter, count: int, subject: Any, cls: Any, named: tuple[str, ...]) -> tuple[Any, ...] | None:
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
