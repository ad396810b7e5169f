"""Marks the matrix products that an executor runs itself, because they are too small to pay for a call of the library.

A marked node is still the ATen op. Its op gets a `Product` as its description, from which the link step makes a launch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from jitcore.ir import layout
from jitcore.ir.trace import Node, Trace, symbols_in
from jitcore.ir.values import Proxy
from jitcore.kernel.product import Product, Strides

# The last two arguments of each of these ops are the matrices that it multiplies.
_PRODUCTS = ("aten.mm.default", "aten.addmm.default", "aten.bmm.default")


def _is_plain(tensor: Proxy, result: Proxy) -> bool:
    """Return whether a tensor has float32 elements, which lie in memory as they are, on the device of the result."""
    return tensor.dtype is torch.float32 and tensor.device == result.device and tensor.numel != 0 and not tensor.lazy


def _strides(matrix: Proxy) -> Strides:
    return Strides(*(0, *matrix.strides)[-3:])  # type: ignore[arg-type]


def _describe(node: Node) -> Product | None:
    """Return the Product that a node computes, or None if no Product can describe it."""
    if node.op.name not in _PRODUCTS or node.kwargs or symbols_in([node], node.inputs):
        return None
    *biases, left, right = node.args
    result = node.result
    if not all(_is_plain(tensor, result) for tensor in (*node.args, result)):
        return None
    if not layout.equivalent(result.shape, result.strides, layout.contiguous_strides(result.shape)):
        return None
    batches, rows, columns = (1, *result.shape)[-3:]
    bias_row = None
    for bias in biases:
        bias_row, bias_column = (0, 0, *(stride * (size != 1) for size, stride in zip(*bias.layout)))[-2:]
        if bias_column != 1 and columns != 1:
            return None
    return Product(batches, rows, columns, left.shape[-1], _strides(left), _strides(right), bias_row)


def announce_products(trace: Trace, expect: Callable[[Product, torch.device], None]) -> None:
    """Pass `expect` each distinct product of a trace, so that an executor can get ready while other passes run."""
    found = {(_describe(node), node.result.device) for node in trace.nodes if node.op.name in _PRODUCTS}
    for product, device in found:
        if product:
            expect(product, device)


def small_products(trace: Trace, *, multiplies: Callable[[Product, torch.device], bool]) -> Trace:
    """Return the trace with a description on each product for which `multiplies` is true."""

    def mark(node: Node) -> Node:
        if (product := _describe(node)) and multiplies(product, node.result.device):
            return node.replace(op=replace(node.op, description=product))
        return node

    return trace.derive("small products", [*map(mark, trace.nodes)])
