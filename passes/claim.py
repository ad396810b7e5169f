"""Replaces ops with calls of the users' executors that claim them.

An executor may claim a function that the program calls, or an op of the lowered trace. A claimed function is lowered
like any other, so that its layouts and its derivative are torch's, and a marker op follows the ops that it lowered to.
`claim_calls` turns each marker into a call of the executor, and `claim_ops` replaces single ops.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jitcore.ir.trace import Kind, Node, Op, Renaming, Trace
from jitcore.ir.values import Proxy
from jitcore.passes.dead_code import dead_code

# The op that lowering leaves after each claimed call. See `jitcore/compiler/claims.py`.
MARKER = "torch.ops.jitcore.claimed.default"


class ClaimedCall(NamedTuple):
    """The function that runs a claimed op, a hint for its name in the trace, and the arguments that it takes."""

    fn: Callable[..., Any]
    label: str
    args: tuple[Any, ...]


def _as_node(trace: Trace, node: Node, call: ClaimedCall, *, ordered: bool) -> Node:
    """Return a node that defines the outputs of `node` by making the claimed call."""
    op = Op(trace.names.fresh(call.label), call.fn, Kind.LIBRARY, ordered)
    return replace(node, op=op, args=call.args, kwargs={}, result=node.outputs, unverified=False)


def _drop_ordering(nodes: list[Node], inputs: Sequence[Proxy], replaced: Sequence[Proxy]) -> bool:
    """Clear `ordered` on the nodes that compute `replaced` from `inputs`, so that `dead_code` can remove them.

    `nodes` is changed in place. Return whether one of them could raise or had an effect other than drawing random
    numbers, in which case the call that takes their place has to be ordered.
    """
    ordered = False
    outside = {proxy.storage for proxy in inputs}
    pending = {proxy for proxy in replaced if proxy.storage not in outside}
    for index in reversed(range(len(nodes))):
        if not pending:
            break
        if not pending.isdisjoint((node := nodes[index]).outputs):
            pending.difference_update(node.outputs)
            pending.update(value for value in node.inputs if value.storage not in outside)
            if node.op.ordered:
                ordered |= not node.op.random
                nodes[index] = replace(node, op=replace(node.op, ordered=False, random=False))
    return ordered


def claim_calls(trace: Trace, call_for: Callable[[Node], ClaimedCall]) -> Trace:
    """Replace each marker, which follows one of the program's own calls, with the call that `call_for` gives."""
    written = trace.written()
    alias_counts = Counter(
        value.storage for value in (*trace.inputs, *(o for node in trace.nodes for o in node.outputs))
    )
    renaming, nodes = Renaming(), list[Node]()
    for node in map(renaming.node, trace.nodes):
        if node.op.name == MARKER:
            inputs, replaced = node.args[:2]
            node = _as_node(trace, node, call_for(node), ordered=_drop_ordering(nodes, inputs, replaced))
            # If torch's derivative saves the original result, the forward can save the executor's result instead.
            for old, new in () if trace.boxed else zip(replaced, node.outputs):
                if old.layout == new.layout and alias_counts[old.storage] == 1 and new.storage not in written:
                    renaming.add(old, new)
        nodes.append(node)
    return replace(dead_code(trace.derive("", nodes, renaming)), stage="claim calls")


def claim_ops(trace: Trace, offer: Callable[[Node], ClaimedCall | None]) -> Trace:
    """Replace each ATen or custom op for which `offer` returns a call, wherever the op came from."""

    def claimed(node: Node) -> Node:
        call = offer(node)
        return node if call is None else _as_node(trace, node, call, ordered=node.op.ordered and not node.op.random)

    return trace.derive("claim ops", [*map(claimed, trace.nodes)])
