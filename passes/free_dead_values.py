"""Marks the last use of each tensor, so that the generated code deletes it there and its memory is freed early."""

from __future__ import annotations

from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy


def free_dead_values(trace: Trace) -> Trace:
    """Return the trace with `Node.frees` set to the tensors that each node is the last to use."""
    # Deleting an input frees nothing while the caller holds it, which it does unless the trace is boxed.
    needed = {*trace.results, *(() if trace.boxed else trace.inputs)}
    nodes = []
    for node in reversed(trace.nodes):
        dying = tuple(v for v in (*node.inputs, *node.outputs) if v not in needed and isinstance(v, Proxy))
        needed.update(dying)
        nodes.append(node.replace(frees=dying))
    return trace.derive("free dead values", nodes[::-1])
