"""Lookasides for making and copying instances, defining classes, and asking about types."""

from __future__ import annotations

import abc
import copyreg
import dataclasses
import functools
import inspect
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.attributes import instance_dict
from jitcore.frontend.lookasides.registry import family, lookaside, methods
from jitcore.interpreter import MISSING

# The C constructors of these classes store their arguments without looking into them.
_STORE_ONLY = (
    object, dict, OrderedDict, defaultdict, list, set, deque, types.SimpleNamespace, types.MethodType, types.CellType,
    property, staticmethod, classmethod, super,
)  # fmt: skip


@lookaside(vars(type)["__call__"])
def _instantiate(rec: PythonContext, fn: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Call a class: record its `__new__` and then its `__init__`."""
    if type(rec.class_attribute(cls, "__del__")) is types.FunctionType:
        return rec.fall_back(f"it makes a {cls.__name__}, which has a finalizer", cls, *args, **kwargs)
    if kinds.is_a(cls, abc.ABCMeta):
        rec.has_flag(cls, inspect.TPFLAGS_IS_ABSTRACT)
    new = rec.bind_descriptor(rec.class_attribute(cls, "__new__"), None, cls)
    obj = rec.call(new, cls, *args, **kwargs)
    if cls in type(obj).__mro__:
        rec.call(rec.special(obj, "__init__"), *args, **kwargs)
    return obj


def _is_storing_constructor(fn: Any) -> bool:
    """Return whether `fn` is the `__new__` or `__init__` of a C class that only stores its arguments."""
    if type(fn) is types.BuiltinFunctionType and fn.__name__ == "__new__":
        cls = fn.__self__
    elif type(fn) is types.WrapperDescriptorType and fn.__name__ == "__init__":
        cls = fn.__objclass__
    else:
        return False
    return cls in _STORE_ONLY or (isinstance(cls, type) and issubclass(cls, BaseException))


@family(_is_storing_constructor)
@lookaside(type.__init__, vars(abc)["_abc_init"], *methods(property, "getter setter deleter"))
@lookaside(*methods(BaseException, "with_traceback add_note"))
def _initialise_object(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a C function that only fills in a new object. Stop the recording if the object is not new."""
    if fn is not object.__init__ and args and not kinds.is_a(args[0], type) and rec.effects.outlives(args[0]):
        rec.stop(f"it calls {kinds.describe(fn)} on an older object")
    return fn(*args, **kwargs)


@lookaside(callable)
def _is_callable(rec: PythonContext, fn: Any, obj: Any, /) -> bool:
    rec.class_attribute(type(obj), "__call__")
    return fn(obj)


@lookaside(types.MappingProxyType)
def _new_mapping_proxy(rec: PythonContext, fn: Any, mapping: Any, /) -> Any:
    if type(mapping) not in kinds.MAPPINGS:
        return rec.fall_back(f"it makes a read-only view of {kinds.describe(mapping)}", fn, mapping)
    rec.sources.guard_contents(mapping)
    return fn(mapping)


@lookaside(functools.partial.__new__)
def _new_partial(rec: PythonContext, fn: Any, cls: type, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(target) is functools.partial:  # the constructor copies the fields of a nested partial
        _partial_fields(rec, target)
    return fn(cls, target, *args, **kwargs)


def _partial_fields(rec: PythonContext, bound: Any) -> list[Any]:
    """Guard and return the function, the arguments and the keywords of a `functools.partial`."""
    parts = [rec.sources.attribute(bound, name) for name in ("func", "args", "keywords")]
    rec.sources.guard_contents(parts[1])
    rec.sources.guard_contents(parts[2])
    return parts


@lookaside(functools.partial.__call__)
def _call_partial(rec: PythonContext, fn: Any, bound: Any, /, *args: Any, **kwargs: Any) -> Any:
    target, first, named = _partial_fields(rec, bound)
    rest, placeholder = iter(args), getattr(functools, "Placeholder", MISSING)
    return rec.call(target, *[next(rest) if arg is placeholder else arg for arg in first], *rest, **{**named, **kwargs})


@lookaside(staticmethod.__call__)
def _call_static(rec: PythonContext, fn: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(rec.sources.attribute(wrapper, "__func__"), *args, **kwargs)


@lookaside(*(cls.__new__ for cls in kinds.SCALARS))
def _new_scalar(rec: PythonContext, fn: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Make an instance of a subclass of a number or of str, whose value has to be a constant."""
    rec.builder.specialize(value := rec.call(fn.__self__, *args, **kwargs))
    return fn(cls, value)


@lookaside(type)
def _type(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the type of an object, or define a class. A symbolic number reports the type that it stands for."""
    if len(args) != 3:
        return kinds.SYMBOLIC.get(cls := type(*args, **kwargs), cls)
    return _instantiate(rec, fn, type, *args, **kwargs)


@family(lambda fn: type(fn) is types.BuiltinFunctionType and fn.__name__ == "__prepare__")
def _prepare(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the empty namespace that `type.__prepare__` gives to the body of a class."""
    return {}


@lookaside(type.__new__)
def _new_class(rec: PythonContext, fn: Any, meta: type, name: str, bases: Any, names: Any, /, **kwargs: Any) -> Any:
    """Define a class, and note that it is new, so that its attributes get no guards."""
    bases, names = rec.call(tuple, bases), rec.call(dict, names)
    names = {"__module__": rec.frames[-1].globals.get("__name__"), **names}
    if any(type(rec.class_attribute(base, "__init_subclass__")) is classmethod for base in bases):
        return rec.fall_back(
            f"it defines the class {name}, which runs `__init_subclass__`", fn, meta, name, bases, names, **kwargs
        )
    # Attributes with a `__set_name__` in Python are added afterwards, or CPython would call it unrecorded.
    named = {k: v for k, v in names.items() if type(rec.class_attribute(type(v), "__set_name__")) is types.FunctionType}
    cls = fn(meta, name, bases, names | dict.fromkeys(named), **kwargs)
    rec.sources.fresh_classes[id(cls)] = cls
    for key, value in named.items():
        type.__setattr__(cls, key, value)
    for key, value in named.items():
        rec.call(rec.special(value, "__set_name__"), cls, key)
    return cls


@lookaside(namedtuple)
def _new_namedtuple(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    cls = data.call_pure(rec, fn, *args, **{"module": rec.frames[-1].globals.get("__name__"), **kwargs})
    rec.sources.fresh_classes[id(cls)] = cls
    return cls


@lookaside(vars(dataclasses)["_process_class"])
def _new_dataclass(rec: PythonContext, fn: Any, cls: Any, /, *args: Any) -> Any:
    """Run the `dataclass` decorator unrecorded. It compiles methods from text, and reads little but the new class."""
    if rec.sources.get(cls):
        return rec.fall_back(f"it makes a dataclass of {cls.__name__}", fn, cls, *args)
    cls = fn(cls, *args)
    rec.sources.fresh_classes[id(cls)] = cls
    return cls


@lookaside(isinstance, issubclass)
def _is_instance(rec: PythonContext, fn: Any, subject: Any, classes: Any, /) -> bool:
    """Record `isinstance` or `issubclass` through the special method of the metaclass."""
    subject = kinds.SYMBOLIC[type(subject)]() if type(subject) in kinds.SYMBOLIC else subject
    if kinds.is_a(classes, (tuple, types.UnionType)):
        data.specialize(rec, classes)
        return any(rec.call(fn, subject, cls) for cls in getattr(classes, "__args__", classes))
    if fn is isinstance and type(subject) is classes:
        return True
    test = rec.special(classes, "__instancecheck__" if fn is isinstance else "__subclasscheck__")
    return fn(subject, classes) if test is MISSING else rec.truth(rec.call(test, subject))


@family(lambda fn: type(fn) is types.BuiltinFunctionType and fn.__name__ in ("__instancecheck__", "__subclasscheck__"))
def _default_instance_check(rec: PythonContext, fn: Any, subject: Any, /) -> bool:
    """Record the checks of `type` itself. An object's `__class__` attribute counts as well as its real type."""
    if fn.__name__ == "__subclasscheck__":
        return fn(subject)
    reported = rec.call(getattr, subject, "__class__", None)
    return any(kinds.is_a(cls, type) and fn.__self__ in cls.__mro__ for cls in (type(subject), reported))


@lookaside(*methods(abc.ABCMeta, "__instancecheck__ __subclasscheck__"))
def _abc_instance_check(rec: PythonContext, fn: Any, cls: Any, subject: Any, /) -> bool:
    subject = type(subject) if fn.__name__ == "__instancecheck__" else subject
    if rec.sources.reachable((cls, subject)):  # the answer changes if the class is registered with the ABC later
        return rec.sources.read_call(abc.ABCMeta.__subclasscheck__, cls, subject)
    return abc.ABCMeta.__subclasscheck__(cls, subject)


@lookaside(object.__getstate__, *methods((types.SimpleNamespace, OrderedDict, defaultdict, deque, set), "__reduce__"))
def _get_state(rec: PythonContext, fn: Any, obj: Any, /) -> Any:
    """Guard every field and item of an object, and then return its state for `copy` or `pickle`."""
    if fn is not object.__getstate__ and rec.class_attribute(type(obj), "__getstate__") is not object.__getstate__:
        return rec.fall_back(f"it copies {kinds.describe(obj)}", fn, obj)
    for descriptor in (d for cls in type(obj).__mro__ for d in vars(cls).values()):
        if type(descriptor) is types.MemberDescriptorType:
            rec.sources.slot(obj, descriptor)
    rec.sources.guard_contents(instance_dict(rec, obj))
    if kinds.container_base(obj):
        rec.sources.guard_contents(obj)
    return fn(obj)


@lookaside(object.__reduce_ex__)
def _reduce(rec: PythonContext, fn: Any, obj: Any, protocol: int, /) -> Any:
    """Return the recipe by which `copy` rebuilds an instance, as `object.__reduce_ex__` does from protocol 2 on."""
    cls = type(obj)
    if rec.class_attribute(cls, "__reduce__") is not object.__reduce__:
        return rec.call(rec.special(obj, "__reduce__"))
    base = kinds.builtin_base(cls)
    if protocol < 2 or base not in (object, tuple, list, dict) or hasattr(cls, "__getnewargs_ex__"):
        return rec.fall_back(f"it copies {kinds.describe(obj)}", fn, obj, protocol)
    arguments = () if (new := rec.special(obj, "__getnewargs__")) is MISSING else rec.call(new)
    items = rec.call(iter, obj) if base is list else None
    pairs = rec.call(iter, rec.call(rec.special(obj, "items"))) if base is dict else None
    return vars(copyreg)["__newobj__"], (cls, *arguments), rec.call(rec.special(obj, "__getstate__")), items, pairs
