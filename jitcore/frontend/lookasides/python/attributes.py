"""Lookasides for reading, writing and deleting attributes.

They follow CPython's algorithm step by step, so that each step is guarded and each descriptor call is recorded.
"""

from __future__ import annotations

import collections
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from jitcore import _torch
from jitcore.frontend import kinds, process_state
from jitcore.frontend.guards import batches
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside, methods, refuse
from jitcore.frontend.lookasides.torch import cuda_state, op_lookup, tensor_attributes
from jitcore.interpreter import MISSING
from jitcore.ir import wrapping

_NAMEDTUPLE_FIELD = type(vars(collections.namedtuple("_", "field"))["field"])
_LRU_CACHE = type(functools.cache(print))
# The guards assume that a call leaves these fields of an older object as they are.
_MANY_TENSORS = 32
_STRUCTURAL_FIELDS = ("__class__", "__dict__", "__code__", "__bases__")


def _attribute_error(obj: Any, name: str) -> AttributeError:
    """Return the error that CPython raises for a missing attribute."""
    owner = f"{type(obj).__name__!r} object"
    if kinds.is_a(obj, (type, types.ModuleType)):
        owner = f"{'type object' if kinds.is_a(obj, type) else 'module'} {obj.__name__!r}"
    return AttributeError(f"{owner} has no attribute {name!r}", name=name, obj=obj)


