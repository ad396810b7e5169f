"""Tensor subclasses that are a wrapper around other tensors, by the `__tensor_flatten__` protocol."""

from __future__ import annotations

import copy
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from jitcore.ir.values import leaves

_MAX_DEPTH = 6
_WITHOUT_STATE = (type, types.ModuleType, types.FunctionType, enum.Enum, Tensor)


def _is_distributed(obj: Any, name: str) -> bool:
    """By name, since importing `torch.distributed.tensor` takes a second."""
    return any(cls.__name__ == name and cls.__module__.startswith("torch.") for cls in type(obj).__mro__)


def is_wrapper(tensor: Any) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__") and hasattr(type(tensor), "__tensor_unflatten__")


def is_pending(tensor: Any) -> bool:
    """The result of a collective that may still be under way. Compiled code waits, and gives a plain tensor."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def is_mesh(obj: Any) -> bool:
    return _is_distributed(obj, "DeviceMesh")


def is_placement(obj: Any) -> bool:
    return type(obj).__module__.startswith(("torch.distributed.t", "torch._C._distributed")) and _is_distributed(
        obj, "Placement"
    )


def freeze(obj: Any, depth: int = 0) -> Any:
    """Something that equals an earlier result only if `obj` has the state that it had then."""
    if is_mesh(obj):
        return obj, tuple(getattr(obj, "_dim_group_names", ()))
    if isinstance(obj, (Tensor, torch.SymInt)) or depth > _MAX_DEPTH:
        return id(obj)
    if isinstance(obj, (tuple, list, dict)):
        items = obj.items() if isinstance(obj, dict) else obj
        return type(obj), *(freeze(item, depth + 1) for item in items)
    if isinstance(obj, (set, float)):
        return frozenset(obj) if isinstance(obj, set) else repr(obj)
    if hasattr(obj, "__dict__") and not isinstance(obj, _WITHOUT_STATE) and not is_placement(obj):
        return type(obj), freeze(vars(obj), depth + 1)
    return type(obj), obj


class Wrapping:
    """How to make such a wrapper again around other tensors. Equal ones differ only in sizes."""

    def __init__(self, tensor: Any) -> None:
        names, context = tensor.__tensor_flatten__()
        self.cls, self.pending = type(tensor), is_pending(tensor)
        self.names = tuple(name for name in names if isinstance(getattr(tensor, name), Tensor))
        self.others = {name: getattr(tensor, name) for name in names if name not in self.names}
        self.context, self.distributed = context, _is_distributed(tensor, "DTensor")
        # A DTensor's context holds its sizes, which unflattening replaces, and which it cannot hash as symbols.
        self.placements = tensor.placements if self.distributed else ()
        state = (tensor.device_mesh, self.placements) if self.distributed else (context, self.others)
        self.key = self.cls, self.names, freeze(state)
        self.complete = True  # the context says all that there is to know of such a tensor
        # Above autograd, it could pass gradients to what it wraps.
        overrides = isinstance(self.cls.__torch_function__, types.MethodType)
        self.differentiates_inside = overrides and any(getattr(tensor, name).requires_grad for name in self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wrapping) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key[:2])

    def keep(self, tensor: Tensor) -> Wrapping:
        """For a trace: safe from later changes to the tensor, and knowing whether it can make one just like it."""
        self.context = _copied(self.context)
        if not (self.distributed or self.pending):
            try:
                self.complete = attributes(self(tensor.shape, tensor.stride(), *inner_tensors(tensor))) == attributes(
                    tensor
                )
            except Exception:
                self.complete = False
        return self

    def __call__(self, shape: Any, strides: Any, *inner: Tensor) -> Tensor:
        if self.pending:
            return inner[0].detach()
        parts = dict(zip(self.names, inner)) | self.others
        made = self.cls.__tensor_unflatten__(parts, _copied(self.context), torch.Size(shape), tuple(strides))
        return made.requires_grad_(False) if made.requires_grad else made


def attributes(tensor: Tensor) -> Any:
    """Those of a wrapper's own, other than tensors and the marks that torch leaves on any."""
    own = (item for item in vars(tensor).items() if not item[0].startswith(("_is_param", "_dynamo")))
    return type(tensor), freeze({name: value for name, value in own if not isinstance(value, Tensor)})


def state(tensor: Tensor) -> Any:
    """Changes if an op changes a wrapper in place, other than by writing to its elements."""
    wrappers = (part for part in family(tensor) if is_wrapper(part) and not is_pending(part))
    return [(Wrapping(w).key, attributes(w), [id(part) for part in inner_tensors(w)]) for w in wrappers]


def snapshot(tensor: Tensor) -> Callable[[], None]:
    """A function that gives a wrapper back the attributes that it has now."""
    kept = [(vars(w), {name: _copied(value) for name, value in vars(w).items()}) for w in family(tensor)]

    def restore() -> None:
        for own, before in kept:
            own.clear()
            own.update(before)

    return restore


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, (list, dict, set)) else value


def unwrap(tensor: Any, name: str) -> Tensor:
    return getattr(tensor, name)


def wait(tensor: Any) -> Tensor:
    return tensor.trigger_wait() if is_pending(tensor) else tensor.detach()


def inner_tensors(tensor: Any) -> list[Tensor]:
    if not is_wrapper(tensor):
        return []
    return [part for name in tensor.__tensor_flatten__()[0] if isinstance(part := getattr(tensor, name), Tensor)]


def family(tensor: Tensor) -> Iterator[Tensor]:
    """A tensor and all that it wraps."""
    yield tensor
    for part in inner_tensors(tensor):
        yield from family(part)


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    return [part for part in family(tensor) if not is_wrapper(part)]


def is_portable(recipe: Wrapping) -> bool:
    """Whether a context that was made among fake tensors will do for real ones."""
    if recipe.distributed:  # a placement for embeddings holds a mask
        return not any(hasattr(placement, "mask_buffer") for placement in recipe.placements)
    return not any(isinstance(leaf, (Tensor, torch.SymInt)) for leaf in leaves((recipe.context, recipe.others)))
