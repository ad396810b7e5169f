"""Finds out what a torch call did to its tensor arguments, by comparing them before and after the call."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch

from jitcore import _torch
from jitcore._torch import transforms
from jitcore.frontend import subclasses
from jitcore.frontend.guards.sources import GuardSources
from jitcore.frontend.value_table import ValueTable
from jitcore.ir import modes, wrapping
from jitcore.ir.values import Proxy


class SnapshotHost(Protocol):
    """The part of the builder that a `ArgumentSnapshot` reads."""

    values: ValueTable
    sources: GuardSources
    cast_lifetime: int


class _TensorState(NamedTuple):
    """A tensor argument, with its version and its metadata before the call."""

    tensor: torch.Tensor
    version: int
    metadata: tuple[Any, ...]


def _metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return all that an in-place op can change about a tensor, apart from its elements."""
    contents: object
    if transforms.is_wrapped(tensor):
        contents = _metadata(transforms.unwrapped(tensor))
    elif wrapping.is_wrapper(tensor):
        contents = wrapping.state(tensor), subclasses.fingerprint(tensor)[1:]
    else:
        contents = _torch.storage_id(tensor)
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), contents


def _version(tensor: torch.Tensor) -> int:
    """Return the version of a tensor's memory. A wrapper of `vmap` has a counter of its own, which no write bumps."""
    return _torch.version(transforms.unwrapped(tensor))


def _is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # one output of a multi-output view whose base was overwritten; it can still be detached
        return False


class ArgumentSnapshot:
    """A snapshot of the thread's mode and of a call's tensor arguments, taken just before the call runs."""

    def __init__(self, builder: SnapshotHost, tensors: list[torch.Tensor]) -> None:
        self.mode = modes.current(builder.cast_lifetime)
        self._before = {builder.values.known(t): _TensorState(t, _version(t), _metadata(t)) for t in tensors}
        # By the id of each wrapper: the wrapper and its inner tensors, each with its fingerprint.
        self._wrapper_parts = {
            id(tensor): [(part, _torch.fingerprint(part)) for part in wrapping.family(tensor)]
            for tensor in filter(wrapping.is_wrapper, tensors)
        }
        # The arguments that require grad, and whether each is a leaf.
        self.tracked = {proxy: _is_leaf(t) for proxy, (t, _, _) in self._before.items() if t.requires_grad}
        # Whether the call may run a collective, as any op on a DTensor may.
        self.communicates = any(proxy.wrapping and proxy.wrapping.distributed for proxy in self._before if proxy)
        if self.mode.casts is not None:  # autocast caches only the casts of leaves, so the trace depends on `is_leaf`
            for proxy in self.tracked:
                if proxy in builder.values.inputs:
                    builder.sources.attribute(self._before[proxy].tensor, "is_leaf")

    def writes(self) -> tuple[Proxy, ...]:
        """Return the proxies of the arguments whose version counter has changed since the snapshot."""
        return tuple(proxy for proxy, old in self._before.items() if _version(old.tensor) != old.version)

    def reshaped(self) -> list[torch.Tensor]:
        """Return the arguments whose dtype, layout, storage or wrapper state has changed since the snapshot."""
        return [old.tensor for old in self._before.values() if _metadata(old.tensor) != old.metadata]

    def has_only_new_attributes(self, tensor: torch.Tensor) -> bool:
        """Return whether a changed argument is a wrapper for which restoring `__dict__` would undo the change."""
        parts = self._wrapper_parts.get(id(tensor), [])
        return bool(parts) and all(
            _torch.fingerprint(part) == before and "__slots__" not in vars(type(part)) for part, before in parts
        )

    def now_requires_grad(self, proxy: Proxy) -> bool:
        """Return whether `proxy` stands for an argument that requires grad after the call."""
        return proxy in self._before and transforms.unwrapped(self._before[proxy].tensor).requires_grad
