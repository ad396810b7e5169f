"""Decides which tensors can be traced, and gives the summaries by which wrapper subclasses are guarded.

A wrapper subclass is a tensor that holds other tensors and declares them through `__tensor_flatten__`.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.ir import wrapping
from jitcore.ir.wrapping import Wrapping


def unsupported(tensor: torch.Tensor) -> str | None:
    """Return a phrase that describes `tensor` or one of its inner tensors if that cannot be traced, and else None."""
    if type(tensor) not in kinds.PLAIN_TENSORS and not wrapping.is_wrapper(tensor):
        return f"the tensor subclass {type(tensor).__name__}, which has no __tensor_flatten__"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor"
    return next(filter(None, map(unsupported, wrapping.inner_tensors(tensor))), None)


def fingerprint(tensor: torch.Tensor) -> list[Any]:
    """Return all that a trace assumes of a wrapper and its inner tensors: classes, contexts, dtypes and layouts."""
    return [(_wrapper_key(part), _torch.fingerprint(part)) for part in wrapping.family(tensor)]


def unsized_fingerprint(tensor: torch.Tensor) -> list[Any]:
    """Return the `fingerprint` of a wrapper without sizes and strides, for a wrapper whose sizes are dynamic."""
    return [(_wrapper_key(part), _torch.unsized_fingerprint(part)) for part in wrapping.family(tensor)]


def _wrapper_key(tensor: torch.Tensor) -> Any:
    return Wrapping(tensor).key if wrapping.is_wrapper(tensor) else None


def attributes(tensor: torch.Tensor) -> list[Any]:
    """Return a comparable copy of the non-tensor attributes of a wrapper and of each wrapper inside it."""
    return [wrapping.attributes(part) for part in wrapping.family(tensor) if wrapping.is_wrapper(part)]
