"""Recognises torch's own wrapper subclasses and the objects in their contexts, and reads their private state.

Classes are recognised by name, because importing `torch.distributed.tensor` takes a second.
"""

from __future__ import annotations

from typing import Any

import torch


def _is_instance_by_name(obj: Any, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith("torch.") for cls in type(obj).__mro__)


def is_dtensor(obj: Any) -> bool:
    return _is_instance_by_name(obj, "DTensor")


def is_mesh(obj: Any) -> bool:
    """Return whether `obj` is a `DeviceMesh`."""
    return _is_instance_by_name(obj, "DeviceMesh")


def is_placement(obj: Any) -> bool:
    """Return whether `obj` is one of torch's own DTensor placements, such as `Shard` or `Replicate`."""
    is_torchs = type(obj).__module__.startswith(("torch.distributed.t", "torch._C._distributed"))
    return is_torchs and _is_instance_by_name(obj, "Placement")


def holds_mask(placement: Any) -> bool:
    """Return whether a placement holds a mask tensor, as the placement of a sharded embedding's result does."""
    return hasattr(placement, "mask_buffer")


def group_names(mesh: Any) -> tuple[str, ...]:
    """Return the names of the process groups of a `DeviceMesh`."""
    return tuple(getattr(mesh, "_dim_group_names", ()))


def is_pending(tensor: Any) -> bool:
    """Return whether `tensor` wraps the result of a collective that may still be under way."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def wait_for_result(tensor: Any) -> torch.Tensor:
    """Wait for the collective of a tensor that `is_pending`, and return its result as a plain tensor."""
    return tensor.trigger_wait()


def is_marker_attribute(name: str) -> bool:
    """Return whether an attribute is one that `nn.Parameter` or Dynamo may set on any tensor."""
    return name.startswith(("_is_param", "_dynamo"))
