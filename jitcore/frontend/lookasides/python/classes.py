"""Lookasides for making and copying instances, and for defining classes."""

from __future__ import annotations

import abc
import copyreg
import dataclasses
import functools
import inspect
import operator
import sys
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.python.attributes import instance_dict
from jitcore.frontend.lookasides.registry import family, lookaside, methods, refuse
from jitcore.interpreter import MISSING

# The C constructors of these classes store their arguments without looking into them.
_STORE_ONLY = (
    object, dict, OrderedDict, defaultdict, list, set, deque, types.SimpleNamespace, types.MethodType, types.CellType,
    property, staticmethod, classmethod, super,
)  # fmt: skip
# The constructors of these exceptions look at their arguments, and may choose a subclass by them.
_INSPECTING_ERRORS = (OSError, BaseExceptionGroup, SyntaxError, UnicodeError)
# What a property, a static method or a class method copies from its function.
_COPIED_FIELDS = ("__module__", "__name__", "__qualname__", "__doc__")


@lookaside(vars(type)["__call__"])
def _instantiate(rec: PythonContext, fn: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Call a class: record its `__new__` and then its `__init__`."""
    if cls is type and len(args) != 3:
        return rec.call(type, *args, **kwargs)
    if data.overrides(rec, cls, "__del__"):
        return rec.fall_back(f"it makes a {cls.__name__}, which has a finalizer", cls, *args, **kwargs)
    if kinds.is_a(cls, abc.ABCMeta):
        rec.has_flag(cls, inspect.TPFLAGS_IS_ABSTRACT)
    new = rec.bind_descriptor(rec.class_attribute(cls, "__new__"), None, cls)
    obj = rec.call(new, cls, *args, **kwargs)
    if data.is_subtype(rec, type(obj), cls):
        result = rec.call(rec.special(obj, "__init__"), *args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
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
@lookaside(type.__init__, BaseException.with_traceback)
def _initialise_object(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a C function that only fills in a new object. Stop the recording if the object is not new."""
    if fn is not object.__init__ and args and not kinds.is_a(args[0], type) and rec.effects.outlives(args[0]):
        rec.stop(f"it calls {kinds.describe(fn)} on an older object")
    cls = fn.__self__ if fn.__name__ == "__new__" else fn.__objclass__
    for arg in args[1:] if issubclass(cls, _INSPECTING_ERRORS) else ():
        rec.builder.specialize(data.plain_value(rec, arg))
        if kinds.container_base(arg):
            rec.sources.guard_contents(arg)
    return fn(*args, **kwargs)


@lookaside(*methods((property, staticmethod, classmethod), "__init__"))
def _initialise_descriptor(rec: PythonContext, fn: Any, descriptor: Any, /, *args: Any, **kwargs: Any) -> None:
    """Fill in a descriptor, and guard what it copies from a function."""
    for function in (arg for arg in (*args, *kwargs.values()) if type(arg) is types.FunctionType):
        for name in _COPIED_FIELDS:
            rec.sources.attribute(function, name)
    _initialise_object(rec, fn, descriptor, *args, **kwargs)


@lookaside(*methods(property, "getter setter deleter"))
def _copy_property(rec: PythonContext, fn: Any, original: Any, accessor: Any, /) -> Any:
    if data.overrides(rec, type(original), "__init__") or rec.sources.get(original):
        return rec.fall_back(f"it copies {kinds.describe(original)}", fn, original, accessor)
    return fn(original, accessor)


@lookaside(super)
def _make_super(rec: PythonContext, fn: Any, /, *args: Any) -> Any:
    """Do what calling the class does, in fewer steps. A class that overrides `__getattribute__` calls it constantly."""
    _initialise_super(rec, super.__init__, proxy := super.__new__(super), *args)
    return proxy


@lookaside(super.__init__)
def _initialise_super(rec: PythonContext, fn: Any, proxy: Any, /, *args: Any) -> None:
    """Fill in a `super` object. If the real class of the instance does not fit, CPython asks for its `__class__`."""
    if len(args) == 2 and kinds.is_a(args[0], type) and args[1] is not None:
        cls, obj = args
        candidates = (type(obj), obj) if kinds.is_a(obj, type) else (type(obj),)
        if not any(data.is_subtype(rec, candidate, cls) for candidate in candidates):
            rec.stop("it calls `super` for an object of another class")
    _initialise_object(rec, fn, proxy, *args)


@lookaside(types.SimpleNamespace.__init__)
def _initialise_namespace(rec: PythonContext, fn: Any, namespace: Any, /, *args: Any, **kwargs: Any) -> None:
    if len(args) == 1 and sys.version_info >= (3, 13):
        args = (rec.call(dict, *args),)
    _initialise_object(rec, fn, namespace, *args, **kwargs)


@lookaside(BaseException.add_note)
def _add_note(rec: PythonContext, fn: Any, error: Any, note: Any, /) -> None:
    if not kinds.is_a(note, str):
        return refuse(rec, fn, error, note)
    if (notes := rec.call(getattr, error, "__notes__", MISSING)) is MISSING:
        rec.call(setattr, error, "__notes__", notes := [])
    if not kinds.is_a(notes, list):
        raise TypeError("Cannot add note: __notes__ is not a list")
    rec.call(list.append, notes, note)


@lookaside(vars(abc)["_abc_init"])
def _initialise_abc(rec: PythonContext, fn: Any, cls: Any, /) -> None:
    """Find the abstract methods of a class that the call has just defined."""
    if rec.sources.get(cls) or data.overrides(rec, type(cls), "__setattr__", "__getattribute__"):
        rec.stop(f"it defines the class {cls.__name__}, whose metaclass watches its attributes")
    fn(cls)


@lookaside(callable)
def _is_callable(rec: PythonContext, fn: Any, obj: Any, /) -> bool:
    rec.class_attribute(type(obj), "__call__")
    return fn(obj)


@lookaside(functools.partial.__new__)
def _new_partial(rec: PythonContext, fn: Any, cls: type, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kinds.is_a(target, functools.partial):  # the constructor copies the fields of a nested partial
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
    if sum(arg is placeholder for arg in first) > len(args):
        return refuse(rec, fn, bound, *args, **kwargs)
    leading = [next(rest) if arg is placeholder else arg for arg in first]
    return rec.tail_call(target, *leading, *rest, **{**named, **kwargs})


@lookaside(staticmethod.__call__)
def _call_static(rec: PythonContext, fn: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.tail_call(rec.sources.attribute(wrapper, "__func__"), *args, **kwargs)


@lookaside(*(cls.__new__ for cls in kinds.SCALARS))
def _new_scalar(rec: PythonContext, fn: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Make an instance of a subclass of a number or of str, whose value has to be a constant."""
    if cls is bool or not (kinds.is_a(cls, type) and data.is_subtype(rec, cls, fn.__self__)):
        return refuse(rec, fn, cls, *args, **kwargs)
    value = rec.call(fn.__self__, *args, **kwargs)
    if cls is fn.__self__:
        return value
    rec.builder.specialize(value := data.plain_value(rec, value))
    return fn(cls, *value.__getnewargs__())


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
    if not all(map(kinds.is_a, (meta, name, bases, names), (type, str, tuple, dict))):
        return refuse(rec, fn, meta, name, bases, names, **kwargs)
    if type(name) is not str:
        rec.abandon("it names a class by a subclass of str")  # the guards' messages would call its methods
        return fn(meta, name, bases, names, **kwargs)
    rec.sources.guard_contents(bases)
    is_final_metaclass = all(data.is_subtype(rec, meta, type(base)) for base in kinds.contents(bases))
    if not is_final_metaclass or data.overrides(rec, meta, "mro"):
        reason = f"it defines the class {name}, and `type.__new__` calls its metaclass"
        return rec.fall_back(reason, fn, meta, name, bases, names, **kwargs)
    bases, names = kinds.contents(bases), rec.call(dict, names)
    data.specialize(rec, (name, names.get("__slots__")))
    names = {"__module__": rec.frames[-1].globals.get("__name__"), **names}
    if any(type(rec.class_attribute(base, "__init_subclass__")) is classmethod for base in bases):
        return rec.fall_back(
            f"it defines the class {name}, which runs `__init_subclass__`", fn, meta, name, bases, names, **kwargs
        )
    # Attributes with a `__set_name__` in Python are added afterwards, or CPython would call it unrecorded.
    named = {k: v for k, v in names.items() if data.overrides(rec, type(v), "__set_name__")}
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
    if rec.sources.get(cls) or not data.specialize(rec, args):
        return rec.fall_back(f"it makes a dataclass of {cls.__name__}", fn, cls, *args)
    for name in ("__dataclass_fields__", "__post_init__", *inspect.get_annotations(cls)):  # these may be inherited
        rec.class_attribute(cls, name)
    cls = fn(cls, *args)
    rec.sources.fresh_classes[id(cls)] = cls
    return cls


def _has_plain_slots(rec: PythonContext, obj: Any) -> bool:
    """Return whether `getattr` reads each of an object's `__slots__` without running the program's code."""
    cls = type(obj)
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    for slot in (member for member in members if type(member) is types.MemberDescriptorType):
        hooks = ["__getattribute__", "__getattr__"] if rec.sources.slot(obj, slot) is MISSING else ["__getattribute__"]
        if type(rec.class_attribute(cls, slot.__name__)) is not type(slot) or data.overrides(rec, cls, *hooks):
            return False
    return True


@lookaside(object.__getstate__, *methods((types.SimpleNamespace, OrderedDict, defaultdict, deque, set), "__reduce__"))
def _get_state(rec: PythonContext, fn: Any, obj: Any, /) -> Any:
    """Guard every field and item of an object, and then return its state for `copy` or `pickle`."""
    if fn is not object.__getstate__ and data.overrides(rec, type(obj), "__getstate__", "__iter__", "items"):
        return rec.fall_back(f"it copies {kinds.describe(obj)}", fn, obj)
    if not _has_plain_slots(rec, obj):
        return rec.fall_back(f"it copies {kinds.describe(obj)}, whose slots are read by its own code", fn, obj)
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
    cls, protocol = type(obj), operator.index(data.as_index(rec, protocol))
    if rec.class_attribute(cls, "__reduce__") is not object.__reduce__:
        return rec.call(rec.call(getattr, obj, "__reduce__"))
    base = kinds.builtin_base(cls)
    if protocol < 2 or base not in (object, tuple, list, dict) or data.overrides(rec, cls, "__getnewargs_ex__"):
        return rec.fall_back(f"it copies {kinds.describe(obj)}", fn, obj, protocol)
    rec.call(getattr, obj, "__reduce__")  # a `__getattribute__` of the program's sees this lookup
    arguments = () if (new := rec.special(obj, "__getnewargs__")) is MISSING else rec.call(new)
    state = rec.call(rec.call(getattr, obj, "__getstate__"))
    items = rec.call(iter, obj) if base is list else None
    pairs = rec.call(iter, rec.call(rec.call(getattr, obj, "items"))) if base is dict else None
    return rec.call(getattr, copyreg, "__newobj__"), (cls, *rec.call(tuple, arguments)), state, items, pairs
