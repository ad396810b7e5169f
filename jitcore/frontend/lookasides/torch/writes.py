"""The tensors that a call may write without counting a new version, which is how a recording sees other writes."""

from __future__ import annotations

import types
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.ir import traits
from jitcore.ir.traits import Trait
from jitcore.ir.values import leaves


def silent_writes(fn: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    tensors = [leaf for leaf in leaves((args, kwargs)) if kinds.is_tensor(leaf)]
    if traits.has(fn, Trait.UPDATES_STATISTICS) and not any(
        flag is False for flag in (kwargs.get("training"), *args[5:6])
    ):
        return [t for t in tensors[1:] if not t.requires_grad]
    if operator := _torch.operator_name(fn):
        return _declared(operator, args, kwargs)
    declared = _declared(f"aten::{fn.__name__}", args, kwargs) if type(fn) is types.BuiltinFunctionType else []
    if any(t.is_inference() for t in tensors):  # these have no version at all
        return declared + _by_convention(fn, args, kwargs, tensors)
    return declared


def _declared(operator: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Fused optimizers, quantization observers and other libraries' kernels only say so in their schema."""
    found: list[Any] = []
    for position, name, is_list in _mutable_arguments(operator):
        given = kwargs.get(name) if position is None or position >= len(args) else args[position]
        if is_list == isinstance(given, (list, tuple)):
            found += filter(kinds.is_tensor, leaves(given))
    return found


def _mutable_arguments(operator: str) -> list[tuple[int | None, str, bool]]:
    """In any overload: the position, unless it takes a keyword, the name, and whether it is a list."""
    return [
        (None if argument.kwarg_only else position, argument.name, isinstance(argument.type, torch.ListType))
        for schema in _torch.schemas(operator)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def _by_convention(fn: Any, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> list[Any]:
    if traits.has(fn, Trait.RENORMALISES):
        return tensors if kwargs.get("max_norm") or any(type(arg) is float for arg in args[3:4]) else []
    if (
        traits.has(fn, Trait.IN_PLACE)
        or kwargs.get("inplace")
        or (type(fn) is types.FunctionType and any(arg is True for arg in args))
    ):
        return tensors[:1]
    return list(leaves(kwargs.get("out", ())))
