"""Attribute access, step by step as CPython does it, so that each step is guarded and each descriptor is seen."""

from __future__ import annotations

import collections
import functools
import threading
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.nn.attention import SDPBackend

from jitcore import _torch
from jitcore.frontend import kinds, process_state
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.frontend.lookasides.torch import cuda_state, tensors
from jitcore.interpreter import MISSING
from jitcore.ir import wrapping

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_FIELD = type(vars(collections.namedtuple("_", "field"))["field"])
_FOREIGN_METHOD = type(vars(SDPBackend)["__hash__"])
_CACHED = type(functools.cache(print))


def _absent(obj: Any, name: str) -> AttributeError:
    owner = f"{type(obj).__name__!r} object"
    if kinds.is_a(obj, (type, types.ModuleType)):
        owner = f"{'type object' if kinds.is_a(obj, type) else 'module'} {obj.__name__!r}"
    return AttributeError(f"{owner} has no attribute {name!r}", name=name, obj=obj)


def _checked(rec: Recorder, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    data.specialized(rec, name)
    return name


def instance_dict(rec: Recorder, obj: Any) -> Any:
    if kinds.is_a(obj, threading.local):  # each thread has its own
        read = threading.local.__getattribute__
        return rec.sources.read_call(read, obj, "__dict__") if rec.sources.get(obj) else read(obj, "__dict__")
    if not type(obj).__dictoffset__:
        return None
    found = (vars(cls).get("__dict__") for cls in type(obj).__mro__)
    descriptor = next((d for d in found if type(d) in kinds.C_SLOTS), None)
    return None if descriptor is None else rec.sources.slot(obj, descriptor)


def _is_data_descriptor(rec: Recorder, found: Any) -> bool:
    return any(rec.class_attribute(type(found), name) is not MISSING for name in ("__set__", "__delete__"))


# Reading


@lookaside(getattr)
def get_attribute(rec: Recorder, fn: Any, obj: Any, name: str, /, *default: Any) -> Any:
    name = _checked(rec, name)
    if type(obj) in kinds.ATOMS or kinds.is_a(obj, kinds.TYPE_FORMS) or kinds.is_foreign_value(obj):
        # Whether a number has an attribute, like its methods, follows from its type.
        if not callable(value := getattr(obj, name, *default)) and hasattr(obj, name):
            rec.builder.specialize(obj)
        if rec.sources.get(obj):
            rec.sources.guard_identity(obj)
        return value
    if kinds.is_device_properties(obj) and not name.startswith("__"):
        rec.sources.guard_identity(obj)
        return getattr(obj, name, *default)
    if kinds.is_tensor(obj) and (found := tensors.read_wrapper(rec, obj, name)) is not MISSING:
        return found
    try:
        try:
            return rec.call(rec.class_attribute(type(obj), "__getattribute__"), obj, name)
        except AttributeError:
            if (fallback := rec.special(obj, "__getattr__")) is MISSING:
                raise
        return rec.call(fallback, name)
    except AttributeError:
        if not default:
            raise
    return default[0]


@lookaside(hasattr)
def _has_attribute(rec: Recorder, fn: Any, obj: Any, name: str, /) -> bool:
    return get_attribute(rec, getattr, obj, name, MISSING) is not MISSING


@lookaside(vars)
def _vars(rec: Recorder, fn: Any, obj: Any, /) -> Any:
    found = get_attribute(rec, getattr, obj, "__dict__", MISSING)
    return vars(obj) if found is MISSING else found


def _of_instance(rec: Recorder, obj: Any, name: str) -> Any:
    cls = type(obj)
    found = rec.class_attribute(cls, name)
    if (
        found is MISSING
        or not _is_data_descriptor(rec, found)
        or rec.class_attribute(type(found), "__get__") is MISSING
    ):
        own = instance_dict(rec, obj)
        if own is not None and (value := rec.sources.entry(own, name)) is not MISSING:
            return value
    return found if found is MISSING else rec.bind_descriptor(found, obj, cls)


def _of_class(rec: Recorder, cls: type, name: str) -> Any:
    from_meta = rec.class_attribute(type(cls), name)
    shadowing = from_meta is not MISSING and _is_data_descriptor(rec, from_meta)
    if not shadowing and (found := rec.class_attribute(cls, name)) is not MISSING:
        return rec.bind_descriptor(found, None, cls)
    return from_meta if from_meta is MISSING else rec.bind_descriptor(from_meta, cls, type(cls))


def _of_module(rec: Recorder, module: Any, name: str) -> Any:
    value = _of_instance(rec, module, name)
    if value is MISSING and (fallback := rec.sources.entry(instance_dict(rec, module), "__getattr__")) is not MISSING:
        return rec.call(fallback, name)
    return value


def _of_super(rec: Recorder, proxy: Any, name: str) -> Any:
    after, obj, cls = (rec.sources.attribute(proxy, n) for n in ("__thisclass__", "__self__", "__self_class__"))
    found = MISSING if name == "__class__" or cls is None else rec.sources.class_attribute(cls, name, after)
    return (
        _of_instance(rec, proxy, name)
        if found is MISSING
        else rec.bind_descriptor(found, None if obj is cls else obj, cls)
    )


def _of_method(rec: Recorder, method: Any, name: str) -> Any:
    value = _of_instance(rec, method, name)
    return rec.call(getattr, rec.sources.attribute(method, "__func__"), name) if value is MISSING else value


_READERS: dict[type, Callable[[Recorder, Any, str], Any]] = {
    type: _of_class,
    types.ModuleType: _of_module,
    super: _of_super,
    types.MethodType: _of_method,
}


def _is_slot_wrapper(names: tuple[str, ...], fn: Any) -> bool:
    return type(fn) is types.WrapperDescriptorType and fn.__name__ in names


@family(partial(_is_slot_wrapper, ("__getattribute__",)))
def _getattribute(rec: Recorder, fn: Any, obj: Any, name: str, /) -> Any:
    if fn.__objclass__ in weakref.ProxyTypes:
        return rec.fall_back("it reads through a weak proxy", fn, obj, name)
    if (value := _READERS.get(fn.__objclass__, _of_instance)(rec, obj, name)) is MISSING:
        raise _absent(obj, name)
    return value


# Descriptors


@lookaside(*methods((types.FunctionType, _CACHED, _FOREIGN_METHOD, *kinds.C_DESCRIPTORS), "__get__"))
def _bind(rec: Recorder, fn: Any, /, *args: Any) -> Any:
    return fn(*args)


@lookaside(*methods((staticmethod, classmethod), "__get__"))
def _bind_wrapped(rec: Recorder, fn: Any, wrapper: Any, obj: Any, owner: Any = None, /) -> Any:
    function = rec.sources.attribute(wrapper, "__func__")
    return function if isinstance(wrapper, staticmethod) else types.MethodType(function, owner or type(obj))


@lookaside(functools.cached_property.__get__)
def _compute_once(rec: Recorder, fn: Any, found: Any, obj: Any, owner: Any = None, /) -> Any:
    """Without the lock that Python 3.11 takes."""
    if obj is None or (own := instance_dict(rec, obj)) is None:
        return fn(found, obj, owner)
    name = rec.call(getattr, found, "attrname")
    if rec.sources.entry(own, name) is MISSING:
        rec.call(dict.__setitem__, own, name, rec.call(rec.call(getattr, found, "func"), obj))
    return own[name]


@lookaside(*methods(property, "__get__ __set__ __delete__"))
def _use_property(rec: Recorder, fn: Any, found: Any, obj: Any, /, *args: Any) -> Any:
    field = {"__get__": "fget", "__set__": "fset", "__delete__": "fdel"}[fn.__name__]
    if (obj is None and field == "fget") or (accessor := rec.sources.attribute(found, field)) is None:
        return fn(found, obj, *args)
    return rec.call(accessor, obj, *(args if field == "fset" else ()))


@lookaside(*methods((*kinds.C_SLOTS, _FIELD), "__get__"))
def _read_slot(rec: Recorder, fn: Any, descriptor: Any, obj: Any, /, *owner: Any) -> Any:
    if obj is None:
        return descriptor
    name = getattr(descriptor, "__name__", "")
    if name == "__class__":
        return type(obj)
    if getattr(descriptor, "__objclass__", None) is _torch.TensorBase:
        return tensors.read_attribute(rec, obj, descriptor)
    if cuda_state.is_run_time_object(rec, obj) and not name.startswith("__"):
        return cuda_state.read_attribute(rec, obj, name)
    if kinds.is_a(obj, type) and name == "__dict__":
        return rec.sources.namespace_of(obj)
    if (value := rec.sources.slot(obj, descriptor)) is MISSING:
        return fn(descriptor, obj, *owner)
    if name == "__context__":
        process_state.depend_on_handled(rec, value)
    return value


@lookaside(*methods((*kinds.C_SLOTS, _FIELD), "__set__ __delete__"))
def _write_slot(rec: Recorder, fn: Any, descriptor: Any, obj: Any, value: Any = MISSING, /) -> None:
    if getattr(descriptor, "__name__", "") in ("__class__", "__dict__", "__code__") and rec.effects.outlives(obj):
        rec.stop(f"it replaces the {descriptor.__name__} of {kinds.describe(obj)}")
    if getattr(descriptor, "__objclass__", None) is _torch.TensorBase and descriptor.__name__ != "grad":
        tensors.write_attribute(rec, obj, descriptor.__name__, value)
    else:
        rec.effects.write_slot(obj, descriptor, value)


# Writing


@lookaside(setattr, delattr)
def _set_attribute(rec: Recorder, fn: Any, obj: Any, name: str, /, *value: Any) -> None:
    rec.call(rec.class_attribute(type(obj), f"__{fn.__name__}__"), obj, _checked(rec, name), *value)


def _write_class(cls: type, name: str, value: Any) -> None:
    if value is MISSING:
        type.__delattr__(cls, name)
    else:
        type.__setattr__(cls, name, value)


@family(partial(_is_slot_wrapper, ("__setattr__", "__delattr__")))
def _setattr(rec: Recorder, fn: Any, obj: Any, name: str, /, *value: Any) -> None:
    sources, effects = rec.sources, rec.effects
    found = rec.class_attribute(type(obj), name)
    if wrapping.is_wrapper(obj) and getattr(found, "__objclass__", None) is not _torch.TensorBase:
        rec.fall_back(f"it sets an attribute of a {type(obj).__name__}", fn, obj, name, *value)
    elif fn.__objclass__ in weakref.ProxyTypes:
        rec.fall_back(f"it writes to {kinds.describe(obj)}", fn, obj, name, *value)
    elif found is not MISSING and _is_data_descriptor(rec, found):
        if (write := rec.special(found, "__set__" if value else "__delete__")) is MISSING:
            fn(obj, name, *value)
        rec.call(write, obj, *value)
    elif kinds.is_a(obj, type) and (shadow := sources.get(obj)) and not kinds.is_builtin_type(shadow.value):
        before = sources.entry(sources.namespace_of(obj), name)
        effects.perform(_write_class, obj, name, *(value or [MISSING]))
        effects.undo.append(partial(_write_class, obj, name, before))
    elif kinds.is_a(obj, type) or (own := instance_dict(rec, obj)) is None:
        fn(obj, name, *value)
    elif not value and sources.entry(own, name) is MISSING:
        raise _absent(obj, name)
    else:
        rec.call(dict.__setitem__ if value else dict.__delitem__, own, name, *value)
