"""Places the small temporaries that only C++ code touches in one block of memory, the *arena*, which a call allocates.

The variable of such a temporary holds its address, and no tensor is made or freed. If the kernel that computes it goes
through its Launcher, the variable holds an ordinary tensor instead, so each reader has to take both.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from jitcore import _torch
from jitcore._torch.memory import empty_strided_cpu
from jitcore.executors.protocol import Convention
from jitcore.ir import layout
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy, storages_of

# The arena lives for the whole call. Above these sizes, memory matters more than the host's time.
_MAX_SLOT, _MAX_BYTES = 1 << 18, 1 << 21
_MIN_TEMPORARIES = 3  # for fewer, the arena's own allocation costs as much as it saves
_ALIGNMENT = 64  # that of torch's allocator
_ITEM = vars(_torch.TensorBase)["item"]
# The types of ctypes whose `value` is what `item` returns.
C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int64: ctypes.c_int64,
}


class Arena(NamedTuple):
    """The size of a trace's arena, and the offset in it of each result that it holds. Both are in bytes."""

    nbytes: int
    offsets: dict[Proxy, int]


def is_item(node: Node) -> bool:
    """Return whether a node reads the only element of a tensor, in a way that ctypes can do at its address."""
    tensor = node.args[0] if node.op.fn is _ITEM and node.outputs else None
    return type(tensor) is Proxy and tensor.numel == 1 and tensor.dtype in C_TYPES


def _slot_size(value: Proxy) -> int:
    return -(-hint(layout.span(*value.layout)) * value.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _candidates(
    trace: Trace, convention_of: Callable[[Node], Convention | None], unmade: Collection[Proxy]
) -> dict[Proxy, int]:
    """Return the size of the slot for each small result that never has to be a tensor."""
    found: dict[Proxy, int] = {}
    needed = storages_of((*trace.inputs, *trace.results))
    for node in trace.nodes:
        convention = convention_of(node)
        if convention and convention.takes_tensors:
            # A Launcher is given copies of what is in the arena, so a write to one would be lost.
            needed |= storages_of(node.inputs if convention.by_value else node.writes)
            fixed = (out for out in node.outputs if out.is_fixed)
            found |= {out: size for out in fixed if (size := _slot_size(out)) <= _MAX_SLOT}
        elif not (is_item(node) or (node.op.kind is Kind.VIEW and node.result in unmade)):
            needed |= storages_of((*node.inputs, *node.outputs))
    return {out: size for out, size in found.items() if out.storage not in needed}


def plan(trace: Trace, convention_of: Callable[[Node], Convention | None], unmade: Collection[Proxy]) -> Arena:
    """Lay out a trace's arena. A temporary takes the slot that was freed last among those of its size.

    `convention_of` says how linked code launches a node. For the views in `unmade`, it only copies the base's variable.
    """
    sizes = _candidates(trace, convention_of, unmade)
    last_use = {storage: node for node in trace.nodes for storage in storages_of((*node.inputs, *node.outputs))}
    offsets: dict[Proxy, int] = {}
    free: dict[int, list[int]] = defaultdict(list)  # the offsets of the free slots, by their size
    dying: dict[Node, list[Proxy]] = defaultdict(list)
    end = 0
    for node in trace.nodes:
        for out in filter(sizes.__contains__, node.outputs):
            if free[size := sizes[out]]:
                offsets[out] = free[size].pop()
            elif end + size <= _MAX_BYTES:
                offsets[out], end = end, end + size
            else:
                continue
            dying[last_use[out.storage]].append(out)
        for value in dying.pop(node, ()):
            free[sizes[value]].append(offsets[value])
    return Arena(end, offsets) if len(offsets) >= _MIN_TEMPORARIES else Arena(0, {})


def allocate(nbytes: int) -> tuple[torch.Tensor, int]:
    """Return a tensor that owns a new arena, and its address."""
    memory = empty_strided_cpu((nbytes,), (1,), torch.uint8)
    return memory, memory.data_ptr()


def as_tensor(held: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return the tensor that a temporary's variable holds, or if that is an address, a copy of what lies there."""
    if type(held) is not int:
        return held
    tensor = empty_strided_cpu(shape, strides, dtype)
    ctypes.memmove(tensor.data_ptr(), held, tensor.untyped_storage().nbytes())
    return tensor