def _attribute_name(rec: PythonContext, name: Any) -> str:
    """Check that an attribute's name is a string, and specialize it."""
    if type(name) is str and id(name) not in rec.builder.table:
        return name
    if not kinds.is_a(name, str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    rec.builder.specialize(name := data.plain_value(rec, name))
    return name


def instance_dict(rec: PythonContext, obj: Any) -> Any:
    """Return and guard the `__dict__` of an instance, or None if it has none. No code of the program runs."""
    if kinds.is_a(obj, threading.local):  # each thread has a `__dict__` of its own
        read = threading.local.__getattribute__
        return rec.sources.read_call(read, obj, "__dict__") if rec.sources.get(obj) else read(obj, "__dict__")
    if not type(obj).__dictoffset__:
        return None
    for cls in type(obj).__mro__:
        if type(descriptor := vars(cls).get("__dict__")) in kinds.C_SLOTS:
            return rec.sources.slot(obj, descriptor)
    return None


def _is_data_descriptor(rec: PythonContext, found: Any) -> bool:
    cls = type(found)
    return rec.class_attribute(cls, "__set__") is not MISSING or rec.class_attribute(cls, "__delete__") is not MISSING


# Reading


@lookaside(getattr)
def _get_attribute(rec: TensorContext, fn: Any, obj: Any, name: str, /, *default: Any) -> Any:
    if len(default) > 1:
        return refuse(rec, fn, obj, name, *default)
    name = _attribute_name(rec, name)
    if type(obj) in kinds.ATOMS or kinds.is_a(obj, kinds.TYPE_FORMS) or kinds.is_foreign_value(obj):
        # The methods of a number, and the attributes that it lacks, follow from its type. Other attributes do not.
        if not callable(value := getattr(obj, name, *default)) and hasattr(obj, name):
            rec.builder.specialize(obj)
        if rec.sources.get(obj):
            rec.sources.guard_identity(obj)
        return value
    if kinds.is_device_properties(obj) and not name.startswith("__"):
        rec.sources.guard_identity(obj)
        return getattr(obj, name, *default)
    if kinds.is_tensor(obj) and (found := tensor_attributes.read_wrapper(rec, obj, name)) is not MISSING:
        return found
    op_lookup.preload(obj, name)
    return _call_attribute_hooks(rec, obj, name, *default)


def _call_attribute_hooks(rec: PythonContext, obj: Any, name: str, *default: Any) -> Any:
    """Try `__getattribute__`, then `__getattr__`, and then the default if there is one."""
    try:
        try:
            method = rec.class_attribute(type(obj), "__getattribute__")
            if method is object.__getattribute__ or type(obj) is types.ModuleType:
                return _getattribute(rec, method, obj, name)
            return data.call_special(rec, method, obj, name)
        except AttributeError:
            if (hook := rec.special(obj, "__getattr__")) is MISSING:
                raise
        return rec.call(hook, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


@lookaside(hasattr)
def _has_attribute(rec: TensorContext, fn: Any, obj: Any, name: str, /) -> bool:
    return _get_attribute(rec, getattr, obj, name, MISSING) is not MISSING


@lookaside(vars)
def _vars(rec: TensorContext, fn: Any, obj: Any, /) -> Any:
    if (found := _get_attribute(rec, getattr, obj, "__dict__", MISSING)) is MISSING:
        raise TypeError("vars() argument must have __dict__ attribute")
    return found


def _is_one_of_many_bare_tensors(rec: PythonContext, obj: Any, found: Any) -> bool:
    """Return whether a method is read from a tensor without attributes, in a call that guards such tensors together."""
    if (
        type(obj) not in kinds.PLAIN_TENSORS
        or len(rec.builder.inputs) < _MANY_TENSORS
        or _is_data_descriptor(rec, found)
    ):
        return False
    return not rec.sources.get(vars(obj)) and rec.sources.batches.lacks(obj, batches.ATTRIBUTES)


def _read_from_instance(rec: PythonContext, obj: Any, name: str) -> Any:
    """Look up an attribute as `object.__getattribute__` does, and return `MISSING` if there is none."""
    cls = type(obj)
    found = rec.class_attribute(cls, name)
    if found is not MISSING and _is_one_of_many_bare_tensors(rec, obj, found):
        return rec.bind_descriptor(found, obj, cls)
    if (
        found is MISSING
        or not _is_data_descriptor(rec, found)
        or rec.class_attribute(type(found), "__get__") is MISSING
    ):
        namespace = instance_dict(rec, obj)
        if namespace is not None and (value := rec.sources.entry(namespace, name)) is not MISSING:
            return value
    return found if found is MISSING else rec.bind_descriptor(found, obj, cls)


def _read_from_class(rec: PythonContext, cls: type, name: str) -> Any:
    """Look up an attribute of a class, where a data descriptor of the metaclass comes first."""
    from_meta = rec.class_attribute(type(cls), name)
    metaclass_wins = from_meta is not MISSING and _is_data_descriptor(rec, from_meta)
    if not metaclass_wins and (found := rec.class_attribute(cls, name)) is not MISSING:
        return rec.bind_descriptor(found, None, cls)
    return from_meta if from_meta is MISSING else rec.bind_descriptor(from_meta, cls, type(cls))


def _read_from_module(rec: PythonContext, module: Any, name: str) -> Any:
    """Look up an attribute of a module, and else call the module's own `__getattr__` function."""
    value = _read_from_instance(rec, module, name)
    if value is MISSING and (hook := rec.sources.entry(instance_dict(rec, module), "__getattr__")) is not MISSING:
        return rec.call(hook, name)
    return value


def _read_from_super(rec: PythonContext, proxy: Any, name: str) -> Any:
    """Look up an attribute of a `super()` object in the rest of the MRO."""
    after, obj, cls = (rec.sources.attribute(proxy, n) for n in ("__thisclass__", "__self__", "__self_class__"))
    found = MISSING if name == "__class__" or cls is None else rec.sources.class_attribute(cls, name, after)
    return (
        _read_from_instance(rec, proxy, name)
        if found is MISSING
        else rec.bind_descriptor(found, None if obj is cls else obj, cls)
    )


def _read_from_method(rec: PythonContext, method: Any, name: str) -> Any:
    """Look up an attribute of a bound method, and else of its function."""
    value = _read_from_instance(rec, method, name)
    return rec.call(getattr, rec.sources.attribute(method, "__func__"), name) if value is MISSING else value


# The builtin classes whose `__getattribute__` differs from that of `object`.
_READERS: dict[type, Callable[[PythonContext, Any, str], Any]] = {
    type: _read_from_class,
    types.ModuleType: _read_from_module,
    super: _read_from_super,
    types.MethodType: _read_from_method,
}


def _is_slot_wrapper(names: tuple[str, ...], fn: Any) -> bool:
    """Return whether `fn` is a special method of a C class, with one of these names."""
    return type(fn) is types.WrapperDescriptorType and fn.__name__ in names


@family(partial(_is_slot_wrapper, ("__getattribute__",)))
def _getattribute(rec: PythonContext, fn: Any, obj: Any, name: str, /) -> Any:
    """Record the `__getattribute__` of any C class."""
    if fn.__objclass__ in weakref.ProxyTypes:
        return rec.fall_back("it reads through a weak proxy", fn, obj, name)
    name = _attribute_name(rec, name)
    if type(obj) is type and fn.__objclass__ is object and kinds.is_builtin_type(obj):
        fn(obj, name)  # from Python 3.12 on, this may raise, since such a class keeps its attributes elsewhere
    if (value := _READERS.get(fn.__objclass__, _read_from_instance)(rec, obj, name)) is MISSING:
        raise _attribute_error(obj, name)
    return value


# Descriptors


@lookaside(*methods((types.FunctionType, _LRU_CACHE, data.PYBIND_METHOD, *kinds.C_DESCRIPTORS), "__get__"))
def _bind(rec: PythonContext, fn: Any, /, *args: Any) -> Any:
    """Bind a function to an instance, which reads nothing that needs a guard."""
    return fn(*args)


@lookaside(*methods((staticmethod, classmethod), "__get__"))
def _bind_wrapped(rec: PythonContext, fn: Any, wrapper: Any, obj: Any, owner: Any = None, /) -> Any:
    """Bind a static method or a class method, and guard the function inside it."""
    if obj is None and owner is None:
        return refuse(rec, fn, wrapper, obj, owner)
    function = rec.sources.attribute(wrapper, "__func__")
    if fn.__objclass__ is staticmethod:
        return function
    owner = type(obj) if owner is None else owner
    # Before Python 3.13, a class method passes the class on to a descriptor inside it, such as a property.
    if sys.version_info < (3, 13) and rec.class_attribute(type(function), "__get__") is not MISSING:
        return rec.bind_descriptor(function, owner, owner)
    return fn(wrapper, None, owner)


@lookaside(functools.cached_property.__get__)
def _cached_property(rec: PythonContext, fn: Any, found: Any, /, instance: Any, owner: Any = None) -> Any:
    """Read a `cached_property`, without the lock that Python 3.11 takes and that cannot be recorded."""
    if instance is None:
        return found
    name = rec.call(getattr, found, "attrname")
    if name is None or type(instance_dict(rec, instance)) is not dict:
        return refuse(rec, fn, found, instance, owner)
    namespace = rec.call(getattr, instance, "__dict__")
    if (value := rec.call(dict.get, namespace, name, MISSING)) is MISSING:
        rec.call(dict.__setitem__, namespace, name, value := rec.call(rec.call(getattr, found, "func"), instance))
    return value


@lookaside(*methods(property, "__get__ __set__ __delete__"))
def _call_property(rec: PythonContext, fn: Any, found: Any, obj: Any, /, *args: Any) -> Any:
    """Call the getter, setter or deleter of a property."""
    field = {"__get__": "fget", "__set__": "fset", "__delete__": "fdel"}[fn.__name__]
    if (obj is None and field == "fget") or (accessor := rec.sources.attribute(found, field)) is None:
        return fn(found, obj, *args)
    result = rec.call(accessor, obj, *(args if field == "fset" else ()))
    return result if field == "fget" else None


@lookaside(*methods((*kinds.C_SLOTS, _NAMEDTUPLE_FIELD), "__get__"))
def _read_slot(rec: TensorContext, fn: Any, descriptor: Any, obj: Any, /, *owner: Any) -> Any:
    """Read a field through a C descriptor, such as one of `__slots__` or a tensor's `shape`."""
    if obj is None:
        return fn(descriptor, obj, *owner)
    name = getattr(descriptor, "__name__", "")
    if name == "__class__":
        return type(obj)
    if getattr(descriptor, "__objclass__", None) is _torch.TensorBase:
        return tensor_attributes.read(rec, obj, descriptor)
    if cuda_state.is_run_time_object(rec, obj) and not name.startswith("__"):
        return cuda_state.read_attribute(rec, obj, name)
    if kinds.is_a(obj, type) and name == "__dict__":
        return rec.sources.namespace_of(obj)
    if (value := rec.sources.slot(obj, descriptor)) is MISSING:
        return fn(descriptor, obj, *owner)
    if name == "__context__":
        process_state.depend_on_handled(rec, value)
    return value


@lookaside(*methods((*kinds.C_SLOTS, _NAMEDTUPLE_FIELD), "__set__ __delete__"))
def _write_slot(rec: TensorContext, fn: Any, descriptor: Any, obj: Any, value: Any = MISSING, /) -> None:
    """Write a field through a C descriptor, or delete it if no value is given."""
    if type(descriptor) is _NAMEDTUPLE_FIELD:
        fn(descriptor, obj, *() if value is MISSING else (value,))  # raises
    if getattr(descriptor, "__name__", "") in _STRUCTURAL_FIELDS and rec.effects.outlives(obj):
        rec.stop(f"it replaces the {descriptor.__name__} of {kinds.describe(obj)}")
    if descriptor is vars(BaseException)["args"] and value is not MISSING and kinds.is_a(obj, BaseException):
        value = rec.call(tuple, value)
    if getattr(descriptor, "__objclass__", None) is _torch.TensorBase:
        tensor_attributes.write(rec, obj, descriptor.__name__, value)
    else:
        rec.effects.write_slot(obj, descriptor, value)


# Writing


@lookaside(setattr, delattr)
def _set_attribute(rec: PythonContext, fn: Any, obj: Any, name: str, /, *value: Any) -> None:
    data.call_special(
        rec, rec.class_attribute(type(obj), f"__{fn.__name__}__"), obj, _attribute_name(rec, name), *value
    )


@family(partial(_is_slot_wrapper, ("__setattr__", "__delattr__")))
def _setattr(rec: PythonContext, fn: Any, obj: Any, name: str, /, *value: Any) -> None:
    """Record the `__setattr__` or `__delattr__` of any C class. `value` is empty for a deletion."""
    if kinds.is_a(obj, type) and not issubclass(fn.__objclass__, type):
        return refuse(rec, fn, obj, name, *value)
    name = _attribute_name(rec, name)
    found = rec.class_attribute(type(obj), name)
    if wrapping.is_wrapper(obj) and getattr(found, "__objclass__", None) is not _torch.TensorBase:
        rec.fall_back(f"it sets an attribute of a {type(obj).__name__}", fn, obj, name, *value)
    elif fn.__objclass__ in weakref.ProxyTypes:
        rec.fall_back(f"it writes to {kinds.describe(obj)}", fn, obj, name, *value)
    elif found is not MISSING and _is_data_descriptor(rec, found):
        if (write := rec.special(found, "__set__" if value else "__delete__")) is MISSING:
            fn(obj, name, *value)  # raises
        rec.call(write, obj, *value)
    else:
        _write_namespace(rec, fn, obj, name, *value)


def _write_namespace(rec: PythonContext, fn: Any, obj: Any, name: str, /, *value: Any) -> None:
    """Store `value` in the `__dict__` of an instance or a class, or delete the entry if no value is given."""
    sources, effects = rec.sources, rec.effects
    if kinds.is_a(obj, type) and (source := sources.get(obj)) and not kinds.is_builtin_type(source.value):
        effects.write_class(obj, name, *(value or [MISSING]))
    elif kinds.is_a(obj, type) or (namespace := instance_dict(rec, obj)) is None:
        fn(obj, name, *value)  # it writes to a class that the call made, or raises
    elif not value and sources.entry(namespace, name) is MISSING:
        raise _attribute_error(obj, name)
    else:
        rec.call(dict.__setitem__ if value else dict.__delitem__, namespace, name, *value)
