"""Reads the properties of a tensor that its public attributes do not show."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

C: Any = torch._C


TensorBase: type = C.TensorBase

assert_on_device = torch._assert_async
make_subclass = torch.Tensor._make_subclass


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def has_memory(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or type(tensor) is FakeTensor or tensor._is_zerotensor())


def has_lazy_bits(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are not simply what its memory holds."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def fingerprint(t: torch.Tensor) -> tuple[Any, ...]:
    """What a trace assumes of an input. The dispatch keys stand for layout, lazy bits and inference."""
    return t.dtype, t.device, t.shape, t.stride(), t.requires_grad, C._dispatch_keys(t).raw_repr()


def unsized_fingerprint(t: torch.Tensor) -> tuple[Any, ...]:
    return t.dtype, t.device, t.ndim, t.requires_grad, C._dispatch_keys(t).raw_repr()


def matcher(t: torch.Tensor, *, sized: bool) -> Any:
    """A test in C++ that only a tensor with the same fingerprint passes, under the thread's present state."""
    sizes, strides = ([list(numbers) if sized else [None] * t.ndim] for numbers in (t.shape, t.stride()))
    return C._dynamo.guards.TensorGuards(t, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a batch of vmap's, or another wrapper of torch.func."""
    return C._functorch.is_legacy_batchedtensor(tensor) or C._functorch.is_functorch_wrapped_tensor(tensor)
