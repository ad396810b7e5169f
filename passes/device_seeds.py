"""Has torch draw the seeds of `fast_random` on the device, so that each replay of a CUDA graph draws new ones."""

from __future__ import annotations

from dataclasses import replace

from jitcore.ir import prims
from jitcore.ir.trace import Renaming, Trace


def device_seeds(trace: Trace) -> Trace:
    """Return the trace with each seed on the host replaced by a tensor of one element on the device."""
    renaming, nodes = Renaming(), []
    for node in trace.nodes:
        if node.op is prims.SEED:
            renaming.add(node.result, replace(node.result, device=node.args[0], shape=(1,), strides=(1,)))
            node = replace(node, op=prims.DEVICE_SEED)
        nodes.append(renaming.node(node))
    return trace.derive("device seeds", nodes, renaming)
