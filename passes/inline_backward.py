"""The passes for a trace that holds its own backward, between the markers `BEGINS` and `ENDS`.

`rematerialise` does for it what the partition does for a separate backward. `update_early` moves the work on each
gradient up to where the gradient is complete. `by_phases` keeps fusion from undoing the first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import pairwise

import networkx as nx

from jitcore.ir import traits
from jitcore.ir.gradients import BEGINS, ENDS
from jitcore.ir.trace import Node, Pass, Renaming, Trace, free_values, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Names, Proxy, Storage, storages_of
from jitcore.passes.partition import Memory, choose_saved, recomputable_under, with_recomputation
from jitcore.passes.partition.recipes import find_recipes


def has_backward(trace: Trace) -> bool:
    return any(node.op is BEGINS for node in trace.nodes)


def _backwards(nodes: list[Node]) -> list[tuple[int, int]]:
    """Return the positions of the two markers of each backward."""
    return [*zip(*([n for n, node in enumerate(nodes) if node.op is op] for op in (BEGINS, ENDS)))]


def rematerialise(trace: Trace, materialised: Callable[[Trace], Collection[Storage]], budget: float | None) -> Trace:
    """Return the trace with each backward recomputing what is cheaper to recompute than to keep, or is checkpointed.

    `materialised` gives the storages that a trace writes to memory when it is fused.
    """
    nodes, inputs = trace.nodes, storages_of(trace.inputs)
    for begin, end in reversed(_backwards(nodes)):
        before, inside, after = nodes[:begin], nodes[begin + 1 : end], nodes[end:]
        given = {*trace.inputs, *(out for node in before for out in node.outputs)}
        kept = tuple(value for value in free_values(after, trace.results) if value in given)
        backward = replace(trace, nodes=inside, outputs=(), saved=())
        forward = replace(trace, nodes=before, outputs=kept, saved=free_values(inside))
        memory = Memory(materialised(replace(forward, saved=())), (), inputs, backward.written())
        saved = choose_saved(forward, backward, memory, budget)
        recipes = find_recipes(before, recomputable_under(budget), memory.written)
        if (again := with_recomputation(inside, (), recipes, (*saved, *trace.inputs))) is not None:
            nodes = [*nodes[: begin + 1], *_with_own_values(again, given, trace.names), *after]
    return trace.derive("cut", nodes)


def _with_own_values(nodes: list[Node], taken: Collection[Proxy], names: Names) -> list[Node]:
    """Return the nodes with a new value for each result that the forward has already defined."""
    renaming, renamed = Renaming(), []
    for node in nodes:
        for out in (out for out in node.outputs if out in taken):
            base = next((value for value in node.inputs if value.storage is out.storage), None)
            storage = renaming(base).storage if base else Storage()
            renaming.values[out] = replace(out, name=names.fresh(out.name), storage=storage)
        if is_view(node):  # the view of a recomputed value moves to its new storage
            for out in node.outputs:
                base = next(value for value in node.inputs if value.storage is out.storage)
                if out not in renaming.values and base in renaming.values:
                    renaming.values[out] = replace(out, storage=renaming(base).storage)
        renamed.append(renaming.node(node))
    return renamed


def update_early(trace: Trace) -> Trace:
    """Return the trace with the work that follows a backward moved into it, piece by piece, and without `ENDS`.

    A piece is a set of nodes that no other node after the backward depends on, such as the update of one parameter. It
    moves up to the last node of the backward that it has to follow, so that its gradient can be freed there.
    """
    nodes = trace.nodes
    for begin, end in reversed(_backwards(nodes)):
        stop = next((n for n in range(end, len(nodes)) if nodes[n].op is BEGINS), len(nodes))
        inside, after = nodes[begin + 1 : end], nodes[end + 1 : stop]
        last_use = {storage: n for n, node in enumerate(inside) for storage in storages_of(node.inputs)}
        last_change = {s: n for n, node in enumerate(inside) for s in storages_of((*node.outputs, *node.writes))}
        places: dict[Node, int] = {}
        for piece in _pieces(after):
            needs = [last_change.get(storage, -1) for node in piece for storage in storages_of(node.inputs)]
            # A piece that needs nothing of the backward would only hold its memory for longer.
            stays = max(needs, default=-1) < 0 or any(map(_keeps_its_order, piece))
            needs += [last_use.get(storage, -1) for node in piece for storage in storages_of(node.writes)]
            places.update(dict.fromkeys(piece, len(inside) if stays else max(needs)))
        places.update((node, n) for n, node in enumerate(inside))
        nodes = [*nodes[: begin + 1], *sorted((*inside, *after), key=places.__getitem__), *nodes[stop:]]
    return trace.derive("update early", nodes)


def _keeps_its_order(node: Node) -> bool:
    """Return whether a node has an effect other than its writes, and than refusing a number that it is given."""
    return node.op.random or (node.op.ordered and not (node.writes and traits.has(node, Trait.ATEN)))


def _pieces(nodes: list[Node]) -> list[set[Node]]:
    """Return the sets of nodes that are joined by the values that they define or the memory that they write."""
    changed = {key for node in nodes for key in (*node.outputs, *storages_of(node.writes))}
    users: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        values = (*node.inputs, *node.outputs)
        for key in changed.intersection((*values, *storages_of(values))):
            users[key].append(node)
    graph = nx.Graph([edge for sharing in users.values() for edge in pairwise(sharing)])
    graph.add_nodes_from(nodes)
    return [*nx.connected_components(graph)]


def without_markers(trace: Trace) -> Trace:
    return replace(trace, nodes=[node for node in trace.nodes if node.op is not BEGINS])


def by_phases(run_pass: Pass, trace: Trace) -> Trace:
    """Run a pass on the nodes between each two `BEGINS` as if they were a trace, and leave those markers out."""
    if not has_backward(trace):
        return run_pass(trace)
    bounds = [-1, *(n for n, node in enumerate(trace.nodes) if node.op is BEGINS), len(trace.nodes)]
    nodes, stage = list[Node](), trace.stage
    for start, end in pairwise(bounds):
        own = trace.nodes[start + 1 : end]
        defined = {out for node in own for out in node.outputs}
        outputs = tuple(value for value in free_values(trace.nodes[end:], trace.results) if value in defined)
        phase = run_pass(replace(trace, inputs=free_values(own), nodes=own, outputs=outputs, saved=()))
        assert phase.outputs == outputs
        nodes, stage = nodes + phase.nodes, phase.stage
    return trace.derive(stage, nodes)
