"""The forward/backward split: a minimum cut decides which values are saved and which the backward recomputes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import networkx as nx

from jitcore.ir import prims
from jitcore.ir.trace import Kind, Node, Trace, free_values, is_view
from jitcore.ir.values import Proxy, Storage

# Holding an input that eager would not hold forbids the caller to overwrite it, so it has to save real traffic.
_HOLDING_PREMIUM = 1 << 20
_CHECKPOINT_FACTOR = 1 << 10


def recomputable(forward: Trace) -> dict[Proxy, Node]:
    """The values that the backward can compute again, with the same result and for little, and their nodes."""
    makers: dict[Proxy, Node] = {}
    overwritten: set[Storage] = set()
    for node in reversed(forward.nodes):
        overwritten.update(proxy.storage for proxy in node.writes)
        cheap = node.op.kind in (Kind.POINTWISE, Kind.VIEW) or (node.checkpointed and not node.op.ordered)
        stable = is_view(node) or overwritten.isdisjoint(value.storage for value in (*node.inputs, *node.outputs))
        if cheap and stable:
            makers.update(dict.fromkeys(node.outputs, node))
    return makers


def partition(
    forward: Trace, backward: Trace, materialised: Collection[Storage], volatile: Collection[Storage]
) -> Trace:
    """`forward` with the cheapest `saved` from which `backward`'s residuals follow.

    `materialised` storages are written by the forward anyway. `volatile` ones may be overwritten before the backward.
    """
    residuals = set(forward.saved)
    needed = [value for value in free_values(backward.nodes, backward.outputs) if value in residuals]
    held_by_eager = {value.storage for value in residuals}
    arguments = {value.storage for value in forward.inputs}
    returned = {value.storage for value in forward.outputs}
    # Recomputing what a library call reads would take a kernel of its own.
    library_reads = {v.storage for n in backward.nodes if n.op.kind not in prims.KINDS for v in n.inputs}
    makers = {
        value: node
        for value, node in recomputable(forward).items()
        if node.checkpointed or is_view(node) or value.storage not in library_reads or value.storage not in materialised
    }

    def cost(value: Proxy) -> int | None:
        extra = value.storage not in held_by_eager
        if (
            (value in makers and is_view(makers[value]))
            or (extra and value.storage in returned)
            or (extra and value.storage in volatile)
        ):
            return None
        size = value.nbytes * (1 if value.storage in materialised or value.storage in arguments else 2)
        if value in makers and makers[value].checkpointed:
            size *= _CHECKPOINT_FACTOR
        return 1 + size + _HOLDING_PREMIUM * (extra and value.storage in arguments)

    graph = nx.DiGraph()
    values = _ancestors(needed, makers)
    number = {value: 2 * index for index, value in enumerate(values)}  # a value's entry; its exit is one more
    for value, entry in number.items():
        graph.add_edge(entry, entry + 1, **({} if (price := cost(value)) is None else {"capacity": price}))
        graph.add_edges_from(
            [(number[v] + 1, entry) for v in makers[value].inputs] if value in makers else [(-1, entry)]
        )
    graph.add_edges_from((number[value] + 1, -2) for value in needed)
    saved = [value for value in values if value not in makers]
    if saved and len(saved) < len(values):
        _, (before, _) = nx.minimum_cut(graph, -1, -2, flow_func=nx.flow.boykov_kolmogorov)
        saved = [value for value, entry in number.items() if entry in before and entry + 1 not in before]
    return replace(forward, stage="cut", saved=tuple(saved))


def _ancestors(values: Iterable[Proxy], makers: dict[Proxy, Node]) -> list[Proxy]:
    found = dict.fromkeys(values)
    pending = list(found)
    while pending:
        node = makers.get(pending.pop())
        fresh = [value for value in node.inputs if value not in found] if node else []
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)


def recompute(backward: Trace, forward: Trace, saved: Collection[Proxy], cotangents: tuple[Proxy, ...]) -> Trace | None:
    """`backward` as a function of saved values and cotangents, or None if those do not suffice.

    Each value is recomputed just before its first use.
    """
    makers = recomputable(forward)
    available: set[Any] = {*saved, *cotangents}
    nodes: list[Node] = []

    def provide(wanted: Iterable[Proxy]) -> bool:
        stack = list(wanted)[::-1]
        while stack:
            if stack[-1] in available:
                stack.pop()
            elif (node := makers.get(stack[-1])) is None:
                return False
            elif missing := [value for value in node.inputs if value not in available]:
                stack += missing[::-1]
            else:  # a sibling result that was saved keeps its one definition
                result = (
                    tuple(None if out in available else out for out in node.result)
                    if isinstance(node.result, (tuple, list))
                    else node.result
                )
                nodes.append(replace(node, result=result))
                available.update(node.outputs)
        return True

    for node in backward.nodes:
        if not provide(node.inputs):
            return None
        nodes.append(node)
        available.update(node.outputs)
    if not provide(backward.results):
        return None
    held = tuple(value for value in free_values(nodes, backward.outputs) if value not in cotangents)
    return replace(backward, stage="cut", inputs=(*held, *cotangents), nodes=nodes)
