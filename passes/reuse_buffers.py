"""Lets a kernel store a result in the memory of a temporary that it reads for the last time, to save an allocation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from jitcore.ir import layout, traits
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of, values_in
from jitcore.kernel.description import Kernel

_LEAST_SPARE, _SPARE_SHARE = 1 << 20, 16


def reuse_buffers(trace: Trace, spare: Collection[Proxy] = ()) -> Trace:
    """Return the trace with `Kernel.reuse` filled in for each kernel that can store a result over an input.

    The `spare` inputs of the trace count as temporaries.
    """
    last_use = {value.storage: node for node in trace.nodes for value in node.inputs}
    kept = storages_of(trace.results)
    temporaries = {value for value in (*_allocated(trace), *spare) if value.storage not in kept}
    nodes = []
    for node in trace.nodes:
        # When a kernel that checks indices fails, its primitives are run again on its inputs to find the bad index.
        if isinstance(kernel := node.op.description, Kernel) and not kernel.validates:
            reuse = _choose_donors(kernel, _dying_inputs(node, temporaries, last_use))
            node = with_reuse(node, reuse) if reuse else node
        nodes.append(node)
    return trace.derive("reuse buffers", nodes)


def with_reuse(node: Node, reuse: dict[Proxy, Proxy]) -> Node:
    """Return a copy of a kernel's node, with `Kernel.reuse` set to these pairs of an output and an input."""
    return replace(node, op=replace(node.op, description=replace(node.op.description, reuse=reuse)))


def _allocated(trace: Trace) -> list[Proxy]:
    """Return the tensors that the trace allocates. A custom op may hand out memory that it goes on using."""
    allocating = (node for node in trace.nodes if node.op.kind is Kind.KERNEL or traits.has(node, Trait.ATEN))
    return [out for node in allocating if not is_view(node) for out in node.outputs]


def worth_overwriting(forward: Trace) -> set[Proxy]:
    """Return the values of a fused forward that only its backward can see, and that are much of what it saves.

    Memory peaks when the backward starts, so overwriting such a value, like a loss's logits, lowers the peak. Other
    values are left alone, since a backward that keeps its graph has to copy each one that is overwritten.
    """
    visible = storages_of(values_in((forward.inputs, forward.outputs)))
    holders = Counter(value.storage for value in forward.saved)
    least = max(_LEAST_SPARE, sum(value.nbytes for value in forward.saved) // _SPARE_SHARE)
    private = (v for v in _allocated(forward) if v in forward.saved and v.storage not in visible)
    return {v for v in private if holders[v.storage] == 1 and v.nbytes >= least}


def _dying_inputs(node: Node, temporaries: set[Proxy], last_use: dict[Storage, Node]) -> list[Proxy]:
    """Return the temporaries that a node only reads, that no later node uses, and that no other input aliases."""
    storages = [value.storage for value in node.inputs]
    only_read = (t for t in node.inputs if t in temporaries and t not in node.writes and t.offset == 0)
    return [t for t in only_read if last_use[t.storage] is node and storages.count(t.storage) == 1]


def _fits(donor: Proxy, out: Proxy, may_reshape: bool) -> bool:
    is_as_large = donor.numel == out.numel and layout.is_dense(*donor.layout) and layout.is_dense(*out.layout)
    return donor.dtype is out.dtype and (donor.layout == out.layout or (may_reshape and is_as_large))


def _choose_donors(kernel: Kernel, dying: list[Proxy]) -> dict[Proxy, Proxy]:
    """Pair outputs of a kernel with dying inputs of the same dtype and layout. A large one may have another shape.

    The input has to be loaded only in the subkernel and at the index where the output is stored. Each element is then
    read by the very program that overwrites it.
    """
    reuse: dict[Proxy, Proxy] = {}
    reads = {t: {(s, load.index) for s in kernel.subkernels for load in s.loads if load.tensor is t} for t in dying}
    for subkernel in kernel.subkernels:
        for store in (store for store in subkernel.stores if store.tensor in kernel.region.outputs):
            out = store.tensor
            alike = (t for t in dying if _fits(t, out, t.nbytes >= _LEAST_SPARE) and t not in reuse.values())
            if donor := next((t for t in alike if reads[t] == {(subkernel, store.index)}), None):
                reuse[out] = donor
    return reuse
