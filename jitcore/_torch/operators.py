"""Identifies torch's operators, and reads their schemas and kernel tables."""

from __future__ import annotations

import re
from functools import cache, partial
from types import (
    ClassMethodDescriptorType,
    FunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from jitcore._torch.tensors import TensorBase

C: Any = torch._C
_Key = C.DispatchKey

# The namespaces that hold the C bindings of torch's functions.
OPERATOR_NAMESPACES = (C._VariableFunctions, C._nn, C._fft, C._linalg, C._special)

# An op with a kernel for one of these keys is not replaced by its composite form on those devices.
_OWN_KERNELS = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional)


def is_lowered_away(op: Any) -> bool:
    """Return whether an op of `torch.ops` never appears in a lowered trace.

    That is so if it is composed of other ops, or exists only in TorchScript. For an overload packet, it must be so of
    every overload that does not mutate.
    """
    if isinstance(op, OpOverloadPacket):
        return all(is_lowered_away(each) for each in overloads(op) if not each._schema.is_mutable)
    return not C._dispatch_has_kernel(op.name()) or _is_composite(op)


def _is_composite(op: OpOverload) -> bool:
    """Return whether an overload is implemented only in terms of other ops."""
    has = partial(C._dispatch_has_kernel_for_dispatch_key, op.name())
    return C._dispatch_has_kernel(op.name()) and has(_Key.CompositeImplicitAutograd) and not any(map(has, _OWN_KERNELS))


@cache
def composite_kernel(op: OpOverload) -> Any:
    """Return a function that runs a composite ATen op as the ops it is composed of.

    Return None for any other op, and for an op that returns no tensors.
    """
    on_tensors = op.namespace == "aten" and any("Tensor" in str(result.type) for result in op._schema.returns)
    return partial(op._op_dk, _Key.CompositeImplicitAutograd) if on_tensors and _is_composite(op) else None


def overload_of(op: Any) -> Any:
    """Return the overload behind a result of `torch.library.custom_op`. Any other callable is returned unchanged."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def schema(op: Any) -> Any:
    return op._schema


def schemas(operator: str) -> list[Any]:
    """Return the schemas of all overloads of a name such as "aten::add", or an empty list if no op has that name."""
    return C._jit_get_schemas_for_operator(operator)


# The modules whose Python functions are recorded as operators, rather than interpreted.
PYTHON_OPERATOR_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor", "torch._lowrank")
_C_OPERATORS = {
    id(fn): fn
    for namespace in OPERATOR_NAMESPACES
    for name in dir(namespace)
    if callable(fn := getattr(namespace, name)) and not name.endswith("__")
}
# The methods of Tensor in those modules that are interpreted nevertheless.
_INTERPRETED = ("__iter__", "__hash__", "__dir__", "__deepcopy__", "__reduce_ex__", "__torch_function__")
_C_METHODS = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)


def is_operator(fn: Any) -> bool:
    """Return whether a callable is one of torch's tensor functions or methods, or one of `torch.ops`."""
    if type(fn) is FunctionType:
        module = fn.__module__ if str(fn.__globals__.get("__name__")).startswith("torch.") else None
        is_helper = fn.__name__.startswith("_") and not fn.__name__.endswith("__") and fn.__closure__ is None
        return module in PYTHON_OPERATOR_MODULES and fn.__name__ not in _INTERPRETED and not is_helper
    if type(fn) in _C_METHODS:
        return fn.__objclass__ is TensorBase
    return id(fn) in _C_OPERATORS or issubclass(type(fn), (OpOverload, OpOverloadPacket))


def overloads(op: Any) -> list[OpOverload]:
    """Return all overloads of an overload packet. For a single overload, return a list of just that."""
    if isinstance(op, OpOverload):
        return [op]
    # A packet still lists an overload whose library has been destroyed.
    return [getattr(op, name) for name in op.overloads() if hasattr(op, name)]


def operator_name(fn: Any) -> str:
    """Return the qualified name, such as "aten::add", of an op of `torch.ops`, or "" for any other callable."""
    if isinstance(fn, OpOverload):
        return fn._schema.name
    return fn._qualified_op_name if isinstance(fn, OpOverloadPacket) else ""


def custom_op_body(name: str) -> Any:
    """Return the Python function that `torch.library.custom_op` registered under this name, or None."""
    return getattr(OPDEFS.get(name), "_init_fn", None)


def python_kernels(op: Any) -> list[str]:
    """Return the dispatch keys for which any overload of an op has a kernel that may be written in Python.

    The dispatcher does not name a kernel's language. But one in Python has no C++ signature, and can only be boxed.
    """
    dumps = (C._dispatch_dump(each.name()) for each in overloads(op))
    return [key for dump in dumps for key in re.findall(r"^(\w+)(?:\[alias\])?: .*\[ boxed \]$", dump, re.MULTILINE)]


def replaced_kernels() -> list[str]:
    """Return the kernels that `torch.library` has given to ATen's ops, as in "aten/mm/CPU", but for the meta ones."""
    return sorted(name for name in [*torch.library._impls] if name.startswith("aten/") and not name.endswith("/Meta"))
