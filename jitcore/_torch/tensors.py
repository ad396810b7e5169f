"""Reads the properties of a tensor that its public attributes do not show."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from jitcore._torch.guards import batch_matcher

C: Any = torch._C


TensorBase: type = C.TensorBase

assert_on_device = torch._assert_async  # asserts that a tensor is true without making the host wait for it
make_subclass = torch.Tensor._make_subclass


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that identifies a tensor's storage for as long as that storage lives."""
    return tensor.untyped_storage()._cdata


def has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is backed by real memory, unlike a meta, fake or zero tensor."""
    return not (tensor.is_meta or type(tensor) is FakeTensor or tensor._is_zerotensor())


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements fill a block of memory, in any order of its dimensions."""
    return tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense.default(tensor)


def has_lazy_bits(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's values differ from what its memory holds, as those of a lazy conjugate do."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def fingerprint(t: torch.Tensor) -> tuple[Any, ...]:
    """Return the properties that a trace assumes of an input tensor.

    The dispatch keys cover its `torch.layout`, its lazy bits and whether it is an inference tensor.
    """
    return t.dtype, t.device, t.shape, t.stride(), t.requires_grad, C._dispatch_keys(t).raw_repr()


def unsized_fingerprint(t: torch.Tensor) -> tuple[Any, ...]:
    """Return a `fingerprint` that has the number of dimensions in place of the sizes and strides."""
    return t.dtype, t.device, t.ndim, t.requires_grad, C._dispatch_keys(t).raw_repr()


def matcher(t: torch.Tensor, *, sized: bool) -> Any:
    """Return a fast predicate, written in C++, that accepts only tensors with the same fingerprint as `t`.

    It ignores sizes and strides unless `sized` is true. It holds only under the thread's current dispatch state.
    """
    return batch_matcher([t], [sized])


def is_transformed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is batched by vmap, or wrapped by another transform of `torch.func`."""
    return C._functorch.is_legacy_batchedtensor(tensor) or C._functorch.is_functorch_wrapped_tensor(tensor)
