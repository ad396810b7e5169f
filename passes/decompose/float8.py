"""Says which ops on float8 tensors kernels can run. They only convert and move such tensors, as eager mostly does."""

from __future__ import annotations

from jitcore.ir import prims, traits
from jitcore.ir.trace import Node

_MOVES = ("_to_copy", "clone", "copy_")


def is_left_to_torch(node: Node, in_triton: bool) -> bool:
    """Return whether an op other than a view has a float8 tensor that no kernel can handle."""
    has_float8 = any(tensor.dtype in prims.FLOAT8 for tensor in (*node.inputs, *node.outputs))
    return has_float8 and not (in_triton and traits.name(node) in _MOVES)
