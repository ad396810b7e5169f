"""Lets a kernel store a result in a small temporary that has died, which saves the host an allocation and a free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from jitcore.ir import layout, traits
from jitcore.ir.trace import Kind, Node, Trace, symbols_in
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of

# A dead tensor is kept until it is needed again. For a larger one, the memory matters more than the host's time.
_MOST_BYTES = 1 << 18


def _is_plain(node: Node) -> bool:
    """Return whether a node runs on the current stream and keeps no reference to its arguments."""
    return node.op.kind in (Kind.KERNEL, Kind.VIEW) or (node.op.kind is Kind.LIBRARY and traits.has(node, Trait.ATEN))


def _temporaries(trace: Trace) -> dict[Storage, int]:
    """Return the size in bytes of each small storage that a kernel or a matmul makes, and only plain nodes see."""
    found, hidden = {}, storages_of(trace.results)
    for node in trace.nodes:
        if not _is_plain(node):
            hidden |= storages_of(node.inputs)
        elif node.op.kind is Kind.KERNEL or traits.has(node, Trait.MATMUL):
            fixed = (out for out in node.outputs if not symbols_in((), [out]))
            found |= {out.storage: out.nbytes for out in fixed if 0 < out.nbytes <= _MOST_BYTES}
        if node.op.kind is Kind.KERNEL:  # such an input lives on as one of the kernel's results
            hidden |= storages_of(node.op.description.reuse.values())
    return {storage: size for storage, size in found.items() if storage not in hidden}


def _kind(proxy: Proxy, node: Node) -> Hashable:
    return proxy.dtype, proxy.device, proxy.layout, node.mode


def recycle(
    trace: Trace, allocates: Callable[[Node], bool], reshapes: Mapping[Proxy, Node]
) -> tuple[Trace, dict[Proxy, Proxy]]:
    """Return the trace with some values freed later, and for some results the dead value whose memory they take.

    `allocates` says whether linked code allocates a node's results itself. It gives those among `reshapes` the layout
    of their only view.
    """
    temporaries = _temporaries(trace)
    last_use = {storage: node for node in trace.nodes for storage in storages_of(node.inputs)}
    dead: dict[Hashable, list[Proxy]] = defaultdict(list)
    donors: dict[Proxy, Proxy] = {}

    def is_whole(value: Proxy) -> bool:
        is_fixed = not symbols_in((), [value]) and value.offset == 0
        return is_fixed and temporaries[value.storage] == value.nbytes and layout.is_dense(*value.layout)

    for node in trace.nodes:
        if not _is_plain(node):  # it may switch the stream
            dead.clear()
            continue
        for out in node.outputs if allocates(node) else ():
            spare = dead[_kind(reshapes[out].result if out in reshapes else out, node)]
            if spare and out.storage in temporaries and out not in node.op.description.reuse:
                donors[out] = spare.pop()
        dying = (v for v in node.inputs if v.storage in temporaries and last_use[v.storage] is node and v in node.frees)
        for value in {value.storage: value for value in dying if value not in reshapes and is_whole(value)}.values():
            dead[_kind(value, node)].append(value)

    kept = set(donors.values())

    def with_later_frees(node: Node) -> Node:
        frees = (*(v for v in node.frees if v not in kept), *(donors[out] for out in node.outputs if out in donors))
        return node if frees == node.frees else replace(node, frees=frees)

    return replace(trace, nodes=[*map(with_later_frees, trace.nodes)]), donors
