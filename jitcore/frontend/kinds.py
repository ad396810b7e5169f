"""Classifies the objects that the recorder meets, without running any of the program's code.

An *atom* is a deeply immutable value, which guards compare by value. A *singleton* is a long-lived object such as a
class or a module, which guards compare by identity.
"""

from __future__ import annotations

import enum
import inspect
import re
import types
import typing
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch

from jitcore._torch import FakeTensor, OpOverload, OpOverloadPacket
from jitcore._torch.guards import DEVICE_PROPERTIES_CLASS
from jitcore.interpreter import MISSING
from jitcore.ir.wrapping import is_placement

# The types that a run-time number can have, besides those that `can_be_run_time` adds.
SCALARS = (int, float, complex, str)
TEXTS = (str, bytes)
# The types that stand for numbers while a backward is interpreted on fake tensors, each with the type it stands for.
SYMBOLIC: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_PYTHON_ATOMS = (*SCALARS, bool, bytes, range, re.Pattern, *map(type, (None, Ellipsis, NotImplemented, MISSING)))
_TORCH_ATOMS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo)
# The types all of whose instances are atoms.
ATOMS = frozenset((*_PYTHON_ATOMS, *_TORCH_ATOMS, *SYMBOLIC))
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)
# Subclasses come before `dict`, since `container_base` takes the first match.
MAPPINGS = (OrderedDict, defaultdict, dict, types.MappingProxyType)
CONTAINERS = (*MAPPINGS, list, tuple, deque, set, frozenset)
# The unbound methods of classes that are written in C, and the descriptors of their fields.
C_INSTANCE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
C_DESCRIPTORS = (*C_INSTANCE_METHODS, types.ClassMethodDescriptorType)
C_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# C functions and bound C methods. The last type is that of methods which are passed their defining class.
C_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType, type(re.compile("").match))
# The objects in annotations that are not classes, such as `int | None` and `list[int]`.
TYPE_FORMS = (types.UnionType, types.GenericAlias, typing.TypeVar)
_SINGLETONS = (
    type,
    types.ModuleType,
    types.CodeType,
    enum.Enum,
    OpOverload,
    OpOverloadPacket,
    *C_DESCRIPTORS,
    *C_SLOTS,
)
# The types that a recording meets most often. None of their instances is a singleton or a foreign value.
_COMMON = frozenset((*_PYTHON_ATOMS, *CONTAINERS, *PLAIN_TENSORS, types.FunctionType, types.MethodType, types.CellType))
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def is_a(value: Any, classes: Any) -> bool:
    """Return whether the real type of `value` derives from `classes`. Unlike `isinstance`, never ask `__class__`."""
    return issubclass(type(value), classes)


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and any(
        c.__name__ in ("number", "bool", "bool_") for c in type(value).__mro__
    )


def is_numpy_number(value: Any) -> bool:
    """Return whether `value` is a NumPy integer or float that a Python `int` or `float` can hold exactly."""
    return is_numpy_scalar(value) and value.dtype.kind in "iuf" and value.itemsize <= 8


def can_be_run_time(value: Any) -> bool:
    """Return whether `value` is an atom of a type for which the trace may hold a value in place of a constant."""
    return type(value) in SCALARS or type(value) is bytes or is_numpy_number(value)


def is_foreign_value(value: Any) -> bool:
    """Return whether `value` is an atom from a module that jitcore does not import: a NumPy scalar or a placement."""
    return type(value) not in _COMMON and (is_numpy_scalar(value) or is_placement(value))


def is_device_properties(value: Any) -> bool:
    """Return whether `value` is a result of `torch.cuda.get_device_properties`, whose fields never change."""
    return type(value).__name__ == DEVICE_PROPERTIES_CLASS


