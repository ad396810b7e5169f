"""Takes apart and rebuilds wrapper subclasses: tensors that wrap others by the `__tensor_flatten__` protocol."""

from __future__ import annotations

import copy
import enum
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore._torch import without_overrides, wrappers
from jitcore.ir.values import leaves, map_leaves

is_mesh, is_pending, is_placement = wrappers.is_mesh, wrappers.is_pending, wrappers.is_placement

_MAX_DEPTH = 6  # `freeze` compares objects that are nested more deeply by identity
# `freeze` does not look at the attributes of instances of these types.
_WITHOUT_STATE = (type, types.ModuleType, types.FunctionType, enum.Enum, Tensor)
_SIMPLE = frozenset((int, str, bool, type(None), torch.dtype))
_SHAPE_TYPES = (tuple, list, torch.Size)


class _OwnShape(NamedTuple):
    """Stands, in a wrapper's context or attributes, for a sequence of this class that equals the wrapper's shape."""

    cls: type


def is_shape(obj: Any, shape: Any) -> bool:
    """Return whether `obj` is a sequence of sizes that equals `shape`, which has dimensions."""
    if type(obj) not in _SHAPE_TYPES or not 0 < len(obj) == len(shape):
        return False
    # The last sizes are the least likely to be symbols, whose comparison may add a guard.
    return all(type(a) in (int, torch.SymInt) and a == b for a, b in zip(reversed(obj), reversed(shape)))


def _without_shape(tree: Any, tensor: Tensor) -> Any:
    """Return nested tuples, lists and dicts with an `_OwnShape` for each sequence that equals a wrapper's shape."""
    with without_overrides():
        shape = tensor.shape

    def visit(obj: Any, depth: int) -> Any:
        if (cls := type(obj)) is dict and depth <= _MAX_DEPTH:
            return {key: item if type(item) in _SIMPLE else visit(item, depth + 1) for key, item in obj.items()}
        if is_shape(obj, shape):
            return _OwnShape(cls)
        return cls([visit(item, depth + 1) for item in obj]) if cls in (tuple, list) and depth <= _MAX_DEPTH else obj

    return visit(tree, 0)


def is_wrapper(tensor: Any) -> bool:
    """Return whether the class of `tensor` implements the protocol of wrapper subclasses."""
    if (cls := type(tensor)) is torch.Tensor:  # `hasattr` is slow for what a class lacks
        return False
    return issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")


def freeze(obj: Any, depth: int = 0) -> Any:
    """Return a snapshot of the state of `obj`. Two snapshots are equal only if the state was the same both times."""
    if type(obj) in _SIMPLE:
        return type(obj), obj
    if is_mesh(obj):
        return obj, wrappers.group_names(obj)
    if isinstance(obj, (Tensor, torch.SymInt)) or depth > _MAX_DEPTH:
        return id(obj)
    if isinstance(obj, (tuple, list, dict)):
        # The pairs of a dict are temporary, so their ids must never stand for them.
        items = itertools.chain.from_iterable(obj.items()) if isinstance(obj, dict) else obj
        return type(obj), *(freeze(item, depth + 1) for item in items)
    if isinstance(obj, (set, float)):
        return frozenset(obj) if isinstance(obj, set) else repr(obj)
    if hasattr(obj, "__dict__") and not isinstance(obj, _WITHOUT_STATE) and not is_placement(obj):
        return type(obj), freeze(vars(obj), depth + 1)
    return type(obj), obj


