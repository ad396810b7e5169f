"""Hands ops to the executors that claim them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jitcore import user_ops
from jitcore.executors.claimed import Claimed, ClaimedBySize, SiteFor
from jitcore.executors.offers import Offers
from jitcore.executors.selection import Selection
from jitcore.ir.trace import Kind, Node, Op, Renaming, Trace, symbols_in
from jitcore.ir.values import Proxy
from jitcore.lowering.claims import MARKER
from jitcore.passes.dead_code import dead_code


def _call(
    trace: Trace, node: Node, site_for: SiteFor, inputs: Sequence[Proxy], numbers: Sequence[Any], ordered: bool
) -> Node:
    if symbols := symbols_in((), (inputs, node.outputs, numbers)):
        claimed: Claimed = ClaimedBySize(site_for, inputs, node.outputs, numbers)
    else:
        claimed = Claimed(site_for(inputs, numbers), inputs, node.outputs)
    name = trace.names.fresh(f"{claimed.executor}_{claimed.site.label.removeprefix('the ')}")
    op = Op(name, claimed, Kind.LIBRARY, ordered)
    return replace(node, op=op, args=(*inputs, *symbols), kwargs={}, result=node.outputs, unverified=False)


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


def claim_calls(trace: Trace, sites: Sequence[SiteFor]) -> Trace:
    """For the program's own calls, which lowering has marked."""
    written = trace.written()
    sharing = Counter(value.storage for value in (*trace.inputs, *(o for node in trace.nodes for o in node.outputs)))
    renaming, nodes = Renaming(), list[Node]()
    for node in map(renaming.node, trace.nodes):
        if node.op.name == MARKER:
            inputs, replaced, site, numbers = node.args
            node = _call(trace, node, sites[site], inputs, numbers, _release(nodes, inputs, replaced))
            # Where torch's derivative reads the result, the executor's serves.
            for old, new in () if trace.boxed else zip(replaced, node.outputs):
                if old.layout == new.layout and sharing[old.storage] == 1 and new.storage not in written:
                    renaming.add(old, new)
        nodes.append(node)
    return replace(dead_code(trace.derive("", nodes, renaming)), stage="claim calls")


def claim_ops(trace: Trace, executors: Selection) -> Trace:
    """For ATen and custom ops, wherever they came from."""

    def claimed(node: Node) -> Node:
        claims = executors.claims(node.op.fn, lowered=True)
        if not claims or not (offers := Offers(node, claims)).claims:
            return node
        if user_ops.draws(node.op.fn, node.args, node.kwargs):
            offers.refuse("the op draws random numbers")
            return node
        ordered = node.op.ordered and not node.op.random
        return _call(trace, node, offers.forward, offers.tensors, offers.changing, ordered)

    return trace.derive("claim ops", [*map(claimed, trace.nodes)])
