"""Guards the settings that a subclass's overrides name, since compiled code does not run those again."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from jitcore._torch import OpOverload

if TYPE_CHECKING:
    from jitcore.frontend.guards.sources import GuardSources

_SETTINGS = (bool, int, float, str, type(None), torch.dtype)
# A collection that the code itself changes, such as a log, is no setting.
_CHANGED_BY: dict[type, tuple[str, ...]] = {
    list: ("append", "extend", "insert", "pop"),
    set: ("add", "update"),
    tuple: (),
    frozenset: (),
}
_OVERRIDES = ("__torch_function__", "__torch_dispatch__")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if type(inner) is CodeType else ()


def _package(obj: Any) -> str:
    return str(obj.__module__).partition(".")[0]


def _namespace(obj: Any) -> Any:
    """Its entries, read without running any of its code."""
    try:
        return obj if type(obj) is dict else object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def _is_setting(value: Any, depth: int = 3) -> bool:
    if type(value) in _CHANGED_BY:
        return depth > 0 and all(_is_setting(item, depth - 1) or type(item) is OpOverload for item in value)
    return type(value) in _SETTINGS


class _Search:
    """Follows every name and string in the code into every object that it has reached. It may guard too much."""

    def __init__(self, cls: type) -> None:
        self.bases = [base for base in cls.__mro__ if _package(base) not in ("torch", "builtins")]
        self.reached: dict[int, Any] = {id(base): base for base in self.bases}
        self.named: dict[Any, None] = dict.fromkeys(_OVERRIDES)
        self.assigned: set[Any] = set()
        self.settings: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}

    def _function(self, fn: FunctionType) -> None:
        for step in _instructions(fn.__code__):
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
                self.assigned.add(step.argval)
            elif type(step.argval) is str and "FAST" not in step.opname:
                self.named[step.argval] = None
        self.reached[id(fn.__globals__)] = fn.__globals__
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            if cell != CellType():  # it is filled
                self._found(cell, name, cell.cell_contents)

    def _found(self, owner: Any, name: Any, value: Any) -> None:
        if _is_setting(value):
            self.settings[id(owner), name] = owner, name, value
        elif type(value) in (classmethod, staticmethod, property):
            self._found(owner, name, value.fget if type(value) is property else value.__func__)
        elif type(value) is FunctionType:
            if id(value) not in self.reached and _package(value) in map(_package, self.bases):
                self.reached[id(value)] = value
                self._function(value)
        elif not issubclass(type(value), torch.Tensor) and not self._is_torchs(value):
            self.reached[id(value)] = value

    @staticmethod
    def _is_torchs(value: Any) -> bool:
        entries = _namespace(value)
        names = (type(value).__module__, entries.get("__module__"), entries.get("__name__"))
        return any(type(name) is str and name.partition(".")[0] == "torch" for name in names)

    def run(self) -> list[tuple[Any, Any, Any]]:
        size = None
        while size != (size := (len(self.reached), len(self.named))):
            for owner in list(self.reached.values()):
                for name, value in list(_namespace(owner).items()):
                    if name in self.named if type(name) is str else callable(value):  # handlers are keyed by ops
                        self._found(owner, name, value)
        return [
            (owner, name, value)
            for owner, name, value in self.settings.values()
            if name not in self.assigned and self.named.keys().isdisjoint(_CHANGED_BY.get(type(value), ()))
        ]


def _read(owner: Any, name: Any) -> Any:
    return owner.cell_contents if type(owner) is CellType else _namespace(owner).get(name)


def _snapshot(value: Any) -> Any:
    return type(value)(map(_snapshot, value)) if type(value) in _CHANGED_BY else value


def guard_settings(sources: GuardSources, cls: type) -> None:
    script = sources.script
    for owner, name, value in _Search(cls).run():
        expression = f"{script.constant(_read)}({script.keep(owner, 'settings')}, {script.constant(name)})"
        sources.guard_value(expression, _snapshot(value), f"{name}, which {cls.__name__} reads,")
