"""The private PyTorch APIs that make guards cheap: dict versions, and one test for many tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

# Python 3.11 keeps a tag in each dict. Later, torch counts the events of a dict watcher, and gives no number twice.
# Its watcher ignores an update of an empty dict from another dict, so the version of an empty dict proves nothing.
dict_version: Callable[[dict[Any, Any]], int] = _guards.dict_version


def batch_matcher(tensors: Sequence[torch.Tensor], sized: Sequence[bool]) -> Callable[..., bool]:
    """Return a test in C++ that only distinct tensors with these fingerprints pass, under the thread's present state.

    Where `sized` is false, a tensor may have any sizes and strides.
    """
    sizes = [list(t.shape) if fixed else [None] * t.ndim for t, fixed in zip(tensors, sized)]
    strides = [list(t.stride()) if fixed else [None] * t.ndim for t, fixed in zip(tensors, sized)]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
