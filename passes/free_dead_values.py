"""Drops each tensor after its last use."""

from __future__ import annotations

from dataclasses import replace

from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy


def free_dead_values(trace: Trace) -> Trace:
    # Unless they come boxed, the caller holds the inputs anyway.
    needed = {*trace.results, *(() if trace.boxed else trace.inputs)}
    nodes = []
    for node in reversed(trace.nodes):
        dying = tuple(v for v in (*node.inputs, *node.outputs) if v not in needed and isinstance(v, Proxy))
        needed.update(dying)
        nodes.append(replace(node, frees=dying))
    return trace.derive("free dead values", nodes[::-1])
