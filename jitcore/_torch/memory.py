"""The private functions for allocating tensors and for telling who holds their memory."""

from __future__ import annotations

from typing import Any

import torch

C: Any = torch._C

# This bypasses the dispatcher, and takes less than half the time of `torch.empty_strided`.
empty_strided_cpu = C._dynamo.guards._empty_strided_cpu
copy_each: Any = torch._foreach_copy_  # copies one list of tensors into another in a single call


def holders(storage: torch.UntypedStorage) -> int:
    """Count the references to a storage. Each tensor that uses it has one."""
    return C._storage_Use_Count(storage._cdata)


def unowned_alias(tensor: torch.Tensor, span: int) -> torch.Tensor:
    """Return a tensor with the same address and layout that does not keep its `span` elements of memory alive."""
    storage = C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, span * tensor.itemsize)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