def is_atom(value: Any) -> bool:
    """Return whether `value` is deeply immutable, so that a guard can compare it and a trace can hold it."""
    if (kind := type(value)) in ATOMS:
        return True
    if kind is tuple or kind is frozenset or kind is torch.Size:
        return all(map(is_atom, value))
    if kind is slice:
        return is_atom((value.start, value.stop, value.step))
    return is_foreign_value(value)


def is_named_constant(value: Any) -> bool:
    """Return whether `value` is a named tuple of atoms, members of enums and other such tuples, with no other state."""
    if type(value) is tuple or not is_a(value, tuple) or type(value).__dictoffset__:
        return False
    return all(is_atom(item) or is_a(item, enum.Enum) or is_named_constant(item) for item in contents(value))


def is_settings(value: Any) -> bool:
    """Return whether `value` is a named constant, or an instance of a frozen dataclass."""
    options = inspect.getattr_static(type(value), "__dataclass_params__", None)
    return is_named_constant(value) or getattr(options, "frozen", False) is True


def is_bound_builtin(value: Any) -> bool:
    """Return whether `value` is a C method that is bound to an instance, as opposed to a C function."""
    if type(value) not in C_BOUND:
        return False
    owner = value.__self__
    if type(value) is types.MethodWrapperType:
        return True
    return not (owner is None or is_a(owner, (type, types.ModuleType)) or _is_capsule(owner))


def _is_capsule(owner: Any) -> bool:
    """Return whether `owner` is the internal object that pybind11 makes the `__self__` of a plain function."""
    return type(owner).__name__ == "PyCapsule" or type(owner).__name__.startswith("pybind11_detail")


def is_foreign_enum(value: Any) -> bool:
    """Return whether `value` is a member of an enum that pybind11 made."""
    return "__entries" in vars(type(value))


def is_tensor_type(value: Any) -> bool:
    """Return whether `value` is one of the legacy tensor classes, such as `torch.FloatTensor`."""
    return type(value) is type(torch.FloatTensor)


def is_singleton(value: Any) -> bool:
    """Return whether `value` lives as long as the program's code, so that a guard may hold it and test its identity."""
    if type(value) in _COMMON:
        return False
    if type(value) in C_BOUND:
        return not is_bound_builtin(value)
    return is_a(value, _SINGLETONS) or type(value).__name__ == "ufunc" or is_foreign_enum(value)


def is_builtin_type(cls: type) -> bool:
    """Return whether `cls` is an immutable class written in C, whose attributes therefore need no guards."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def builtin_base(cls: type) -> Any:
    """Return the nearest builtin base of `cls`, which decides the memory layout of its instances."""
    while not is_builtin_type(cls) and cls.__base__ is not None:
        cls = cls.__base__
    return cls


def container_base(value: Any) -> Any:
    """Return the builtin container class that `value` is an instance of, or None."""
    cls = type(value)
    if cls is dict or cls is list or cls is tuple:
        return cls
    return next(base for base in CONTAINERS if issubclass(cls, base)) if issubclass(cls, CONTAINERS) else None


def contents(container: Any) -> Any:
    """Return the items of a mapping as a dict, or of another container as a tuple, bypassing overridden methods."""
    base = container_base(container)
    return dict(base.items(container)) if base in MAPPINGS else tuple(base.__iter__(container))


def slot_value(descriptor: Any, obj: Any) -> Any:
    """Return the field of `obj` that a C descriptor stands for, or `MISSING` if the slot or cell is empty."""
    try:
        return descriptor.__get__(obj, type(obj))
    except (AttributeError, ValueError):
        return MISSING


def describe(value: Any) -> str:
    """Return a phrase for messages: the qualified name of a function or class, or the type of any other object."""
    if type(value) in (*C_BOUND, *C_DESCRIPTORS, types.FunctionType) or is_a(value, type):
        module = getattr(value, "__module__", None)
        name = value.__name__ if _is_capsule(getattr(value, "__self__", None)) else value.__qualname__
        return name if module in (None, "builtins") else f"{module}.{name}"
    return f"an object of type {type(value).__name__}"
