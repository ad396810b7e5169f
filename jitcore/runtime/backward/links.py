"""Shares out the differentiable inputs of a fragment among the autograd nodes of its backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitcore.lowering import GradientTape


class LinkSpec(NamedTuple):
    """One autograd node, which hands the engine the gradients of some inputs. Both fields hold indices."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # those with an edge to the node; any other that reaches its inputs leads to one of these


def make_links(tape: GradientTape, batches: Iterable[Sequence[int]]) -> list[LinkSpec]:
    """Return the links for these batches of inputs, in the order in which they run.

    Inputs that different outputs reach get different links, so that the engine visits only those that eager's would.
    """
    links = []
    for batch in batches:
        by_outputs: dict[int, list[int]] = defaultdict(list)
        for index in batch:
            by_outputs[tape.reaching_outputs[index]].append(index)
        for mask, inputs in by_outputs.items():
            reaching = (output for output in range(len(tape.outputs)) if mask >> output & 1)
            nearest = (output for output in reaching if not any(mask >> a & 1 for a in tape.parent_outputs[output]))
            links.append(LinkSpec(tuple(inputs), tuple(nearest)))
    return links
