"""Hands ops to the executors that claim them."""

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
    op = Op(trace.names.fresh(call.label), call.fn, Kind.LIBRARY, ordered)
    return replace(node, op=op, args=call.args, kwargs={}, result=node.outputs, unverified=False)


def _release(nodes: list[Node], inputs: Sequence[Proxy], replaced: Sequence[Proxy]) -> bool:
    """Let the ops between some inputs and results be dead code. True if one could raise or have an effect."""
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
    sharing = Counter(value.storage for value in (*trace.inputs, *(o for node in trace.nodes for o in node.outputs)))
    renaming, nodes = Renaming(), list[Node]()
    for node in map(renaming.node, trace.nodes):
        if node.op.name == MARKER:
            inputs, replaced = node.args[:2]
            node = _as_node(trace, node, call_for(node), ordered=_release(nodes, inputs, replaced))
            # Where torch's derivative reads the result, the executor's serves.
            for old, new in () if trace.boxed else zip(replaced, node.outputs):
                if old.layout == new.layout and sharing[old.storage] == 1 and new.storage not in written:
                    renaming.add(old, new)
        nodes.append(node)
    return replace(dead_code(trace.derive("", nodes, renaming)), stage="claim calls")


def claim_ops(trace: Trace, offer: Callable[[Node], ClaimedCall | None]) -> Trace:
    """Replace each ATen or custom op for which `offer` returns a call, wherever the op came from."""

    def claimed(node: Node) -> Node:
        call = offer(node)
        return node if call is None else _as_node(trace, node, call, ordered=node.op.ordered and not node.op.random)

    return trace.derive("claim ops", [*map(claimed, trace.nodes)])
