"""Moves each wait for a collective down to the first node that needs it, so that the nodes between overlap with it."""

from __future__ import annotations

from jitcore.ir import checks, traits
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Storage, storages_of


def _is_wait(node: Node) -> bool:
    return traits.has(node, Trait.CUSTOM) and node.op.name.endswith("_c10d_functional.wait_tensor.default")


def _overwritten(node: Node) -> set[Storage]:
    donors = node.op.description.reuse.values() if node.op.kind is Kind.KERNEL else ()
    return storages_of((*node.writes, *donors))


def defer_waits(trace: Trace) -> Trace:
    """Return the trace with each wait, and the views of its result, as late as possible.

    Until its wait, a collective may still be reading its arguments, so the wait also precedes any write to those.
    """
    if not any(map(_is_wait, trace.nodes)):
        return trace.derive("defer waits", trace.nodes)
    nodes: list[Node] = []
    sent: dict[Storage, set[Storage]] = {}  # for the result of each collective, the storages of its arguments
    # For each wait that is being held back: its nodes, the storages that it fills, and those that it reads.
    pending: list[tuple[list[Node], set[Storage], set[Storage]]] = []
    for node in trace.nodes:
        read, written = storages_of(node.inputs), _overwritten(node)
        is_alias = (is_view(node) and not written) or node.op is checks.CONFORM or _is_wait(node)
        if is_alias and (owner := next((p for p in pending if read <= p[1]), None)):
            owner[0].append(node)
            owner[1].update(storages_of(node.outputs))
            continue
        is_unknown = node.op.kind is Kind.OPAQUE and not read  # such as a yield, after which the caller runs
        due = [p for p in pending if is_unknown or read & p[1] or written & p[2]]
        pending = [p for p in pending if not any(p is other for other in due)]
        nodes += (held for p in due for held in p[0])
        if _is_wait(node) and read <= sent.keys():
            arguments = {storage for result in read for storage in sent[result]}
            pending.append(([node], read | storages_of(node.outputs), arguments))
            continue
        if traits.has(node, Trait.COLLECTIVE):
            sent.update(dict.fromkeys(storages_of((*node.outputs, *node.writes)), read))
        elif is_alias or traits.has(node, Trait.CUSTOM):
            sent.update((out, sent[storage]) for out in storages_of(node.outputs) for storage in read & sent.keys())
        nodes.append(node)
    return trace.derive("defer waits", nodes + [held for p in pending for held in p[0]])
