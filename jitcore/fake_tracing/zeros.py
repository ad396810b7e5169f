"""Runs the real kernel of an op on tensors of zeros, to learn what its fake kernel does not tell."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from jitcore import _torch
from jitcore.ir import layout, modes
from jitcore.ir.sizes import hint, hints
from jitcore.ir.values import Proxy, leaves, map_leaves, values_in

_MAX_ELEMENTS = 1 << 28  # in an argument


class Outcome(NamedTuple):
    """What a real kernel did. Both fields are empty if it could not be run."""

    strides: tuple[tuple[int, ...] | None, ...] = ()  # of each result
    error: str = ""  # the message of the RuntimeError that it raised


def as_recorded(leaf: Any) -> Any:
    """Return a proxy or a number with each symbol replaced by its recorded value."""
    if isinstance(leaf, Proxy):
        return replace(leaf, shape=hints(leaf.shape), strides=hints(leaf.strides))
    return hint(leaf)


def _is_usable(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_initialized())


def run_on_zeros(op: Any, arguments: Any) -> Outcome:
    """Run a dispatcher op, unless that has been done before. `arguments` is its `(args, kwargs)`, with proxies."""
    tensors = values_in(arguments)
    devices = [*(t.device for t in tensors), *(leaf for leaf in leaves(arguments) if isinstance(leaf, torch.device))]
    if not all(map(_is_usable, devices)) or any(hint(t.numel) > _MAX_ELEMENTS or t.lazy for t in tensors):
        return Outcome()
    return _run(op, _Arguments(map_leaves(as_recorded, arguments)))


class _Arguments:
    """An op's arguments as a cache key, which compares the constants and each proxy's dtype, device and layout."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.key = repr(map_leaves(lambda x: (x.dtype, x.device, x.layout) if isinstance(x, Proxy) else x, tree))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arguments) and self.key == other.key


@lru_cache(maxsize=1024)
def _run(op: Any, arguments: _Arguments) -> Outcome:
    def zeros(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return leaf
        shape, strides = hints(leaf.shape), hints(leaf.strides)
        memory = torch.zeros(hint(layout.span(shape, strides)), dtype=leaf.dtype, device=leaf.device)
        return memory.as_strided(shape, strides)

    try:
        with _torch.without_modes(), modes.mode(grad=False), _torch.below_autograd():
            args, kwargs = map_leaves(zeros, arguments.tree)
            return Outcome(tuple(None if result is None else result.stride() for result in leaves(op(*args, **kwargs))))
    except RuntimeError as error:
        return Outcome(error=str(error))
