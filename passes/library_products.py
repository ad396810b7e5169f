"""Turns the matrix products of a kernel's region back into calls of torch's library.

Only the device can tell whether our kernel for a product is faster than the library's. The link step fuses what this
pass leaves, so that the two can be timed against each other.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from jitcore.fake_tracing.tracer import library_op
from jitcore.ir.trace import Kind, Node, Trace

# By the rank of the matrices, and by whether there is a bias.
_NAMES = {(2, False): "mm", (2, True): "addmm", (3, False): "bmm", (3, True): "baddbmm"}


def _library_call(node: Node) -> Node:
    left, right, bias = node.args
    name = _NAMES[left.ndim, bias is not None]
    op = library_op(getattr(torch.ops.aten, name).default)
    return replace(node, op=op, args=(left, right) if bias is None else (bias, left, right))


def library_products(region: Trace) -> Trace:
    """Return a region with an ATen op in place of each primitive `matmul`."""
    nodes = [_library_call(node) if node.op.kind is Kind.PRODUCT else replace(node) for node in region.nodes]
    return region.derive("library products", nodes)
