"""Whether Python code that runs inside the trace could miss a write that the epilogue makes only afterwards."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jitcore.frontend import kinds
from jitcore.frontend.effects import set_slot
from jitcore.frontend.guards.sources import GuardSource

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_LIBRARIES = ("torch", "triton", "numpy")


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if type(inner) is types.CodeType))


def _mentioned(function: Any) -> tuple[set[int], set[tuple[int, str]]]:
    """The objects and the global variables that a function names, and those of the functions that it names."""
    objects: set[int] = set()
    variables: set[tuple[int, str]] = set()
    pending: list[tuple[Any, set[str]]] = [(function, set())]
    while pending:
        obj, names = pending.pop()
        if kinds.is_a(obj, types.ModuleType):
            scopes, found = [] if obj.__name__.partition(".")[0] in _LIBRARIES else [vars(obj)], []
        elif id(obj) in objects:
            continue
        elif type(obj) is types.FunctionType:
            objects.add(id(obj))
            names, scopes = _names(obj.__code__), [obj.__globals__]
            found = [*(obj.__closure__ or ()), *(obj.__defaults__ or ())]
        else:
            objects.add(id(obj))
            is_cell = type(obj) is types.CellType
            scopes, found = [], [kinds.slot_value(vars(types.CellType)["cell_contents"], obj)] if is_cell else []
        new = [(scope, name) for scope in scopes for name in names if (id(scope), name) not in variables]
        variables.update((id(scope), name) for scope, name in new)
        pending += [(item, names) for item in (*found, *(scope[name] for scope, name in new if name in scope))]
    return objects, variables


def _owners(shadow: GuardSource | None) -> Iterator[Any]:
    while shadow:
        yield shadow.value
        shadow = shadow.parent


def sees_writes(rec: Recorder, function: Any) -> bool:
    """Judged by the names in the code, so state that it reaches by other ways goes unnoticed."""
    effects = rec.effects
    if not effects.log and not effects.context:
        return False
    objects, variables = _mentioned(function)
    for effect in effects.log:
        target, key, *_ = (*effect.args[effect.fn is set_slot :], None, None)
        if type(key) is str and (id(target), key) in variables:
            return True
        owners = () if kinds.is_atom(target) else (target, *_owners(rec.sources.get(target)))
        if any(id(owner) in objects or rec.builder.known(owner) for owner in owners):  # named, or handed to an op
            return True
    return any(id(variable) in objects for variable in effects.context)
