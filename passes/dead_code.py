"""Removes nodes that nothing can observe."""

from __future__ import annotations

from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy


def dead_code(trace: Trace) -> Trace:
    live = set(trace.results)
    # A write counts if the caller sees its storage, or a later node reads it.
    read = {value.storage for value in (*trace.inputs, *live) if isinstance(value, Proxy)}
    kept = []
    for node in reversed(trace.nodes):
        if node.op.ordered or not live.isdisjoint(node.outputs) or any(p.storage in read for p in node.writes):
            kept.append(node)
            live.update(node.inputs)
            read.update(value.storage for value in node.inputs if isinstance(value, Proxy))
    return trace.derive("dead code", kept[::-1])
