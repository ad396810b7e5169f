"""Estimates the instructions that primitives take on a GPU, for the choice between computing and loading."""

from __future__ import annotations

from typing import Any

from jitcore.ir import prims, traits
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Kind, Node, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy

_COSTLY = dict.fromkeys(set(prims.TRANSCENDENTAL) - {"rsqrt"}, 16) | {"div": 10, "sqrt": 10, "logistic2": 8}
_FREE = ("copy", "full", "cast")
_PHILOX_CALL = 56
# An H100 issues about 10 instructions for each byte that it moves. About half of a kernel's are taken to run while it
# waits for memory anyway.
_INSTRUCTIONS_FOR_A_BYTE = 20
_PRODUCTS_FOR_A_BYTE = 32  # between the rates for float32 and for half types


def of_primitive(name: str, pattern: Any) -> int:
    """Return the instructions of a costly primitive, and 0 for any other. `pattern` is that of `uniform`."""
    if name == "uniform":
        threads, vector, words = pattern
        return _PHILOX_CALL // (words if threads == 1 else min(vector, words))  # neighbours share a call
    return _COSTLY.get(name, 0)


def costly_instructions(node: Node) -> int:
    """Return about how many instructions a primitive takes for each element, or 0 if it takes only one or two."""
    name = prims.short_name(node.op)
    return of_primitive(name, node.args[4] if name == "uniform" else None) if node.op.kind is Kind.POINTWISE else 0


def recomputing_cost(node: Node) -> int:
    """Return the time that computing a node again adds to a kernel, as the bytes that could move in that time."""
    if node.op.kind is Kind.POINTWISE:
        instructions = 0 if prims.short_name(node.op) in _FREE else costly_instructions(node) or 1
        return hint(node.result.numel) * instructions // _INSTRUCTIONS_FOR_A_BYTE
    if is_view(node) or traits.has(node, Trait.ALLOCATES_ONLY):
        return 0
    moved = sum(value.nbytes for value in (*node.inputs, *node.outputs, *node.writes))
    return moved + _products(node) // _PRODUCTS_FOR_A_BYTE


def _products(node: Node) -> int:
    """Return about how many multiplications a matmul, a convolution or attention takes, and 0 for any other op."""
    if not node.outputs or not traits.has(node, Trait.MATMUL | Trait.CONVOLUTION | Trait.ATTENTION):
        return 0
    results, (first, second, *_) = hint(node.outputs[0].numel), [arg for arg in node.args if isinstance(arg, Proxy)]
    if traits.has(node, Trait.MATMUL):
        return results * hint(node.args[-1].shape[-2])
    if traits.has(node, Trait.CONVOLUTION):
        return results * hint(second.numel) // hint(second.shape[0])
    return 2 * hint(first.numel) * hint(second.shape[-2])
