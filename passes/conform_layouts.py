"""Checks a library op's real layout before a kernel, a view or the caller relies on what its fake kernel said."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from jitcore.ir import traits
from jitcore.ir.checks import CONFORM
from jitcore.ir.trace import Kind, Location, Node, Renaming, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy


def _unverified_outputs(node: Node) -> list[Proxy]:
    return [out for out in node.outputs if out.name not in node.confirmed] if node.unverified else []


def unverified(trace: Trace) -> set[Proxy]:
    return {out for node in trace.nodes for out in _unverified_outputs(node)}


def conform_layouts(trace: Trace, *, outputs: bool, doubtful_inputs: Collection[Proxy] = ()) -> Trace:
    """With `outputs`, their layouts are relied on too. What is only saved is left to the backward."""
    relied = {value.storage for value in trace.outputs} if outputs else set()
    for node in trace.nodes:
        if traits.has(node, Trait.CUSTOM):  # Python may have been told the sizes that its fake kernel gave
            relied.update(value.storage for value in node.outputs)
        if node.op.kind is not Kind.LIBRARY or is_view(node):
            relied.update(value.storage for value in node.inputs)

    def checks(values: Iterable[Proxy], location: Location | None, origin: str) -> tuple[Renaming, list[Node]]:
        raw = {v: replace(v, name=trace.names.fresh(f"{v.name}_raw")) for v in values if v.storage in relied}
        return Renaming(raw.items()), [
            Node(CONFORM, (r, v.dtype, *v.layout, origin), {}, v, (), location) for v, r in raw.items()
        ]

    to_raw, nodes = checks((value for value in trace.inputs if value in doubtful_inputs), None, "the forward")
    inputs = to_raw(trace.inputs)
    for node in trace.nodes:
        to_raw, after = checks(_unverified_outputs(node), node.location, node.op.name)
        nodes += [replace(node, result=to_raw(node.result)) if after else node, *after]
    return replace(trace.derive("conform layouts", nodes), inputs=inputs)
