"""Removes each node that repeats an earlier one, unless the program could notice that two results have become one."""

from __future__ import annotations

from collections import Counter
from typing import Any

from jitcore.ir.printer import literal
from jitcore.ir.trace import Node, Renaming, Trace, is_view
from jitcore.ir.values import Proxy, Storage, map_leaves


def _key(node: Node, writes: Counter[Storage]) -> Any:
    """Return a key that is equal for nodes that compute the same. `writes` counts the writes to each storage so far."""

    def identify(leaf: Any) -> Any:
        if isinstance(leaf, Proxy):
            return id(leaf), writes[leaf.storage]
        return literal(leaf) or id(leaf)  # by source text, since 1 == 1.0 and 0.0 == -0.0

    return node.op, repr(map_leaves(identify, (node.args, node.kwargs))), tuple(out.layout for out in node.outputs)


def common_subexpressions(trace: Trace) -> Trace:
    """Return the trace without repeated nodes. Their users read the results of the first such node."""
    written = trace.written()
    returned = {value.storage for value in trace.outputs if value is not None}
    saved = {value.storage for value in trace.saved}
    renaming, nodes = Renaming(), []
    first: dict[Any, Node] = {}
    writes: Counter[Storage] = Counter()

    def can_replace(node: Node, earlier: Node) -> bool:
        if is_view(node):  # a view that is returned has to stay a distinct object
            return not any(out in node.outputs for out in renaming(trace.outputs))
        ours, theirs = ({out.storage for out in n.outputs} for n in (node, earlier))
        # A write to one of the two would change the other. The caller too may write to whatever is returned.
        return not (ours | theirs) & written and not ours & returned and not (ours & saved and theirs & returned)

    for original in trace.nodes:
        node = renaming.node(original)
        writes.update(proxy.storage for proxy in node.writes)
        earlier = node if node.op.ordered or node.writes else first.setdefault(_key(node, writes), node)
        if earlier is not node and can_replace(node, earlier):
            for old, new in zip(original.outputs, earlier.outputs):
                renaming.add(old, new)
        else:
            nodes.append(node)
    return trace.derive("common subexpressions", nodes, renaming)
