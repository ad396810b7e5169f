"""Checks at run time the layouts that only a fake kernel has predicted, wherever something relies on them.

A fake kernel may be wrong about the strides that a library call returns. Kernels, small products and views are
compiled for exact strides, and the caller expects eager's. A `prims.conform` node therefore follows such a call, and
copies the result if its strides differ from those in the trace.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from jitcore.ir import traits
from jitcore.ir.checks import CONFORM
from jitcore.ir.trace import Kind, Location, Node, Renaming, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage


def _unverified_outputs(node: Node) -> list[Proxy]:
    return [out for out in node.outputs if out.name not in node.confirmed] if node.unverified else []


def unverified(trace: Trace) -> set[Proxy]:
    """Return the tensors of a trace whose layouts only a fake kernel has predicted."""
    return {out for node in trace.nodes for out in _unverified_outputs(node)}


def _relied_on(trace: Trace, outputs: bool) -> set[Storage]:
    """Return the storages whose tensors must have exactly the layouts that the trace gives them."""
    relied = {value.storage for value in trace.outputs} if outputs else set()
    for node in trace.nodes:
        if traits.has(node, Trait.CUSTOM):  # the program may have read the sizes that the op's fake kernel gave
            relied.update(value.storage for value in node.outputs)
        if node.op.kind is not Kind.LIBRARY or node.op.description or is_view(node):
            relied.update(value.storage for value in node.inputs)
    return relied


def conform_layouts(trace: Trace, *, outputs: bool, doubtful_inputs: Collection[Proxy] = ()) -> Trace:
    """Return the trace with a `conform` node after each unverified tensor whose layout is relied on.

    If `outputs` is true, the caller relies on the layouts of the trace's outputs. A tensor that is only saved is not
    checked in the forward. It is one of the backward's `doubtful_inputs`, and is checked there if need be.
    """
    relied = _relied_on(trace, outputs)

    def checks(values: Iterable[Proxy], location: Location | None, origin: str) -> tuple[Renaming, list[Node]]:
        """Return new names for the values before they are checked, and the nodes that define the old names."""
        unchecked = {v: replace(v, name=trace.names.fresh(f"{v.name}_raw")) for v in values if v.storage in relied}
        nodes = [Node(CONFORM, (u, v.dtype, *v.layout, origin), {}, v, (), location) for v, u in unchecked.items()]
        return Renaming(unchecked.items()), nodes

    to_unchecked, nodes = checks((value for value in trace.inputs if value in doubtful_inputs), None, "the forward")
    inputs = to_unchecked(trace.inputs)
    for node in trace.nodes:
        to_unchecked, after = checks(_unverified_outputs(node), node.location, node.op.name)
        nodes += [replace(node, result=to_unchecked(node.result)) if after else node, *after]
    return replace(trace.derive("conform layouts", nodes), inputs=inputs)
