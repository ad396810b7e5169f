"""Lets a kernel store a result over a temporary that it reads for the last time, element for element."""

from __future__ import annotations

from dataclasses import replace

from jitcore.ir import traits
from jitcore.ir.trace import Kind, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Kernel


def _pairs(kernel: Kernel, dying: list[Proxy]) -> dict[Proxy, Proxy]:
    reuse: dict[Proxy, Proxy] = {}
    reads = {t: {(s, load.index) for s in kernel.subkernels for load in s.loads if load.tensor is t} for t in dying}
    for subkernel in kernel.subkernels:
        for store in (store for store in subkernel.stores if store.tensor in kernel.region.outputs):
            out = store.tensor
            alike = (t for t in dying if (t.dtype, t.layout) == (out.dtype, out.layout) and t not in reuse.values())
            if donor := next((t for t in alike if reads[t] == {(subkernel, store.index)}), None):
                reuse[out] = donor
    return reuse


def reuse_buffers(trace: Trace) -> Trace:
    last_use = {value.storage: node for node in trace.nodes for value in node.inputs}
    kept = {value.storage for value in trace.results}
    # A custom op may hand out memory that it goes on using.
    ours = (node for node in trace.nodes if node.op.kind is Kind.KERNEL or traits.has(node, Trait.ATEN))
    temporaries = {out for node in ours if not is_view(node) for out in node.outputs if out.storage not in kept}
    nodes = []
    for node in trace.nodes:
        if isinstance(kernel := node.op.description, Kernel) and not kernel.validates:
            storages = [value.storage for value in node.inputs]
            free = (t for t in node.inputs if t in temporaries and t not in node.writes and t.offset == 0)
            dying = [t for t in free if last_use[t.storage] is node and storages.count(t.storage) == 1]
            if reuse := _pairs(kernel, dying):
                node = replace(node, op=replace(node.op, description=replace(kernel, reuse=reuse)))
        nodes.append(node)
    return trace.derive("reuse buffers", nodes)
