"""Gives the partition a narrow value to save, where it would otherwise save the same value widened.

A language model returns its logits in a half type, and its loss begins by casting them to float32. The backward cannot
start from the logits themselves, because the caller may overwrite them. So the cast is made to read a copy, which only
the backward can see. If the partition does not save that copy, it is inlined and costs nothing.
"""

from __future__ import annotations

from dataclasses import replace

from jitcore.ir import layout, prims
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Proxy, storages_of


def private_copies(trace: Trace) -> Trace:
    """Return a forward with a `copy` before each cast that widens a returned tensor."""
    exposed = storages_of(trace.outputs) - storages_of((*trace.inputs, *trace.saved)) if trace.saved else set()
    nodes: list[Node] = []
    for node in trace.nodes:
        if (
            node.op is prims.OPS["cast"]
            and (x := node.args[0]).storage in exposed
            and x.dtype.itemsize < node.args[1].itemsize
        ):
            copy = Proxy(
                trace.names.fresh(f"{x.name}_copy"), x.dtype, x.device, x.shape, layout.preserved_strides(*x.layout)
            )
            nodes.append(replace(node, op=prims.OPS["copy"], args=(x, x.shape), result=copy))
            node = replace(node, args=(copy, node.args[1]))
        nodes.append(node)
    return trace.derive("private copies", nodes)
