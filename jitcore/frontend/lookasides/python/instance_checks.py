"""Lookasides for `isinstance` and `issubclass`, and for the checks of the metaclasses that are written in C."""

from __future__ import annotations

import abc
import types
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import family, lookaside, methods, refuse
from jitcore.interpreter import MISSING

_CHECKS = ("__instancecheck__", "__subclasscheck__")


@lookaside(isinstance, issubclass)
def _is_instance(rec: PythonContext, fn: Any, subject: Any, classes: Any, /) -> bool:
    """Record `isinstance` or `issubclass` through the special method of the metaclass."""
    subject = kinds.SYMBOLIC[type(subject)]() if type(subject) in kinds.SYMBOLIC else subject
    if type(classes) is types.UnionType:
        data.specialize(rec, classes)
        classes = classes.__args__
    if kinds.is_a(classes, tuple):
        rec.sources.guard_contents(classes)
        return any(rec.call(fn, subject, cls) for cls in kinds.contents(classes))
    if fn is isinstance and type(subject) is classes:
        return True
    test = rec.special(classes, "__instancecheck__" if fn is isinstance else "__subclasscheck__")
    return (
        _check_without_class(rec, fn, classes, subject, classes)
        if test is MISSING
        else rec.truth(rec.call(test, subject))
    )


def _check_without_class(rec: PythonContext, fn: Any, operand: Any, /, *args: Any) -> bool:
    """Run a check one of whose operands is not a class. CPython takes an object with `__bases__` for one."""
    if data.overrides(rec, type(operand), "__getattribute__", "__getattr__"):
        return rec.fall_back(f"it takes {kinds.describe(operand)} for a class", fn, *args)
    return refuse(rec, fn, *args)


@lookaside(type.__instancecheck__)
def _default_instance_check(rec: PythonContext, fn: Any, cls: type, subject: Any, /) -> bool:
    """Record the check of `type` itself. An object's `__class__` attribute counts as well as its real type."""
    if data.is_subtype(rec, type(subject), cls):
        return True
    reported = rec.call(getattr, subject, "__class__", None)
    return kinds.is_a(reported, type) and data.is_subtype(rec, reported, cls)


@lookaside(type.__subclasscheck__)
def _default_subclass_check(rec: PythonContext, fn: Any, cls: type, subject: Any, /) -> bool:
    return (
        data.is_subtype(rec, subject, cls)
        if kinds.is_a(subject, type)
        else _check_without_class(rec, fn, subject, cls, subject)
    )


def _is_bound_check(fn: Any) -> bool:
    return type(fn) is types.BuiltinFunctionType and fn.__name__ in _CHECKS and kinds.is_a(fn.__self__, type)


@family(_is_bound_check)
def _bound_check(rec: PythonContext, fn: Any, subject: Any, /) -> bool:
    """Record a check that is written in C, as a method of a class. Each metaclass may have its own."""
    cls, default = fn.__self__, vars(type)[fn.__name__]
    if fn == default.__get__(cls):
        return rec.call(default, cls, subject)
    if not kinds.is_tensor_type(cls):
        return rec.fall_back(f"it asks {kinds.describe(type(cls))} about an object", fn, subject)
    # A legacy class such as `torch.LongTensor` stands for a dtype, a kind of device and a layout.
    return rec.call(isinstance, subject, torch.Tensor) and rec.call(torch.Tensor.type, subject) == _type_name(cls)


def _type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


@lookaside(*methods(abc.ABCMeta, "__instancecheck__"))
def _abc_instance_check(rec: PythonContext, fn: Any, cls: Any, /, instance: Any) -> bool:
    """Record the check of an ABC, which asks its metaclass about the object's `__class__` and about its real type."""
    reported = rec.call(getattr, instance, "__class__")
    check = rec.class_attribute(type(cls), "__subclasscheck__")
    if getattr(check, "__module__", None) == "typing":  # a protocol only adds tests of who is calling
        check = abc.ABCMeta.__subclasscheck__
    candidates = (reported,) if reported is type(instance) else (reported, type(instance))
    return any(rec.truth(data.call_special(rec, check, cls, candidate)) for candidate in candidates)


@lookaside(*methods(abc.ABCMeta, "__subclasscheck__"))
def _abc_subclass_check(rec: PythonContext, fn: Any, cls: Any, /, subclass: Any) -> bool:
    """Return and guard whether a class counts as a subclass of an ABC, which changes if it is registered later."""
    if not kinds.is_a(subclass, type):
        return refuse(rec, fn, cls, subclass)
    if rec.sources.reachable((cls, subclass)):
        return rec.sources.read_call(fn, cls, subclass)
    rec.sources.read_call(abc.get_cache_token)
    return fn(cls, subclass)


def _is_bound_subclasses(fn: Any) -> bool:
    is_named_so = type(fn) is types.BuiltinFunctionType and fn.__name__ == "__subclasses__"
    return is_named_so and kinds.is_a(fn.__self__, type)


def _subclasses_of(cls: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(cls))


@family(_is_bound_subclasses)
def _list_subclasses(rec: PythonContext, fn: Any, /) -> list[type]:
    """Return and guard the subclasses of a class, by which a library such as einops finds its backends."""
    if not rec.sources.get(fn.__self__) or rec.sources.fresh_classes:
        return rec.fall_back("it lists subclasses after defining a class", fn)
    return rec.call(list, rec.sources.read_call(_subclasses_of, fn.__self__))
