"""Moves the updates of counters, such as the length of each layer's cache, up to where they can share one launch.

A layer that reads a counter and then adds to it needs a kernel of its own between the two, since the kernels that use
the old value have many programs. Such work depends on no layer's result, so that of all layers can be done first.
"""

from __future__ import annotations

from jitcore.ir import prims, traits
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy, Storage, Value, storages_of

_LARGEST = 1024  # elements


def hoist_counters(trace: Trace) -> Trace:
    """Return the trace with each update of a small integer input as early as it can be, after the reads before it."""
    inputs = storages_of(trace.inputs)
    nodes: list[Node] = []
    run: list[Node] = []
    for node in trace.nodes:
        if traits.orders_writes(node):
            nodes += [*_hoisted(run, inputs), node]
            run = []
        else:
            run.append(node)
    return trace.derive("hoist counters", [*nodes, *_hoisted(run, inputs)])


def _is_bookkeeping(node: Node) -> bool:
    """Return whether a node is arithmetic on a few integers, which cannot raise."""
    if node.op.kind not in (Kind.POINTWISE, Kind.VIEW, Kind.WRITE) or node.op is prims.OPS["in_range"]:
        return False
    tensors = (*node.inputs, *node.outputs)
    return all(isinstance(t, Proxy) and t.dtype in prims.INTEGERS and hint(t.numel) <= _LARGEST for t in tensors)


def _movable(run: list[Node]) -> list[Node]:
    """Return the bookkeeping that need not follow any of the run's other nodes."""
    movable = []
    defined: set[Value] = set()
    read: set[Storage] = set()
    written: set[Storage] = set()
    for node in run:
        reads, writes = storages_of(node.inputs), storages_of(node.writes)
        if _is_bookkeeping(node) and defined.isdisjoint(node.inputs) and not reads & written and not writes & read:
            movable.append(node)
        else:
            defined.update(node.outputs)
            read |= reads
            written |= writes
    return movable


def _hoisted(run: list[Node], inputs: set[Storage]) -> list[Node]:
    """Return a run of nodes with the updates of counters first, along with all that has to precede them."""
    if not any(node.writes for node in run):
        return run
    early: set[Node] = set()
    touched: set[Storage] = set()
    for node in reversed(_movable(run)):
        storages = storages_of((*node.inputs, *node.outputs))
        if storages_of(node.writes) & inputs or storages & touched:
            early.add(node)
            touched |= storages
    return sorted(run, key=lambda node: node not in early)
