"""Removes each node that repeats an earlier one, unless the program could notice that two results have become one."""

from __future__ import annotations

from collections import Counter
from typing import Any

from jitcore.ir.printer import literal
from jitcore.ir.trace import Node, Renaming, Trace, is_view
from jitcore.ir.values import Proxy, Storage, map_leaves


def _arguments(node: Node) -> str:
    """Return a text that is equal for equal arguments. Constants go by their source, since 1 == 1.0 and 0.0 == -0.0."""

    def identify(leaf: Any) -> Any:
        return id(leaf) if isinstance(leaf, Proxy) else literal(leaf) or id(leaf)

    return repr(map_leaves(identify, (node.args, node.kwargs)))


class _FirstCalls:
    """The first node for each computation. Constants are compared only among the few nodes with the same operands."""

    def __init__(self) -> None:
        self._by_operands: dict[Any, Node] = {}
        self._by_arguments: dict[Node, dict[str, Node]] = {}  # for a node in `_by_operands`, all with its operands

    def find(self, node: Node, writes: Counter[Storage]) -> Node:
        """Return the first node that computes what `node` does. `writes` counts the writes to each storage so far."""
        versions = [writes.get(value.storage) for value in node.inputs if isinstance(value, Proxy)]
        operands = node.op, node.inputs, *versions, *[out.layout for out in node.outputs]
        if (first := self._by_operands.setdefault(operands, node)) is node:
            return node
        if first not in self._by_arguments:
            self._by_arguments[first] = {_arguments(first): first}
        return self._by_arguments[first].setdefault(_arguments(node), node)


def common_subexpressions(trace: Trace) -> Trace:
    """Return the trace without repeated nodes. Their users read the results of the first such node."""
    written = trace.written()
    returned = {value.storage for value in trace.outputs if value is not None}
    saved = {value.storage for value in trace.saved}
    renaming, nodes = Renaming(), []
    first = _FirstCalls()
    writes: Counter[Storage] = Counter()

    def can_replace(node: Node, earlier: Node) -> bool:
        if is_view(node):  # a view that is returned has to stay a distinct object
            return not any(out in node.outputs for out in renaming(trace.outputs))
        ours, theirs = ({out.storage for out in n.outputs} for n in (node, earlier))
        # A write to one of the two would change the other. The caller too may write to whatever is returned.
        return not (ours | theirs) & written and not ours & returned and not (ours & saved and theirs & returned)

    for original in trace.nodes:
        node = renaming.node(original)
        for proxy in node.writes:
            writes[proxy.storage] += 1
        earlier = node if node.op.ordered or node.writes else first.find(node, writes)
        if earlier is not node and can_replace(node, earlier):
            for old, new in zip(original.outputs, earlier.outputs):
                renaming.add(old, new)
        else:
            nodes.append(node)
    return trace.derive("common subexpressions", nodes, renaming)
