"""Decides which values the forward saves for the backward, and which the backward recomputes.

The values that the backward reads are its residuals. Eager saves them all, but it is often cheaper to save an earlier
value and recompute the residuals from it inside a backward kernel. For `x.sin().cos()`, eager saves both `x` and
`x.sin()`, although `x` is enough. The cheapest set of values to save is a minimum cut of the forward's data flow,
between the values that cannot be recomputed and the residuals. It counts the bytes of each value that is saved, and the
instructions of each that is recomputed. `partition` finds that cut, and `recompute` rewrites the backward to start from
it. Both call their stage "cut".
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import networkx as nx

from jitcore.ir import prims
from jitcore.ir.trace import Kind, Node, Trace, free_values, is_view
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel.arithmetic import recomputing_cost

# Saving an input that eager would not save forbids the caller to overwrite it, so it has to spare this many bytes.
_HOLDING_PREMIUM = 1 << 20
# A value that the user has checkpointed costs this many times its bytes to save.
_CHECKPOINT_FACTOR = 1 << 10
_SOURCE, _SINK = -1, -2

Producers = dict[Proxy, Node]  # the values that may be recomputed, and the node that computes each
SavingCost = Callable[[Proxy], int | None]  # in bytes of traffic, or None for a value that must not be saved


def partition(
    forward: Trace, backward: Trace, materialised: Collection[Storage], overwritable: Collection[Storage]
) -> Trace:
    """Return `forward` with `saved` set to the cheapest values from which the residuals of `backward` can be computed.

    The `materialised` storages are those that the forward writes to memory anyway. The `overwritable` ones may be
    overwritten before the backward runs.
    """
    saved_by_eager = set(forward.saved)
    residuals = [value for value in free_values(backward.nodes, backward.outputs) if value in saved_by_eager]
    producers = _worth_recomputing(forward, backward, materialised)
    saved = _minimum_cut(residuals, producers, _saving_cost(forward, producers, materialised, overwritable))
    return replace(forward, stage="cut", saved=tuple(saved))


def _recomputable(forward: Trace) -> Producers:
    """Return the values that the backward can compute again with the same result, cheaply or at the user's request."""
    producers: Producers = {}
    overwritten: set[Storage] = set()
    for node in reversed(forward.nodes):
        overwritten.update(proxy.storage for proxy in node.writes)
        cheap = node.op.kind in (Kind.POINTWISE, Kind.VIEW) or (node.checkpointed and not node.op.ordered)
        stable = is_view(node) or overwritten.isdisjoint(value.storage for value in (*node.inputs, *node.outputs))
        if cheap and stable:
            producers.update(dict.fromkeys(node.outputs, node))
    return producers


def _worth_recomputing(forward: Trace, backward: Trace, materialised: Collection[Storage]) -> Producers:
    """Return the recomputable values, less those that are in memory anyway and that a backward library call reads.

    Recomputing one of those would take a kernel of its own.
    """
    library_calls = (node for node in backward.nodes if node.op.kind not in prims.KINDS)
    better_saved = {value.storage for node in library_calls for value in node.inputs}.intersection(materialised)
    return {
        value: node
        for value, node in _recomputable(forward).items()
        if node.checkpointed or is_view(node) or value.storage not in better_saved
    }


def _saving_cost(
    forward: Trace, producers: Producers, materialised: Collection[Storage], overwritable: Collection[Storage]
) -> SavingCost:
    """Return the function that gives the cost of saving each value of the forward."""
    held_by_eager = {value.storage for value in forward.saved}
    inputs = {value.storage for value in forward.inputs}
    returned = {value.storage for value in forward.outputs}

    def cost(value: Proxy) -> int | None:
        storage, producer = value.storage, producers.get(value)
        if producer and is_view(producer):  # the view is made again from its base
            return None
        # A program may overwrite what eager does not save, and still expect its backward to work.
        if storage not in held_by_eager and (storage in returned or storage in overwritable):
            return None
        # The backward loads the value, and the forward has to store it first unless it is in memory anyway.
        traffic = value.nbytes if storage in materialised or storage in inputs else 2 * value.nbytes
        if producer and producer.checkpointed:
            traffic *= _CHECKPOINT_FACTOR
        if storage in inputs and storage not in held_by_eager:
            traffic += _HOLDING_PREMIUM
        return 1 + traffic

    return cost


def _minimum_cut(residuals: list[Proxy], producers: Producers, cost: SavingCost) -> list[Proxy]:
    """Return the cheapest set of values from which all the residuals can be recomputed.

    Each value is an edge from its entry vertex to its exit vertex, whose capacity is the cost of saving the value. A
    value is recomputed if its entry lies beyond the cut, so an edge from the source to there has the cost of that. All
    other edges have no capacity, which NetworkX takes to be infinite.
    """
    values = _ancestors(residuals, producers)
    roots = [value for value in values if value not in producers]
    if len(roots) in (0, len(values)):  # nothing has to be saved, or nothing can be recomputed
        return roots
    graph = nx.DiGraph()
    entries = {value: 2 * number for number, value in enumerate(values)}  # the exit vertex is one more
    for value, entry in entries.items():
        graph.add_edge(entry, entry + 1, **({} if (price := cost(value)) is None else {"capacity": price}))
        if value in producers:
            graph.add_edges_from((entries[operand] + 1, entry) for operand in producers[value].inputs)
            if work := recomputing_cost(producers[value]):
                graph.add_edge(_SOURCE, entry, capacity=work)
        else:
            graph.add_edge(_SOURCE, entry)
    graph.add_edges_from((entries[value] + 1, _SINK) for value in residuals)
    _, (before, _) = nx.minimum_cut(graph, _SOURCE, _SINK, flow_func=nx.flow.boykov_kolmogorov)
    return [value for value, entry in entries.items() if entry in before and entry + 1 not in before]


def _ancestors(values: Iterable[Proxy], producers: Producers) -> list[Proxy]:
    """Return the values, and all that they can be recomputed from."""
    found = dict.fromkeys(values)
    pending = list(found)
    while pending:
        node = producers.get(pending.pop())
        fresh = [value for value in node.inputs if value not in found] if node else []
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)


def recompute(backward: Trace, forward: Trace, saved: Collection[Proxy], cotangents: tuple[Proxy, ...]) -> Trace | None:
    """Return `backward` as a function of the saved values and the cotangents, or None if those do not suffice.

    Each residual that was not saved is recomputed just before its first use, by copies of the forward's nodes.
    """
    producers = _recomputable(forward)
    available = {*saved, *cotangents}
    nodes: list[Node] = []

    def provide(wanted: Iterable[Proxy]) -> bool:
        """Append the nodes that recompute the wanted values, and return whether that was possible."""
        stack = list(wanted)[::-1]
        while stack:
            if stack[-1] in available:
                stack.pop()
            elif (node := producers.get(stack[-1])) is None:
                return False
            elif missing := [value for value in node.inputs if value not in available]:
                stack += missing[::-1]
            else:
                nodes.append(_without_results(node, available))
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


def _without_results(node: Node, defined: Collection[Proxy]) -> Node:
    """Return a copy of a node that leaves out those of its several results that were saved, and so are defined."""
    if isinstance(node.result, (tuple, list)):
        return replace(node, result=tuple(None if out in defined else out for out in node.result))
    return replace(node)
