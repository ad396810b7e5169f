"""Removes the nodes whose results are unused and whose effects nothing can observe."""

from __future__ import annotations

from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy


def dead_code(trace: Trace) -> Trace:
    """Return the trace with only the nodes that are ordered, or whose results or writes are needed."""
    live = set(trace.results)
    # A write is needed if the caller can see its storage, or if a later node reads that storage.
    read = {value.storage for value in (*trace.inputs, *live) if isinstance(value, Proxy)}
    kept, has_writes = [], any(node.writes for node in trace.nodes)
    for node in reversed(trace.nodes):
        if node.op.ordered or not live.isdisjoint(node.outputs) or any(p.storage in read for p in node.writes):
            kept.append(node)
            live.update(node.inputs)
            if has_writes:
                read.update(value.storage for value in node.inputs if isinstance(value, Proxy))
    return trace.derive("dead code", kept[::-1])
