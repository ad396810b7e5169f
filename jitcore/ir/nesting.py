"""Searches through nodes and the traces nested in them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from jitcore.ir.trace import Node


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield each node, and after it the nodes of its bodies."""
    for node in nodes:
        yield node
        for body in node.op.bodies:
            yield from walk(body.nodes)


def calls(node: Node, *functions: Any) -> bool:
    """Return whether a node calls one of `functions`, directly or in a nested trace."""
    return any(step.op.fn is function for step in walk([node]) for function in functions)
