"""Moves the seeds and offsets of kernels to the device, so that each replay of a CUDA graph draws new numbers.

Torch draws a seed of `fast_random` inside the graph. An offset for eager's numbers has to be reserved before the
replay. So each reservation moves up as far as the last draw that torch makes, and those that meet there become one.
One library call then computes all their offsets. A kernel that added its own share would differ from layer to layer.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from jitcore.fake_tracing.tracer import library_op
from jitcore.ir import prims, traits
from jitcore.ir.sizes import Size
from jitcore.ir.trace import Node, Renaming, Trace
from jitcore.ir.values import Proxy

_ADD_EACH = library_op(torch.ops.aten._foreach_add.ScalarList)


def _add_offset(nodes: list[Node], position: int, first: Proxy, taken: Size, offset: Proxy) -> None:
    """Have the node at `position` also compute `offset` as `first + taken`, and insert that node if it is missing."""
    if position == len(nodes) or nodes[position].op is not _ADD_EACH:
        nodes.insert(position, Node(_ADD_EACH, ([], []), {}, [], (), nodes[position - 1].location))
    (firsts, shares), offsets = nodes[position].args, nodes[position].result
    nodes[position] = replace(nodes[position], args=([*firsts, first], [*shares, taken]), result=[*offsets, offset])


def device_seeds(trace: Trace) -> Trace:
    """Return the trace with each seed and offset on the host replaced by a tensor of one element on the device."""
    renaming, nodes = Renaming(), list[Node]()
    start = 0  # the position after torch's last draw
    for node in trace.nodes:
        if node.op not in (prims.SEED, prims.RESERVE):
            nodes.append(renaming.node(node))
            start = len(nodes) if traits.may_draw_in_fragment(node) else start
            continue
        moved = [replace(out, device=node.args[0], shape=(1,), strides=(1,)) for out in node.outputs]
        earlier = nodes[start] if start < len(nodes) else None
        if node.op is prims.SEED:
            nodes.append(replace(node, op=prims.DEVICE_SEED, result=moved[0]))
            start = len(nodes)
        elif earlier and earlier.op is prims.DEVICE_RESERVE and earlier.args[0] == node.args[0]:
            (device, taken), (moved[0], offset) = earlier.args, earlier.outputs
            nodes[start] = replace(earlier, args=(device, taken + node.args[1]))
            _add_offset(nodes, start + 1, offset, taken, moved[1])
        else:
            nodes.insert(start, replace(node, op=prims.DEVICE_RESERVE, result=tuple(moved)))
        for old, new in zip(node.outputs, moved):
            renaming.add(old, new)
    return trace.derive("device seeds", nodes, renaming)
