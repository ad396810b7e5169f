"""Which objects C code may be handed: those that it can inspect without running Python or tensor ops unseen."""

from __future__ import annotations

import enum
import types
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch
from torch.torch_version import TorchVersion

from jitcore.frontend import kinds
from jitcore.frontend.builder import Watch
from jitcore.interpreter import MISSING
from jitcore.ir.trace import Kind, Node
from jitcore.ir.values import leaves, values_in

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

VIEWS = tuple(type(view) for d in ({0: 0}, OrderedDict({0: 0})) for view in (d.keys(), d.values(), d.items()))
_OBJECTS = (type, types.ModuleType, types.CodeType, enum.Enum, *kinds.TYPE_FORMS)
_COMPARING = ("__eq__", "__hash__")


def _overrides(rec: Recorder, cls: type, names: tuple[str, ...]) -> bool:
    return any(type(rec.class_attribute(cls, name)) is types.FunctionType for name in names)


def _hashes_purely(rec: Recorder, value: Any) -> bool:
    """Whether an object's `__hash__` only reads. Its equality is then taken to follow from its fields."""
    if not _overrides(rec, type(value), ("__hash__",)):
        return False
    effects, nodes = len(rec.effects.log), len(rec.builder.nodes)
    rec.call(hash, value)
    return effects == len(rec.effects.log) and all(n.op.kind is Kind.NUMBER for n in rec.builder.nodes[nodes:])


def is_data(rec: Recorder, value: Any, numbers: list[Any], *, by_identity: bool = False, depth: int = 0) -> bool:
    """Guard all of `value` that C code could look at, and collect the run-time numbers in it.

    With `by_identity`, objects that hash and compare by identity count as data, as in a dict key.
    """
    cls = type(value)
    if cls in kinds.ATOMS or kinds.is_foreign_value(value):
        numbers += [value] if rec.builder.known(value) else []
        return True
    if depth > 50:
        return False
    if kinds.is_a(value, _OBJECTS) or kinds.is_foreign_enum(value) or (by_identity and kinds.is_singleton(value)):
        if cls in kinds.TYPE_FORMS and rec.sources.get(value):
            rec.sources.guard_identity(value)
        return True
    if cls is slice:
        parts: Any = [rec.sources.attribute(value, name) for name in ("start", "stop", "step")]
    elif cls is types.MethodType and by_identity:
        for name in ("__func__", "__self__"):
            rec.sources.attribute(value, name)
        return True
    elif cls is weakref.ref:
        parts = [rec.call(value)]
    elif cls in VIEWS:
        if rec.sources.get(value):
            return False
        parts = value
    elif kinds.container_base(value) and not _overrides(rec, cls, (*_COMPARING, "__iter__", "__getitem__", "__len__")):
        rec.sources.expand(value)
        held = kinds.contents(value)
        parts = [*held, *held.values()] if type(held) is dict else held
    elif (base := kinds.builtin_base(cls)) in kinds.SCALARS:
        rec.sources.read_call(base.__getnewargs__, value) if rec.sources.get(value) else None
        return cls is TorchVersion or not _overrides(rec, cls, _COMPARING)
    elif by_identity and base is object and _overrides(rec, cls, ("__eq__",)) and _hashes_purely(rec, value):
        slots = (d for owner in cls.__mro__ for d in vars(owner).values() if type(d) is types.MemberDescriptorType)
        parts = [rec.call(getattr, value, "__dict__", None), *(rec.sources.slot(value, slot) for slot in slots)]
    else:
        return by_identity and (kinds.is_tensor(value) or rec.class_attribute(cls, "__eq__") is object.__eq__)
    return all(is_data(rec, part, numbers, by_identity=by_identity, depth=depth + 1) for part in parts)


def specialized(rec: Recorder, value: Any, *, by_identity: bool = False) -> bool:
    """Like `is_data`, and makes constants of the run-time numbers."""
    numbers: list[Any] = []
    if not is_data(rec, value, numbers, by_identity=by_identity):
        return False
    for number in numbers:
        rec.builder.specialize(number)
    return True


def key(rec: Recorder, value: Any) -> Any:
    """A value that C code is about to hash."""
    if not specialized(rec, value, by_identity=True) and rec.class_attribute(type(value), "__hash__") is not None:
        rec.stop(f"it hashes {kinds.describe(value)}, whose equality is its own code")
    return value


def key_in(rec: Recorder, container: Any, value: Any) -> Any:
    """A key to be looked up. The prologue cannot look up a new object, so it guards all that this could equal."""
    key(rec, value)
    if rec.sources.get(container) and not rec.sources.reachable(value):
        rec.sources.expand(container)
        for other in kinds.contents(container):
            key(rec, other)
    return value


def index(rec: Recorder, value: Any) -> Any:
    """A subscript or a count for a builtin sequence, with its `__index__` methods already run."""
    if type(value) is slice:
        return slice(*(index(rec, rec.sources.attribute(value, name)) for name in ("start", "stop", "step")))
    if not kinds.is_atom(value) and (convert := rec.special(value, "__index__")) is not MISSING:
        value = rec.call(convert)
    rec.builder.specialize(value)
    return value


def pure(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a C function that only computes with its arguments. On run-time numbers it becomes a node."""
    numbers: list[Any] = []
    if not is_data(rec, (args, kwargs), numbers):
        odd = next(arg for arg in (*args, *kwargs.values()) if not is_data(rec, arg, []))
        return rec.fall_back(f"it passes {kinds.describe(odd)} to {kinds.describe(fn)}", fn, *args, **kwargs)
    result = MISSING
    try:
        result = fn(*args, **kwargs)
        result = bool(result) if type(result) is torch.SymBool else result
        if numbers and type(result) in (*kinds.SCALARS, bool) and all(map(kinds.is_atom, leaves((args, kwargs)))):
            builder = rec.builder
            symbols = builder.symbolic((args, kwargs))
            if set(values_in(symbols)) == set(map(builder.known, numbers)):
                numbers = []
                op = builder.op(fn, builder.number_kind(values_in(symbols)))
                return builder.finish(Node(op, *symbols), Watch(builder, []), result)
        return result
    finally:
        for number in numbers:
            rec.builder.specialize(number)


def unpacked(rec: Recorder, tree: Any) -> Any:
    """Nested sequences and dicts as new exact tuples, lists and dicts, with all of them guarded."""
    cls = type(tree)
    if cls is slice:
        return slice(*(rec.sources.attribute(tree, name) for name in ("start", "stop", "step")))
    if cls in kinds.ATOMS or cls is torch.Size or (base := kinds.container_base(tree)) not in (tuple, list, dict):
        return tree
    rec.sources.expand(tree)
    held = kinds.contents(tree)
    return {k: unpacked(rec, v) for k, v in held.items()} if base is dict else base(unpacked(rec, v) for v in held)
