"""Moves the floats that change between calls to the device, so that one CUDA graph serves for all their values.

A graph bakes in the numbers that its kernels take. A learning rate, or what Adam makes of its step count, would need a
new graph in every step. So all such numbers are copied to the device in one tensor, which kernels read.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from jitcore.ir import prims
from jitcore.ir.sizes import Expression, hint
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy
from jitcore.kernel import graph

_Place = tuple[torch.device, torch.dtype]


def _place(node: Node) -> _Place | None:
    """Return the device and dtype in which a primitive takes its numbers, if a tensor can stand in for them."""
    if node.op.kind is not Kind.POINTWISE or prims.short_name(node.op) in ("uniform", "iota", "embed", "in_range"):
        return None
    is_fill = prims.short_name(node.op) == "full"
    dtypes = {value.dtype for value in (*node.inputs, *node.outputs)} - {torch.bool}
    if dtypes not in ({torch.float32}, {torch.float64}) or not (node.inputs or is_fill):
        return None
    return (node.result.device, dtypes.pop()) if graph.is_supported(node.result.device) else None


def _is_changing_float(argument: object) -> bool:
    return isinstance(argument, Expression) and type(hint(argument)) is float


def device_numbers(trace: Trace) -> Trace:
    """Return the trace with a tensor of one element in place of each changing float that a primitive computes with."""
    wanted: dict[_Place, dict[str, Expression]] = {}
    for node in trace.nodes:
        if any(map(_is_changing_float, node.args)) and (place := _place(node)):
            wanted.setdefault(place, {}).update((repr(arg), arg) for arg in node.args if _is_changing_float(arg))
    copies, views, elements = [], [], {}
    for (device, dtype), numbers in wanted.items():
        whole = Proxy(trace.names.fresh("numbers"), dtype, device, (len(numbers),), (1,))
        copies.append(Node(prims.DEVICE_NUMBERS, ([*numbers.values()], dtype, device), {}, whole))
        for position, text in enumerate(numbers):
            element = replace(whole, name=trace.names.fresh(), shape=(), strides=(), offset=position)
            views.append(Node(prims.OPS["strided"], (whole, (), (), position), {}, element))
            elements[(device, dtype), text] = element

    def on_device(node: Node) -> Node:
        if not any(map(_is_changing_float, node.args)) or not (place := _place(node)):
            return node
        args = tuple(elements[place, repr(arg)] if _is_changing_float(arg) else arg for arg in node.args)
        if prims.short_name(node.op) == "full":
            return replace(node, op=prims.OPS["copy"], args=(args[1], args[0]))
        return replace(node, args=args)

    return trace.derive("device numbers", [*copies, *views, *map(on_device, trace.nodes)])
