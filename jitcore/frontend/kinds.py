"""The sorts of object that the recorder tells apart."""

from __future__ import annotations

import enum
import re
import types
import typing
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch

from jitcore._torch import FakeTensor, OpOverload, OpOverloadPacket
from jitcore.interpreter import MISSING
from jitcore.ir.wrapping import is_placement

SCALARS = (int, float, complex, str)
ATOMS = frozenset(
    (*SCALARS, bool, bytes, range, re.Pattern, *map(type, (None, Ellipsis, NotImplemented, MISSING)))
    + (
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
        torch.qscheme,
        torch.finfo,
        torch.iinfo,
    )
)
# What stands for a number while a backward is interpreted on fake tensors, and for which type.
SYMBOLIC: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
ATOMS |= frozenset(SYMBOLIC)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)
MAPPINGS = (OrderedDict, defaultdict, dict, types.MappingProxyType)
CONTAINERS = (*MAPPINGS, list, tuple, deque, set, frozenset)
C_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
C_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# The last is for C methods that are told their defining class.
C_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType, type(re.compile("").match))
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
_IMMUTABLE_TYPE = 1 << 8


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance` by the real type, which runs none of the object's code."""
    return issubclass(type(value), classes)


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and any(
        c.__name__ in ("number", "bool", "bool_") for c in type(value).__mro__
    )


def is_foreign_value(value: Any) -> bool:
    """Immutable, and compared by value, but of a class from a module that may never be imported."""
    return is_numpy_scalar(value) or is_placement(value)


def is_device_properties(value: Any) -> bool:
    """Return whether this is what `torch.cuda.get_device_properties` gives, which never changes."""
    return type(value).__name__ == "_CudaDeviceProperties"


def is_atom(value: Any) -> bool:
    """Immutable all the way down, so that a guard can compare it and a trace can hold it."""
    kind = type(value)
    if kind is tuple or kind is frozenset or kind is torch.Size:
        return all(map(is_atom, value))
    if kind is slice:
        return is_atom((value.start, value.stop, value.step))
    return kind in ATOMS or is_foreign_value(value)


def is_bound_builtin(value: Any) -> bool:
    """A C method together with an instance, as opposed to a C function."""
    if type(value) not in C_BOUND:
        return False
    owner = value.__self__
    if type(value) is types.MethodWrapperType:
        return True
    return not (owner is None or is_a(owner, (type, types.ModuleType)) or _is_capsule(owner))


def _is_capsule(owner: Any) -> bool:
    return type(owner).__name__ == "PyCapsule" or type(owner).__name__.startswith("pybind11_detail")


def is_foreign_enum(value: Any) -> bool:
    """A member of an enum that pybind11 made."""
    return "__entries" in vars(type(value))


def is_tensor_type(value: Any) -> bool:
    """A class such as `torch.FloatTensor`."""
    return type(value) is type(torch.FloatTensor)


def is_singleton(value: Any) -> bool:
    """Lives as long as the program's code does, so that a guard can hold it and test its identity."""
    if type(value) in C_BOUND:
        return not is_bound_builtin(value)
    return is_a(value, _SINGLETONS) or type(value).__name__ == "ufunc" or is_foreign_enum(value)


def is_builtin_type(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def builtin_base(cls: type) -> Any:
    """The C class that lays out the instances of `cls`."""
    while not is_builtin_type(cls) and cls.__base__ is not None:
        cls = cls.__base__
    return cls


def container_base(value: Any) -> Any:
    """The builtin container whose methods reach the contents of `value`, or None."""
    return next((base for base in CONTAINERS if issubclass(type(value), base)), None)


def contents(container: Any) -> Any:
    """A dict or tuple of what a container holds, read without running overridden methods."""
    base = container_base(container)
    return dict(base.items(container)) if base in MAPPINGS else tuple(base.__iter__(container))


def slot_value(descriptor: Any, obj: Any) -> Any:
    try:
        return descriptor.__get__(obj, type(obj))
    except (AttributeError, ValueError):
        return MISSING


def describe(value: Any) -> str:
    """A callable or an object, as the user would name it."""
    if type(value) in (*C_BOUND, *C_DESCRIPTORS, types.FunctionType) or is_a(value, type):
        module = getattr(value, "__module__", None)
        name = value.__name__ if _is_capsule(getattr(value, "__self__", None)) else value.__qualname__
        return name if module in (None, "builtins") else f"{module}.{name}"
    return f"an object of type {type(value).__name__}"
