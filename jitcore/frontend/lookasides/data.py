"""Helpers that prepare the program's objects for a function that is written in C.

The recorder cannot see what C code reads or calls. So C code may be given only *data*: objects that it can inspect
without running Python code or tensor ops, and whose contents have been guarded.
"""

from __future__ import annotations

import enum
import gc
import operator
import re
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.torch_version import TorchVersion

from jitcore.frontend import kinds
from jitcore.frontend.builder import ArgumentSnapshot
from jitcore.frontend.guards import keys
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.interpreter import MISSING
from jitcore.ir.trace import Kind, Node
from jitcore.ir.values import leaves, values_in

VIEWS = tuple(type(view) for d in ({0: 0}, OrderedDict({0: 0})) for view in (d.keys(), d.values(), d.items()))
# Instances of these classes stand for themselves, so C code does not depend on their contents.
_OPAQUE_CLASSES = (type, types.ModuleType, types.CodeType, enum.Enum, *kinds.TYPE_FORMS)
_COMPARING = ("__eq__", "__hash__")
_READING = ("__iter__", "__getitem__", "__len__")
_CONVERTING = ("__int__", "__float__", "__complex__", "__round__", "__bytes__", "__str__", "__repr__", "__format__")
PYBIND_METHOD = type(vars(SDPBackend)["__hash__"])
_C_METHODS = frozenset((*kinds.C_DESCRIPTORS, PYBIND_METHOD))
# The default of a lookaside's optional parameter. Unlike `MISSING`, it is never passed as an argument.
OMITTED: Any = object()
_MAX_COMPARED = 32  # keys, in place of one lookup
_SLICE_FIELDS = ("start", "stop", "step")
_MAX_DEPTH = 50
_PLAIN_SCALARS = frozenset((bool, int, float, str))
# What a call on texts may give besides a scalar, if the prologue makes the call.
_TEXT_RESULTS = (list, tuple, re.Match, type(None))


def is_hook(found: Any) -> bool:
    """Return whether a special method that was found on a class may run the program's code."""
    return found is not MISSING and found is not None and type(found) not in _C_METHODS


def overrides(rec: PythonContext, cls: type, *names: str) -> bool:
    """Return whether any of the named methods of `cls` may run the program's code."""
    return not kinds.is_builtin_type(cls) and any(is_hook(rec.class_attribute(cls, name)) for name in names)


def is_subtype(rec: PythonContext, cls: type, base: type) -> bool:
    """Return whether `base` is in the MRO of `cls`, without asking a metaclass, and guard that MRO."""
    rec.sources.class_attribute(cls, "", after=object)  # a search of no class guards the MRO alone
    return type.__subclasscheck__(base, cls)


def call_special(rec: PythonContext, method: Any, obj: Any, /, *args: Any) -> Any:
    """Record a call of a special method that was found on the class of `obj`."""
    if type(method) is types.FunctionType or type(method) in kinds.C_INSTANCE_METHODS:
        return rec.call(method, obj, *args)
    return rec.call(rec.bind_descriptor(method, obj, type(obj)), *args)


def _referent(view: Any) -> Any:
    return gc.get_referents(view)[0]


def mapping_behind(rec: PythonContext, view: Any) -> Any:
    """Return and guard the mapping that a dict view or a mapping proxy shows."""
    return rec.sources.read_call(_referent, view) if rec.sources.get(view) else _referent(view)


def plain_value(rec: PythonContext, value: Any) -> Any:
    """Return and guard the number or str in an instance of a subclass of one. Return any other object as it is."""
    if type(value) in kinds.ATOMS or not kinds.is_a(value, kinds.SCALARS):
        return value
    if kinds.is_numpy_scalar(value) and rec.builder.known(value):  # `numpy.float64` derives from `float`
        return call_pure(rec, float, value)
    base: Any = next(base for base in kinds.SCALARS if kinds.is_a(value, base))
    read = base.__getnewargs__
    may_differ = not kinds.is_atom(value) and not kinds.is_singleton(value) and rec.sources.get(value)
    parts = rec.sources.read_call(read, value) if may_differ else read(value)
    return complex(*parts) if base is complex else parts[0]


def _hashes_purely(rec: PythonContext, value: Any) -> bool:
    """Return whether `value` has a `__hash__` in Python that has no side effects and runs no tensor ops.

    The equality of such an object is assumed to follow from its fields.
    """
    if not overrides(rec, type(value), "__hash__"):
        return False
    effects, nodes = len(rec.effects.log), len(rec.builder.nodes)
    rec.call(hash, value)
    return effects == len(rec.effects.log) and all(n.op.kind is Kind.NUMBER for n in rec.builder.nodes[nodes:])


