"""Guards the settings that a tensor subclass's `__torch_function__` and `__torch_dispatch__` may read.

These overrides are not interpreted, and compiled code does not run them again, so a change to a flag that they read
would go unnoticed. A *setting* is a simple value, such as a number or a string, which a search of their code finds.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from jitcore._torch import OpOverload
from jitcore.frontend.guards.tracker import SourceTracker

_SETTING_TYPES = (bool, int, float, str, type(None), torch.dtype)
# The collections that can be settings, each with the methods that change it. If the code mentions one of those methods,
# collections of that type are taken to be logs or the like, and are not guarded.
_MUTATING_METHODS: dict[type, tuple[str, ...]] = {
    list: ("append", "extend", "insert", "pop"),
    set: ("add", "update"),
    tuple: (),
    frozenset: (),
}
_OVERRIDES = ("__torch_function__", "__torch_dispatch__")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of all the code that is nested in it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _instructions(inner)


def _package(obj: Any) -> str:
    return str(obj.__module__).partition(".")[0]


def _namespace(obj: Any) -> Any:
    """Return `obj` if it is a dict, and otherwise its attributes, without running any of the program's code."""
    try:
        return obj if type(obj) is dict else object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def _is_setting(value: Any, depth: int = 3) -> bool:
    """Return whether `value` is a simple value, or a collection of those and of ops that nests at most `depth` deep."""
    if type(value) in _MUTATING_METHODS:
        return depth > 0 and all(_is_setting(item, depth - 1) or type(item) is OpOverload for item in value)
    return type(value) in _SETTING_TYPES


class _SettingSearch:
    """A search for the settings that the overrides of one subclass may read.

    It looks up every name and string of the code that it has reached in every object that it has reached, until it
    finds nothing new. So it may find settings that the code never reads.
    """

    def __init__(self, cls: type, methods: tuple[str, ...]) -> None:
        self.bases = [base for base in cls.__mro__ if _package(base) not in ("torch", "builtins")]
        self.reached: dict[int, Any] = {id(base): base for base in self.bases}  # the objects to search, by id
        self.mentioned: dict[Any, None] = dict.fromkeys(methods)  # the names and strings in the code
        self.assigned: set[Any] = set()  # the names that the code assigns to, which are state and not settings
        self.methods = methods
        self.settings: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}

    def _visit_function(self, fn: FunctionType) -> None:
        """Collect the names that `fn` mentions or assigns, and reach its globals and the contents of its closure."""
        for instruction in _instructions(fn.__code__):
            if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
                self.assigned.add(instruction.argval)
            elif type(instruction.argval) is str and "FAST" not in instruction.opname:
                self.mentioned[instruction.argval] = None
        self.reached[id(fn.__globals__)] = fn.__globals__
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            if cell != CellType():  # the cell is not empty
                self._visit(cell, name, cell.cell_contents)

    def _visit(self, owner: Any, name: Any, value: Any) -> None:
        """Note `value`, which `owner` holds under `name`, as a setting, as code to read, or as an object to search."""
        if _is_setting(value):
            self.settings[id(owner), name] = owner, name, value
        elif type(value) in (classmethod, staticmethod, property):
            self._visit(owner, name, value.fget if type(value) is property else value.__func__)
        elif type(value) is FunctionType:
            if id(value) not in self.reached and _package(value) in map(_package, self.bases):
                self.reached[id(value)] = value
                self._visit_function(value)
        elif not issubclass(type(value), torch.Tensor) and not self._belongs_to_torch(value):
            self.reached[id(value)] = value

    @staticmethod
    def _belongs_to_torch(value: Any) -> bool:
        """Return whether `value` is one of torch's modules or classes, or an instance of such a class."""
        entries = _namespace(value)
        names = (type(value).__module__, entries.get("__module__"), entries.get("__name__"))
        return any(type(name) is str and name.partition(".")[0] == "torch" for name in names)

    def run(self) -> list[tuple[Any, Any, Any]]:
        """Return the owner, the name and the value of each setting, and of each method that the search began with."""
        size = None
        while size != (size := (len(self.reached), len(self.mentioned))):
            for owner in list(self.reached.values()):
                for name, value in list(_namespace(owner).items()):
                    # A callable under a key that is not a string is taken to be a handler in a table of ops.
                    may_be_read = name in self.mentioned if type(name) is str else callable(value)
                    if may_be_read:
                        self._visit(owner, name, value)
        methods = [(base, name, vars(base).get(name)) for base in self.bases for name in self.methods]
        return methods + [
            (owner, name, value)
            for owner, name, value in self.settings.values()
            if name not in self.assigned and self.mentioned.keys().isdisjoint(_MUTATING_METHODS.get(type(value), ()))
        ]


def _read(owner: Any, name: Any) -> Any:
    """Return the present value of a setting. The prologue calls this."""
    return owner.cell_contents if type(owner) is CellType else _namespace(owner).get(name)


def _snapshot(value: Any) -> Any:
    """Return a copy of a setting that later changes to its collections do not affect."""
    return type(value)(map(_snapshot, value)) if type(value) in _MUTATING_METHODS else value


def guard_settings(sources: SourceTracker, cls: type, methods: tuple[str, ...] = _OVERRIDES) -> None:
    """Guard some methods of the tensor subclass `cls`, by default its overrides, and the settings that they read."""
    script = sources.script
    for owner, name, value in _SettingSearch(cls, methods).run():
        expression = f"{script.constant(_read)}({script.global_name(owner, 'settings')}, {script.constant(name)})"
        sources.guard_value(expression, _snapshot(value), f"{name}, which {cls.__name__} reads,")
