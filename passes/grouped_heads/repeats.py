"""Finds the tensor that an operand repeats, however the program wrote the repetition.

`repeat_interleave`, and `expand` followed by `reshape` or `contiguous`, all lower to a `clone` of a view that has a
stride of 0. So the operand is a view of such a clone, and this file maps its layout back to the clone's source.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from jitcore.ir import layout, traits
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, below, divides
from jitcore.ir.trace import Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of


class Repeat(NamedTuple):
    """A view, from the first element of `source`, in which each run of `times` equal slices of an operand is one."""

    source: Proxy
    shape: Shape
    strides: Shape
    times: Size


class Repeats:
    """The copies in one trace that could be left out, if their only reader took their source instead."""

    def __init__(self, trace: Trace) -> None:
        self._position = {node: position for position, node in enumerate(trace.nodes)}
        self._clones: dict[Storage, Node] = {}
        self._readers: dict[Storage, set[Node]] = defaultdict(set)
        self._writes: dict[Storage, list[int]] = defaultdict(list)
        kept = storages_of(trace.results)
        for node, position in self._position.items():
            if traits.has(node, Trait.ATEN) and traits.name(node) == "clone" and node.result.storage not in kept:
                self._clones[node.result.storage] = node
            for storage in storages_of(node.inputs) if node.writes or not is_view(node) else ():
                self._readers[storage].add(node)
            for storage in storages_of(node.writes):
                self._writes[storage].append(position)

    def find(self, reader: Node, operand: Proxy, dim: int) -> Repeat | None:
        """Return what an operand of `reader` repeats along `dim`, or None if the operand has to be made anyway."""
        clone = self._clones.get(operand.storage)
        if clone is None or self._readers[operand.storage] != {reader} or not isinstance(clone.args[0], Proxy):
            return None
        source, copy = clone.args[0], clone.result
        start, end = self._position[clone], self._position[reader]
        if any(start < write <= end for write in (*self._writes[source.storage], *self._writes[copy.storage])):
            return None
        if source.lazy or operand.lazy or operand.dtype is not source.dtype or operand.offset != copy.offset:
            return None
        return None if layout.may_overlap(*operand.layout) else _repeat_along(dim, operand, copy, source)


def _repeat_along(dim: int, operand: Proxy, copy: Proxy, source: Proxy) -> Repeat | None:
    """Return the Repeat for an operand that is a view of `copy`, or None if no view of `source` has its slices."""
    # A stride of the copy identifies one of its dimensions, which has a size and a stride in the source.
    dims = {step: (size, stride) for step, size, stride in zip(copy.strides, *source.layout) if size != 1}
    times, stride = dims.get(operand.strides[dim], (1, 1))
    if stride != 0 or not divides(times, operand.shape[dim]):
        return None
    shape, steps = list(operand.shape), list(operand.strides)
    shape[dim], steps[dim] = shape[dim] // times, steps[dim] * times
    strides = [0 if size == 1 else _source_stride(dims, size, step) for size, step in zip(shape, steps)]
    known = [stride for stride in strides if stride is not None]
    if len(known) < len(strides):
        return None
    # Some libraries check the strides of single slices too, and accept the contiguous ones.
    usual = layout.contiguous_strides(tuple(shape))
    return Repeat(source, tuple(shape), tuple(u if n == 1 else s for n, s, u in zip(shape, known, usual)), times)


def _source_stride(dims: dict[Size, tuple[Size, Size]], size: Size, step: Size) -> Size | None:
    """Return the source's stride for `size` elements that lie `step` apart in the copy, or None if they have none."""
    if step not in dims:
        return None
    covered, stride = dims[step]
    while not below(size, covered + 1):  # they run on through the next dimension, which the source must join too
        outer, outer_stride = dims.get(step * covered, (1, None))
        if outer_stride != stride * covered:
            return None
        covered *= outer
    return stride
