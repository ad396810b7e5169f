"""The graph that keeps fusion acyclic, against NetworkX."""

import random

import networkx as nx
import pytest

from jitcore.passes.fuse.dependencies import Dependencies


def has_indirect_path(graph, start, end):
    return any(other != end and nx.has_path(graph, other, end) for other in graph.successors(start))


@pytest.mark.parametrize("seed", range(5))
def test_paths_and_order_survive_contractions(seed):
    rng, ours, theirs, answers = random.Random(seed), Dependencies(), nx.DiGraph(), set()
    for step in range(120):
        before = set(rng.choices([*theirs][-12:], k=rng.randrange(3))) if step else set()
        ours.add(step, set(before))
        theirs.add_node(step)
        theirs.add_edges_from((other, step) for other in before)
        for a in rng.sample([*theirs][:-1], min(4, len(theirs) - 1)):
            found = ours.has_indirect_path(a, step), ours.has_indirect_path(step, a)
            assert found == (has_indirect_path(theirs, a, step), has_indirect_path(theirs, step, a))
            answers.add(any(found))
            if not any(found) and rng.random() < 0.1:
                ours.contract(a, step)
                theirs = nx.contracted_nodes(theirs, a, step, self_loops=False)
                break
    assert answers == {True, False} and len(theirs) < 120
    assert [*ours.in_order(lambda step: -step)] == [*nx.lexicographical_topological_sort(theirs, lambda step: -step)]
