"""Finds the cheapest values to save, as a minimum cut of the forward's data flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import networkx as nx

from jitcore.ir.values import Proxy
from jitcore.kernel.arithmetic import recomputing_cost
from jitcore.passes.partition.recipes import Recipes

_SOURCE, _SINK = -1, -2

SavingCost = Callable[[Proxy], int | None]  # in bytes of traffic, or None for a value that must not be saved


def minimum_cut(residuals: list[Proxy], recipes: Recipes, cost: SavingCost) -> list[Proxy]:
    """Return the cheapest set of values from which all the residuals can be recomputed.

    Each value is an edge from its entry vertex to its exit vertex, whose capacity is the cost of saving the value. A
    value is recomputed if its entry lies beyond the cut, so an edge from the source to there has the cost of that. All
    other edges have no capacity, which NetworkX takes to be infinite.
    """
    values = _ancestors(residuals, recipes)
    roots = [value for value in values if value not in recipes]
    if len(roots) in (0, len(values)):  # nothing has to be saved, or nothing can be recomputed
        return roots
    graph = nx.DiGraph()
    prices = {value: cost(value) for value in values}
    entries = {value: 2 * number for number, value in enumerate(values)}
    # A value that cannot be saved, such as a view, needs only one vertex.
    exits = {value: entry + (prices[value] is not None) for value, entry in entries.items()}
    for value, entry in entries.items():
        if prices[value] is not None:
            graph.add_edge(entry, exits[value], capacity=prices[value])
        if recipe := recipes.get(value):
            graph.add_edges_from((exits[operand], entry) for operand in recipe.inputs)
            # The user has asked for what is checkpointed to be recomputed, whatever that costs.
            if work := sum(recomputing_cost(node) for node in recipe.nodes if not node.checkpointed):
                graph.add_edge(_SOURCE, entry, capacity=work)
        else:
            graph.add_edge(_SOURCE, entry)
    graph.add_edges_from((exits[value], _SINK) for value in residuals)
    _, (before, _) = nx.minimum_cut(graph, _SOURCE, _SINK, flow_func=nx.flow.boykov_kolmogorov)
    return [value for value, entry in entries.items() if entry in before and exits[value] not in before]


def _ancestors(values: Iterable[Proxy], recipes: Recipes) -> list[Proxy]:
    """Return the values, and all that they can be recomputed from."""
    found = dict.fromkeys(values)
    pending = list(found)
    while pending:
        recipe = recipes.get(pending.pop())
        fresh = [value for value in recipe.inputs if value not in found] if recipe else []
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)