def is_data(rec: PythonContext, value: Any, numbers: list[Any], *, by_identity: bool = False, depth: int = 0) -> bool:
    """Return whether `value` is data, and guard all of it that C code could look at.

    The run-time numbers in `value` are appended to `numbers`. Pass `by_identity` if C code will only hash and compare
    the value, as it does a dict key. Objects that hash and compare by identity or by their fields then count as data.
    """
    if type(value) in kinds.ATOMS or kinds.is_foreign_value(value):
        if rec.builder.known(value):
            numbers.append(value)
        return True
    if depth > _MAX_DEPTH:
        return False
    if _stands_for_itself(value, by_identity):
        if type(value) in kinds.TYPE_FORMS and rec.sources.get(value):
            rec.sources.guard_identity(value)
        return True
    parts = _guarded_parts(rec, value, by_identity)
    return parts is not None and all(
        is_data(rec, part, numbers, by_identity=by_identity, depth=depth + 1) for part in parts
    )


def _stands_for_itself(value: Any, by_identity: bool) -> bool:
    """Return whether `value` is data whatever it holds, as a class or a member of an enum is."""
    return (
        kinds.is_a(value, _OPAQUE_CLASSES)
        or kinds.is_foreign_enum(value)
        or (by_identity and kinds.is_singleton(value))
    )


def _guarded_parts(rec: PythonContext, value: Any, by_identity: bool) -> Iterable[Any] | None:
    """Guard one level of `value`, and return the objects in it that C code could reach, or None if it is not data."""
    cls = type(value)
    if cls is slice:
        return _slice_fields(rec, value)
    if cls is weakref.ref:
        return [rec.call(value)]
    if cls in VIEWS:  # the prologue cannot reach the dict behind a view that is older than the call
        return None if rec.sources.get(value) else value
    if cls is types.MappingProxyType and type(_referent(value)) is not dict:
        return None
    if cls is types.MappingProxyType and not rec.sources.get(value):
        return [_referent(value)]
    if kinds.container_base(value) and not overrides(rec, cls, *_COMPARING, *_READING):
        rec.sources.guard_contents(value)
        held = kinds.contents(value)
        return [*held, *held.values()] if type(held) is dict else held
    if kinds.builtin_base(cls) in kinds.SCALARS:  # an instance of a subclass of a number or of str
        plain_value(rec, value)
        hooks = _COMPARING if by_identity else (*_COMPARING, *_CONVERTING)
        return () if cls is TorchVersion or not overrides(rec, cls, *hooks) else None
    return _guarded_key_parts(rec, value) if by_identity else None


def _guarded_key_parts(rec: PythonContext, value: Any) -> Iterable[Any] | None:
    """Guard and return the objects that the hash and equality of `value` depend on, or None if they are unknown."""
    cls = type(value)
    if cls is types.MethodType:
        for name in ("__func__", "__self__"):
            rec.sources.attribute(value, name)
        return ()
    if kinds.builtin_base(cls) is object and overrides(rec, cls, "__eq__") and _hashes_purely(rec, value):
        slots = (d for owner in cls.__mro__ for d in vars(owner).values() if type(d) is types.MemberDescriptorType)
        return [rec.call(getattr, value, "__dict__", None), *(rec.sources.slot(value, slot) for slot in slots)]
    return () if kinds.is_tensor(value) or rec.class_attribute(cls, "__eq__") is object.__eq__ else None


def _slice_fields(rec: PythonContext, value: slice) -> list[Any]:
    return [rec.sources.attribute(value, name) for name in _SLICE_FIELDS]


def specialize(rec: PythonContext, value: Any, *, by_identity: bool = False) -> bool:
    """Return whether `value` is data, as `is_data` does. If it is, specialize the run-time numbers in it."""
    numbers: list[Any] = []
    if not is_data(rec, value, numbers, by_identity=by_identity):
        return False
    for number in numbers:
        rec.builder.specialize(number)
    return True


def guard_key(rec: PythonContext, value: Any) -> Any:
    """Guard and return a value that C code is about to hash. Stop the recording if its equality cannot be guarded."""
    if not specialize(rec, value, by_identity=True) and rec.class_attribute(type(value), "__hash__") is not None:
        rec.stop(f"it hashes {kinds.describe(value)}, whose equality is its own code")
    return value


def guard_lookup(rec: PythonContext, container: Any, value: Any) -> Any:
    """Guard and return a key that is about to be looked up in `container`.

    The prologue cannot look up an object that the call made, so in that case every key of the container is guarded.
    """
    if kinds.is_a(container, dict) and keys.admit(rec.sources, container, value):
        return value
    guard_key(rec, value)
    if rec.sources.get(container) and not rec.sources.reachable(value):
        rec.sources.guard_contents(container)
        for other in kinds.contents(container):
            guard_key(rec, other)
    return value


def lacks_changing_int(rec: PythonContext, container: Any, value: Any) -> bool:
    """Return whether a value is a dynamic int that a small set or dict of ints lacks, and if so guard that.

    A schedule tests its step count against milestones in this way, and hashing the count would specialize it.
    """
    if type(value) is not int or value not in rec.dynamic:
        return False
    contents = kinds.contents(container)
    is_plain = all(type(key) is int for key in contents) and (
        type(contents) is not dict or all(map(kinds.is_atom, contents.values()))
    )
    if not is_plain or not 0 < len(contents) <= _MAX_COMPARED or value in contents:
        return False
    rec.sources.guard_contents(container)
    return not any(rec.truth(rec.call(operator.eq, value, key)) for key in contents)


