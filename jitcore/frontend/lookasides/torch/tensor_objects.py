"""Lookasides that treat a tensor as a Python object: they wrap it, deep-copy it or format it."""

from __future__ import annotations

import copy
import types
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend.builder import opaque
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch.tensors import call_opaque


@lookaside(torch.autograd.Variable, _torch.make_subclass)
def _new_tensor_object(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record the making of a new tensor object, such as a Parameter, on the memory of another."""
    return call_opaque(rec, fn, *args, **kwargs)


def _deep_copy(tensor: torch.Tensor, shared: types.SimpleNamespace) -> torch.Tensor:
    """Copy a tensor, with the memo in `shared`. The trace calls this."""
    return copy.deepcopy(tensor, shared.memo)


@lookaside(torch.Tensor.__deepcopy__, torch.nn.Parameter.__deepcopy__)
def _copy_deeply(rec: TensorContext, fn: Any, tensor: Any, /, memo: Any) -> Any:
    if rec.class_attribute(type(tensor), "__deepcopy__") is not fn:  # the node would call that method instead
        return rec.fall_back("it deep-copies a tensor by another method than its own", fn, tensor, memo)
    if (
        type(memo) is not dict
        or id(tensor) in memo
        or rec.effects.outlives(memo)
        or rec.truth(rec.call(vars, tensor))
        or (tensor.is_leaf and rec.call(getattr, tensor, "grad") is not None)
    ):
        return rec.fall_back("it deep-copies a tensor that has a gradient or attributes", fn, tensor, memo)
    # The copies of tensors that share memory must share it too. They do so through a memo that each run builds anew.
    return call_opaque(rec, _deep_copy, tensor, memo.setdefault(_deep_copy, types.SimpleNamespace(memo={})))


def format_tensor(rec: TensorContext, fn: Any, tensor: Any, /, *spec: Any) -> Any:
    """Record `str`, `repr` or `format` of a tensor as an opaque node, which gives a run-time string."""
    builder = rec.builder
    if tensor.requires_grad:  # the text names the tensor's `grad_fn`, so eager's own op has to make the tensor
        proxy = builder.value_of(tensor)
        for node in (node for node in builder.nodes if proxy in node.outputs or proxy in node.writes):
            node.op = opaque(node.op)
    return call_opaque(rec, fn, tensor, *spec)


@family(lambda fn: type(fn) is type and fn.__module__ == "torch.return_types")
def _named_results(rec: TensorContext, fn: Any, items: Any, /) -> Any:
    """Make a named tuple of results, such as that of `torch.max`. A transform does so after it has unwrapped them."""
    return rec.native(fn, rec.call(tuple, items))