class Wrapping:
    """A recipe that rebuilds a wrapper subclass around other inner tensors when it is called.

    Two recipes are equal if their wrappers have the same class and context, whatever their sizes are. Where the context
    holds the wrapper's shape, a rebuilt wrapper's holds its own.
    """

    def __init__(self, tensor: Any) -> None:
        names, context = tensor.__tensor_flatten__()
        self.cls, self.pending = type(tensor), is_pending(tensor)
        # The attributes that flattening lists: the names of those that are tensors, and the values of the others.
        self.names = tuple(name for name in names if isinstance(getattr(tensor, name), Tensor))
        self.others = {name: getattr(tensor, name) for name in names if name not in self.names}
        self.distributed = wrappers.is_dtensor(tensor)
        self.context = context = context if self.distributed or context is None else _without_shape(context, tensor)
        # A DTensor's context holds its sizes, which unflattening replaces and which cannot be hashed when they are
        # symbolic. Its mesh and placements are compared instead.
        self.placements = tensor.placements if self.distributed else ()
        state = (tensor.device_mesh, self.placements) if self.distributed else (context, self.others)
        self.key = self.cls, self.names, freeze(state)
        self.complete = True  # whether a rebuilt wrapper has all the attributes of the original; see `keep`
        # `__torch_function__` runs above autograd, so an override could send gradients to the inner tensors.
        overrides = isinstance(self.cls.__torch_function__, types.MethodType)
        self.differentiates_inside = overrides and any(getattr(tensor, name).requires_grad for name in self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wrapping) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key[:2])

    def keep(self, tensor: Tensor) -> Wrapping:
        """Prepare this recipe to be stored in a trace, and return it.

        This copies the context, so that later changes to `tensor` do not reach it, and sets `complete` by rebuilding
        `tensor` and comparing the attributes.
        """
        self.context = _copied(self.context)
        if not (self.distributed or self.pending):
            try:
                rebuilt = self(tensor.shape, tensor.stride(), *inner_tensors(tensor))
                self.complete = attributes(rebuilt) == attributes(tensor)
            except Exception:
                self.complete = False
        return self

    def __call__(self, shape: Any, strides: Any, *inner: Tensor) -> Tensor:
        """Return a wrapper with this shape and strides around `inner`. It does not require grad."""
        if self.pending:  # compiled code has waited for the collective, so it gives a plain tensor
            return inner[0].detach()
        parts = dict(zip(self.names, inner)) | self.others
        context = map_leaves(lambda leaf: leaf.cls(shape) if type(leaf) is _OwnShape else leaf, _copied(self.context))
        made = self.cls.__tensor_unflatten__(parts, context, torch.Size(shape), tuple(strides))
        return made.requires_grad_(False) if made.requires_grad else made


def attributes(tensor: Tensor) -> Any:
    """Return a snapshot of a wrapper's class and attributes, except tensors and the markers that torch sets."""
    own = (item for item in vars(tensor).items() if not wrappers.is_marker_attribute(item[0]))
    plain = {name: value for name, value in own if not isinstance(value, Tensor)}
    return type(tensor), freeze(_without_shape(plain, tensor))


def state(tensor: Tensor) -> Any:
    """Return a snapshot that changes when an op modifies a wrapper in place, other than by writing its elements."""
    members = (part for part in family(tensor) if is_wrapper(part) and not is_pending(part))
    return [(Wrapping(w).key, attributes(w), [id(part) for part in inner_tensors(w)]) for w in members]


def snapshot(tensor: Tensor) -> Callable[[], None]:
    """Return a function that restores the current attributes of a wrapper and of every tensor inside it."""
    kept = [(vars(w), {name: _copied(value) for name, value in vars(w).items()}) for w in family(tensor)]

    def restore() -> None:
        for own, before in kept:
            own.clear()
            own.update(before)

    return restore


def _copied(value: Any) -> Any:
    """Return a deep copy of a list, dict or set, and any other object itself."""
    return copy.deepcopy(value) if isinstance(value, (list, dict, set)) else value


def unwrap(tensor: Any, name: str) -> Tensor:
    """Return the inner tensor that a wrapper holds in the attribute `name`."""
    return getattr(tensor, name)


def wait(tensor: Any) -> Tensor:
    """Return a collective's result as a plain tensor, waiting for it if it is still under way."""
    return wrappers.wait_for_result(tensor) if is_pending(tensor) else tensor.detach()


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Return the tensors that a wrapper wraps directly. Any other object has none."""
    if not is_wrapper(tensor):
        return []
    return [part for name in tensor.__tensor_flatten__()[0] if isinstance(part := getattr(tensor, name), Tensor)]


def family(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor, followed by every tensor that it wraps at any depth."""
    yield tensor
    for part in inner_tensors(tensor):
        yield from family(part)


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the members of a tensor's `family` that are not wrappers."""
    return [part for part in family(tensor) if not is_wrapper(part)]


def is_portable(recipe: Wrapping) -> bool:
    """Return whether a recipe that was made from fake tensors holds nothing fake, and so can wrap real tensors."""
    if recipe.distributed:
        return not any(map(wrappers.holds_mask, recipe.placements))
    return not any(isinstance(leaf, (Tensor, torch.SymInt)) for leaf in leaves((recipe.context, recipe.others)))
