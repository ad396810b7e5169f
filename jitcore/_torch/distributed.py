"""Recognises the functions and objects of `torch.distributed`, and waits for collectives.

Everything is recognised by name, because these modules are slow to import and some builds of torch lack them.
"""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

C: Any = torch._C

_C10D = "torch.distributed.distributed_c10d"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_DTENSOR = ("torch.distributed.tensor", "torch.distributed.tensor._api")
_IN_PLACE = (
    "all_reduce broadcast reduce all_gather all_gather_into_tensor all_gather_single gather scatter reduce_scatter "
    "reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single barrier send recv"
)
_OUT_OF_PLACE = (
    "all_reduce broadcast all_gather_tensor all_gather_single reduce_scatter_tensor reduce_scatter_single "
    "all_to_all_single permute_tensor wait_tensor all_gather_tensor_autograd reduce_scatter_tensor_autograd "
    "all_to_all_single_autograd"
)
_GROUP_QUERIES = "get_rank get_world_size is_initialized get_backend get_global_rank get_group_rank _get_default_group"
_CONVERSIONS = "DTensor.from_local DTensor.to_local DTensor.redistribute DTensor.full_tensor"
_PLACEMENT_METHODS = ("__eq__", "__ne__", "__hash__", "__repr__", "is_shard", "is_replicate", "is_partial")


def wait_for(tensor: torch.Tensor) -> None:
    """Wait for the functional collective that fills `tensor`, if one is in flight."""
    torch.ops._c10d_functional.wait_tensor(tensor)


def finished_work() -> Any:
    """Return a work handle like the one that a c10d op returns, but with nothing left to wait for."""
    (future := torch.futures.Future[Any]()).set_result([])
    return C._distributed_c10d._create_work_from_future(future).boxed()


def is_dtensor_internal_op() -> bool:
    """Return whether the current op was called by DTensor to work out shardings, or to compute with a mesh's ranks."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(("_sharding_prop.py", "device_mesh.py")):
        frame = frame.f_back
    return frame is not None


def _is_torchs(fn: Any) -> bool:
    """Return whether `fn` is a Python function of torch, and not a wrapper that has copied the names of one."""
    return type(fn) is FunctionType and str(fn.__globals__.get("__name__")).startswith("torch.")


def _is_named(fn: Any, names: str, *modules: str) -> bool:
    """Return whether `fn` is a Python function of one of `modules`, with one of the space-separated `names`."""
    return _is_torchs(fn) and fn.__module__ in modules and fn.__qualname__ in names.split()


def _is_from_distributed(obj: Any) -> bool:
    return (obj.__module__ or "").startswith(("torch.distributed", "torch._C._distributed"))


def is_in_place_collective(fn: Any) -> bool:
    """Return whether `fn` is one of the classic communication functions, such as `torch.distributed.all_reduce`."""
    return _is_named(fn, _IN_PLACE, _C10D)


def is_functional_collective(fn: Any) -> bool:
    """Return whether `fn` is a collective that returns a new tensor, or the wait for one."""
    return _is_named(fn, _OUT_OF_PLACE, _FUNCTIONAL)


def is_dtensor_conversion(fn: Any) -> bool:
    """Return whether `fn` converts to a DTensor, from one, or between two placements."""
    return _is_named(fn, _CONVERSIONS, *_DTENSOR)


def is_dtensor_property(fn: Any) -> bool:
    """Return whether `fn` is the getter of a DTensor's mesh or placements."""
    return _is_named(fn, "DTensor.device_mesh DTensor.placements", *_DTENSOR)


def is_group_query(fn: Any) -> bool:
    """Return whether `fn` is a function such as `get_rank`, whose answer may depend on the default process group."""
    return _is_named(fn, _GROUP_QUERIES, _C10D)


def is_group_or_mesh_method(fn: Any) -> bool:
    """Return whether `fn` is `size` or `rank` of a process group, or any method of `DeviceMesh`."""
    if type(fn) is FunctionType:
        return _is_torchs(fn) and fn.__qualname__.startswith("DeviceMesh.") and _is_from_distributed(fn)
    return type(fn) is BuiltinFunctionType and fn.__name__ in ("size", "rank") and _is_from_distributed(fn)


def is_c10d_object(obj: Any) -> bool:
    """Return whether `obj` is a process group, a reduction op, or another object of c10d's C++ classes."""
    cls = type(obj)
    if cls.__module__ == "torch._C._distributed_c10d":
        return True
    return cls.__name__ in ("ProcessGroup", "ReduceOp", "RedOpType") and cls.__module__.startswith("torch.")


def is_placement_class(fn: Any) -> bool:
    """Return whether `fn` is a class such as `Shard` or `Replicate`."""
    return issubclass(type(fn), type) and any(c.__name__ == "Placement" and _is_from_distributed(c) for c in fn.__mro__)


def is_placement_method(fn: Any) -> bool:
    """Return whether `fn` is a C++ method of a placement that only reads its fields."""
    return type(fn) is BuiltinFunctionType and fn.__name__ in _PLACEMENT_METHODS and _is_from_distributed(fn)
