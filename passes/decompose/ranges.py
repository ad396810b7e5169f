"""Finds bounds on integers that are made from ranges, so that an index such as `arange(n) + 2` needs no check."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch

from jitcore.ir import layout, prims
from jitcore.ir.sizes import Size, Sym, below
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy, Storage

_LIMIT = 1 << 40  # far from where an int64 would wrap around


class Ranges:
    """The lowest and the highest value of each such tensor. Those on the `written` storages have none."""

    def __init__(self, written: Collection[Storage]) -> None:
        self._written = written
        self._bounds: dict[Storage, tuple[Size, Size]] = {}

    def note(self, nodes: Iterable[Node]) -> None:
        """Find the bounds of the results of some more primitives. A view has those of its storage."""
        for node in nodes:
            for written in node.writes:  # a rule may write to a copy of its own
                self._bounds.pop(written.storage, None)
            out = node.result
            is_stable = isinstance(out, Proxy) and out.dtype is torch.int64 and out.storage not in self._written
            if is_stable and (bounds := self._of_result(node)):
                self._bounds[out.storage] = bounds

    def _of_result(self, node: Node) -> tuple[Size, Size] | None:
        if node.op is prims.OPS["iota"]:
            return 0, layout.span(*node.args[:2]) - 1
        if node.op not in (prims.OPS["copy"], prims.OPS["add"]) or not isinstance(node.args[0], Proxy):
            return None
        bounds, shift = self._bounds.get(node.args[0].storage), node.args[1] if node.op is prims.OPS["add"] else 0
        is_size = type(shift) is Sym or (type(shift) is int and abs(shift) < _LIMIT)
        return (bounds[0] + shift, bounds[1] + shift) if bounds and is_size else None

    def is_within(self, index: Proxy, size: Size) -> bool:
        """Return whether every element of a tensor is known to lie in `range(size)`."""
        bounds = self._bounds.get(index.storage) if index.dtype is torch.int64 else None
        return bounds is not None and below(-1, bounds[0]) and below(bounds[1], size)
