"""Checks a library op's real layout before a kernel, a view or the caller relies on what its fake kernel said."""

from __future__ import annotations

from dataclasses import replace

from jitcore.ir.checks import CONFORM
from jitcore.ir.trace import Kind, Node, Renaming, Trace, is_view


def conform_layouts(trace: Trace, *, results: bool) -> Trace:
    """With `results`, the layouts of the trace's results are relied on too."""
    relied = {value.storage for value in trace.results} if results else set()
    for node in trace.nodes:
        if node.op.kind is not Kind.LIBRARY or is_view(node):
            relied.update(value.storage for value in node.inputs)
    nodes: list[Node] = []
    for node in trace.nodes:
        doubtful = [out for out in node.outputs if out.storage in relied] if node.unverified else []
        unchecked = {out: replace(out, name=trace.names.fresh(f"{out.name}_raw")) for out in doubtful}
        nodes.append(replace(node, result=Renaming(unchecked.items())(node.result)) if doubtful else node)
        nodes += [
            Node(CONFORM, (raw, out.dtype, *out.layout), {}, out, (), node.location) for out, raw in unchecked.items()
        ]
    return trace.derive("conform layouts", nodes)
