"""Finds the writes that a call makes without bumping a version counter.

The builder notices all other writes by comparing the versions of an op's arguments before and after it runs.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import transforms
from jitcore.frontend import kinds
from jitcore.ir import traits
from jitcore.ir.traits import Trait
from jitcore.ir.values import leaves


def first_tensor(args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the tensor that a call acts on, wherever its keyword stands, or None if it is given no tensor."""
    return next(
        filter(kinds.is_tensor, leaves((args[:1], kwargs.get("input"), kwargs.get("self"), args, kwargs))), None
    )


def silent_writes(fn: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors that a call of `fn` may write without bumping their version. It errs towards too many."""
    tensors = [leaf for leaf in leaves((args, kwargs)) if kinds.is_tensor(leaf)]
    if traits.has(fn, Trait.UPDATES_STATISTICS) and _may_be_training(args, kwargs):
        normalised = first_tensor(args, kwargs)
        return [t for t in tensors if t is not normalised and not transforms.requires_grad(t)]
    if operator := _torch.operator_name(fn):
        return _declared_writes(operator, args, kwargs)
    declared = _declared_writes(f"aten::{fn.__name__}", args, kwargs) if type(fn) is types.BuiltinFunctionType else []
    if any(t.is_inference() for t in tensors):  # inference tensors have no version counter at all
        return declared + _conventional_writes(fn, args, kwargs, tensors)
    return declared


def attempted_writes(fn: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors that a call which raised may have written in part, and may write whole with other values."""
    tensors = [leaf for leaf in leaves((args, kwargs)) if kinds.is_tensor(leaf)]
    return silent_writes(fn, args, kwargs) + _conventional_writes(fn, args, kwargs, tensors) if tensors else []


def _may_be_training(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return False if a normalisation was given `training=False`, by keyword or as its sixth argument."""
    return not any(flag is False for flag in (kwargs.get("training"), *args[5:6]))


def _declared_writes(operator: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensor arguments that an operator's schemas mark as written.

    For fused optimizers, quantization observers and other libraries' kernels, the schema is the only sign of a write.
    """
    found: list[Any] = []
    parameters = _mutable_in_aten if operator.startswith("aten::") else _mutable_arguments
    for position, name, is_list in parameters(operator):
        keyword = "input" if name == "self" and "input" in kwargs else name  # as the Python bindings call it
        given = kwargs.get(keyword) if position is None or position >= len(args) else args[position]
        if is_list == isinstance(given, (list, tuple)):
            found += filter(kinds.is_tensor, leaves(given))
    return found


def _mutable_arguments(operator: str) -> list[tuple[int | None, str, bool]]:
    """List the arguments that any overload of an operator writes.

    Each is given as its position (None if it is keyword-only), its name, and whether it is a list.
    """
    return [
        (None if argument.kwarg_only else position, argument.name, isinstance(argument.type, torch.ListType))
        for schema in _torch.schemas(operator)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


_mutable_in_aten = functools.cache(_mutable_arguments)  # another library may define its ops anew


def _conventional_writes(fn: Any, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> list[Any]:
    """Return the tensors that a call writes by torch's conventions, such as `add_`, `inplace=True` and `out=`."""
    named = kwargs
    if type(fn) is types.FunctionType:
        named = dict(zip(fn.__code__.co_varnames[: fn.__code__.co_argcount], args)) | kwargs
    if traits.has(fn, Trait.RENORMALISES) and not traits.has(fn, Trait.IN_PLACE):
        return tensors if named.get("max_norm") is not None else []
    if traits.has(fn, Trait.IN_PLACE) or named.get("inplace"):
        return [first_tensor(args, kwargs)]
    return [*filter(kinds.is_tensor, leaves(named.get("out")))]
