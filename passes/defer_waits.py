"""Moves each wait for a collective down to the first node that needs it, so that the nodes between overlap with it."""

from __future__ import annotations

from typing import NamedTuple

from jitcore.ir import checks, traits
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Storage, storages_of


def _is_wait(node: Node) -> bool:
    return traits.has(node, Trait.CUSTOM) and node.op.name.endswith("_c10d_functional.wait_tensor.default")


def _overwritten(node: Node) -> set[Storage]:
    donors = node.op.description.reuse.values() if node.op.kind is Kind.KERNEL else ()
    return storages_of((*node.writes, *donors))


class _Deferred(NamedTuple):
    """A wait that is being held back."""

    nodes: list[Node]  # the wait, and the views of its result
    filled: set[Storage]
    arguments: set[Storage]  # the collective may still be reading these

    def must_precede(self, node: Node) -> bool:
        read = storages_of(node.inputs)
        is_unknown = node.op.kind is Kind.OPAQUE and not read  # such as a yield, after which the caller runs
        return bool(is_unknown or read & self.filled or _overwritten(node) & self.arguments)


def _is_alias(node: Node) -> bool:
    return (is_view(node) and not _overwritten(node)) or node.op is checks.CONFORM or _is_wait(node)


def _note_sent(node: Node, sent: dict[Storage, set[Storage]]) -> None:
    """Update `sent`, which maps the result of each collective to the storages of its arguments."""
    read = storages_of(node.inputs)
    if traits.has(node, Trait.COLLECTIVE):
        sent.update(dict.fromkeys(storages_of((*node.outputs, *node.writes)), read))
    elif _is_alias(node) or traits.has(node, Trait.CUSTOM):
        sent.update((out, sent[storage]) for out in storages_of(node.outputs) for storage in read & sent.keys())


def defer_waits(trace: Trace) -> Trace:
    """Return the trace with each wait, and the views of its result, as late as possible.

    Until its wait, a collective may still be reading its arguments, so the wait also precedes any write to those.
    """
    if not any(map(_is_wait, trace.nodes)):
        return trace.derive("defer waits", trace.nodes)
    nodes: list[Node] = []
    sent: dict[Storage, set[Storage]] = {}
    pending: list[_Deferred] = []
    for node in trace.nodes:
        read = storages_of(node.inputs)
        if _is_alias(node) and (owner := next((wait for wait in pending if read <= wait.filled), None)):
            owner.nodes.append(node)
            owner.filled.update(storages_of(node.outputs))
            continue
        nodes += (held for wait in pending if wait.must_precede(node) for held in wait.nodes)
        pending = [wait for wait in pending if not wait.must_precede(node)]
        if _is_wait(node) and read <= sent.keys():
            pending.append(_Deferred([node], read | storages_of(node.outputs), set().union(*(sent[s] for s in read))))
        else:
            _note_sent(node, sent)
            nodes.append(node)
    return trace.derive("defer waits", nodes + [held for wait in pending for held in wait.nodes])