def as_index(rec: PythonContext, value: Any) -> Any:
    """Return a position or a count as a constant, after recording its `__index__` if it has one."""
    if not kinds.is_atom(value) and rec.class_attribute(type(value), "__index__") is not MISSING:
        value = rec.call(operator.index, value)
    rec.builder.specialize(value)
    return value


def as_subscript(rec: PythonContext, value: Any) -> Any:
    """Return an index or a slice for a builtin sequence as a constant, after recording any `__index__` calls."""
    if type(value) is not slice:
        return as_index(rec, value)
    fields = dict(zip(_SLICE_FIELDS, _slice_fields(rec, value)))
    for name in ("step", "start", "stop"):  # CPython's order
        fields[name] = as_index(rec, fields[name])
        slice(None, None, fields[name] if name == "step" else None).indices(0)  # each raises for an invalid field
        slice(fields[name]).indices(0)
    return slice(*fields.values())


def query(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function without side effects, and make the prologue repeat the call and guard its result.

    Fall back if the prologue cannot reach the arguments, or if the call raises and the program might go on.
    """
    if not rec.sources.reachable((*args, *kwargs.values())):
        return rec.fall_back(f"it passes a new object to {kinds.describe(fn)}", fn, *args, **kwargs)
    try:
        return rec.sources.read_call(fn, *args, **kwargs)
    except Exception:
        if rec.may_catch():
            rec.stop(f"it may catch an error of {kinds.describe(fn)}, which no guard covers")
        raise


def are_constant_scalars(rec: PythonContext, /, *values: Any) -> bool:
    """Return whether these are all plain numbers and strings that are the same in every call. This is a quick test."""
    run_time = rec.builder.table
    for value in values:  # noqa: SIM110  (a generator would double the time)
        if type(value) not in _PLAIN_SCALARS or id(value) in run_time:
            return False
    return True


def call_pure(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a C function that only computes with its arguments, or fall back if they are not data.

    If the call turns run-time numbers into a number or a bool, it becomes a node. If they are all texts that the
    prologue has read, the prologue repeats the call. Otherwise its run-time numbers are specialized, and so its result,
    or its exception, is a constant.
    """
    if not kwargs and are_constant_scalars(rec, *args):
        return fn(*args)
    numbers: list[Any] = []
    if not is_data(rec, (args, kwargs), numbers):
        unsupported = next(arg for arg in (*args, *kwargs.values()) if not is_data(rec, arg, []))
        return rec.fall_back(f"it passes {kinds.describe(unsupported)} to {kinds.describe(fn)}", fn, *args, **kwargs)
    try:
        result = fn(*args, **kwargs)
        result = bool(result) if type(result) is torch.SymBool else result
        if numbers and (recorded := _record_pure(rec, fn, (args, kwargs), numbers, result)) is not MISSING:
            numbers, result = [], recorded  # none of them has to be specialized
        return result
    finally:
        for number in numbers:
            rec.builder.specialize(number)


def _record_pure(rec: PythonContext, fn: Any, arguments: Any, numbers: list[Any], result: Any) -> Any:
    """Make later calls repeat a pure call on the run-time `numbers`, and return its result, or else `MISSING`."""
    builder = rec.builder
    is_scalar = kinds.can_be_run_time(result) or type(result) is bool or kinds.is_numpy_scalar(result)
    if not (is_scalar or type(result) in _TEXT_RESULTS) or not all(map(kinds.is_atom, leaves(arguments))):
        return MISSING
    symbolic = builder.symbolic(arguments)
    if set(values := values_in(symbolic)) != set(map(builder.known, numbers)):
        return MISSING
    if all(map(rec.dynamic.is_input_text, values)):
        return rec.dynamic.compute_in_prologue(fn, symbolic, result)
    if not is_scalar:
        return MISSING
    node = Node(builder.op(fn, builder.number_kind(values)), *symbolic)
    return builder.finish(node, ArgumentSnapshot(builder, []), result)


def unpack(rec: PythonContext, tree: Any, enclosing: tuple[int, ...] = (), *, exact: bool = False) -> Any:
    """Copy nested sequences and dicts into plain tuples, lists and dicts, and guard their contents.

    With `exact`, an instance of a subclass of those is left as it is, for code that would notice its class.
    """
    cls = type(tree)
    if cls is slice:
        return slice(*_slice_fields(rec, tree))
    if cls in kinds.ATOMS or cls is torch.Size or (base := kinds.container_base(tree)) not in (tuple, list, dict):
        return tree
    if exact and cls is not base:
        return tree
    if id(tree) in enclosing:
        rec.stop(f"it passes torch {kinds.describe(tree)} that contains itself")
        return object()  # no op takes this, so the caller does not look at the arguments any further
    rec.sources.guard_contents(tree)
    held, enclosing = kinds.contents(tree), (*enclosing, id(tree))
    if base is dict:
        return {key: unpack(rec, value, enclosing, exact=exact) for key, value in held.items()}
    return base([item if type(item) in kinds.ATOMS else unpack(rec, item, enclosing, exact=exact) for item in held])
