"""Which tensors can be traced, and what is guarded of a wrapper subclass."""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.ir import wrapping
from jitcore.ir.wrapping import Wrapping


def unsupported(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in kinds.PLAIN_TENSORS and not wrapping.is_wrapper(tensor):
        return f"the tensor subclass {type(tensor).__name__}, which has no __tensor_flatten__"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor"
    return next(filter(None, map(unsupported, wrapping.inner_tensors(tensor))), None)


def fingerprint(tensor: torch.Tensor) -> list[Any]:
    return [(_kind(part), _torch.fingerprint(part)) for part in wrapping.family(tensor)]


def unsized_fingerprint(tensor: torch.Tensor) -> list[Any]:
    return [(_kind(part), _torch.unsized_fingerprint(part)) for part in wrapping.family(tensor)]


def _kind(tensor: torch.Tensor) -> Any:
    return Wrapping(tensor).key if wrapping.is_wrapper(tensor) else None


def attributes(tensor: torch.Tensor) -> list[Any]:
    return [wrapping.attributes(part) for part in wrapping.family(tensor) if wrapping.is_wrapper(part)]
