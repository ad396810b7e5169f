"""Finds how much memory a call's own tensors take while each of its nodes runs.

A tensor is taken to be freed after its last use. Arguments, parameters and the workspaces of libraries are left out.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from jitcore.inspection.explanation import executed_nodes
from jitcore.ir import gradients
from jitcore.ir.attention.chunks import MAX_SCORES
from jitcore.ir.attention.lowered import score_bytes
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy, Storage, storages_of


def _allocated(node: Node) -> list[Proxy]:
    arguments = storages_of(node.inputs)
    return [out for out in node.outputs if isinstance(out, Proxy) and out.storage not in arguments and not out.wrapping]


def _backward_nodes(forward: Trace, backwards: Sequence[Trace]) -> Iterator[Node]:
    is_inside = False
    for node in forward.nodes:
        is_inside = node.op is gradients.BEGINS or (is_inside and node.op is not gradients.ENDS)
        if is_inside:
            yield node
    yield from (node for trace in backwards for node in trace.nodes)


def _first_uses(nodes: list[Node], forward: Trace, backwards: Sequence[Trace]) -> dict[Storage, Node]:
    """Return the first node of a backward that reads each storage."""
    in_backward = {inner for node in _backward_nodes(forward, backwards) for inner in (node, *_captured(node))}
    return {storage: node for node in reversed(nodes) if node in in_backward for storage in storages_of(node.inputs)}


def _cotangent_sizes(backwards: Sequence[Trace], of_forward: set[Storage]) -> dict[Storage, int]:
    return {v.storage: v.nbytes for trace in backwards for v in trace.inputs if v.storage not in of_forward}


def live_bytes(forward: Trace, backwards: Sequence[Trace], *, is_eager: bool = False) -> dict[Node, int]:
    """Return the bytes in use during each node of a forward and of the backwards that follow it.

    Eager's traces do not show what a checkpoint recomputes, so with `is_eager` that is taken to appear when it is used.
    """
    nodes = [node for trace in (forward, *backwards) for node in executed_nodes(trace)]
    sizes = {out.storage: out.nbytes for node in reversed(nodes) for out in _allocated(node)}
    cotangents = _cotangent_sizes(backwards, {*sizes, *storages_of(forward.inputs)})
    appearing = set(cotangents)
    sizes |= cotangents
    if is_eager:
        appearing |= {out.storage for node in nodes if node.checkpointed for out in _allocated(node)}
    first_use = _first_uses(nodes, forward, backwards)

    live: set[Storage] = set()
    total, found = 0, {}

    def mark(storages: set[Storage], *, is_live: bool) -> int:
        """Add storages to `live` or remove them, and return by how many bytes that changes it."""
        changing = storages - live if is_live else storages & live
        live.symmetric_difference_update(changing)
        return sum(sizes.get(storage, 0) for storage in changing) * (1 if is_live else -1)

    total += mark(storages_of(value for trace in (forward, *backwards) for value in trace.outputs), is_live=True)
    for node in reversed(nodes):
        total += mark(storages_of((*node.inputs, *node.outputs)), is_live=True)
        donors = node.op.description.reuse.values() if node.op.kind is Kind.KERNEL else ()
        found[node] = total - sum(sizes.get(storage, 0) for storage in storages_of(donors))
        found[node] += 2 * min(score_bytes(node), sys.maxsize if is_eager else 4 * MAX_SCORES)  # old and new scores
        arriving = {storage for storage in storages_of(node.inputs) & appearing if first_use.get(storage) is node}
        total += mark(storages_of(_allocated(node)) | arriving, is_live=False)
    return found


def _captured(node: Node) -> list[Node]:
    return node.op.bodies[0].nodes if node.op.kind is Kind.GRAPH else []
