"""Lets a kernel store a result in a small, dead temporary, which saves the host an allocation and a free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace

from jitcore.compiler.views import Unmade
from jitcore.ir import layout, traits
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of

# A dead tensor is held until it is reused. Above this size, its memory matters more than the host's time.
_MAX_BYTES = 1 << 18


def _is_plain(node: Node) -> bool:
    """Return whether a node runs on the current stream and keeps no reference to its arguments."""
    return node.op.kind in (Kind.KERNEL, Kind.VIEW) or (node.op.kind is Kind.LIBRARY and traits.has(node, Trait.ATEN))


def _temporaries(trace: Trace) -> dict[Storage, int]:
    """Return the size in bytes of each small storage that a kernel or a matmul makes, and that does not escape.

    A storage escapes if the trace returns it, or if a node that is not plain reads it.
    """
    found: dict[Storage, int] = {}
    escaping = storages_of((*trace.inputs, *trace.results))
    for node in trace.nodes:
        if not _is_plain(node):
            escaping |= storages_of(node.inputs)
        elif node.op.kind is Kind.KERNEL or traits.has(node, Trait.MATMUL):
            fixed = (out for out in node.outputs if out.is_fixed)
            found |= {out.storage: out.nbytes for out in fixed if 0 < out.nbytes <= _MAX_BYTES}
        if node.op.kind is Kind.KERNEL:  # an input that the kernel overwrites lives on as one of its results
            escaping |= storages_of(node.op.description.reuse.values())
    return {storage: size for storage, size in found.items() if storage not in escaping}


def _reuse_key(proxy: Proxy, node: Node) -> Hashable:
    """Return a key that is equal for two values if one can take the place of the other."""
    return proxy.dtype, proxy.device, proxy.layout, node.mode


def _fills_storage(value: Proxy, nbytes: int) -> bool:
    """Return whether a value has fixed sizes and covers all `nbytes` of its storage exactly once."""
    is_fixed = value.is_fixed and value.offset == 0 and not value.lazy
    return is_fixed and value.nbytes == nbytes and layout.is_dense(*value.layout)


def _find_donors(
    trace: Trace, allocates: Callable[[Node], object], unmade: Unmade, in_arena: Collection[Storage]
) -> dict[Proxy, Proxy]:
    """Return, for each result that can take the memory of a dead value, that value."""
    reshapes, bases = unmade
    temporaries = {storage: size for storage, size in _temporaries(trace).items() if storage not in in_arena}
    last_use = {storage: node for node in trace.nodes for storage in storages_of(node.inputs)}

    def dying_in(node: Node) -> Iterable[Proxy]:
        """Return one value that could be a donor for each temporary whose last use is `node`."""
        freed = (v for v in node.inputs if v.storage in temporaries and last_use[v.storage] is node and v in node.frees)
        whole = (v for v in freed if v not in reshapes and _fills_storage(bases.get(v, v), temporaries[v.storage]))
        return {v.storage: v for v in whole}.values()

    dead: dict[Hashable, list[Proxy]] = defaultdict(list)
    donors: dict[Proxy, Proxy] = {}
    for node in trace.nodes:
        if not _is_plain(node):  # it may switch the stream
            dead.clear()
            continue
        for out in node.outputs if allocates(node) else ():
            spare = dead[_reuse_key(reshapes[out].result if out in reshapes else out, node)]
            has_memory = node.op.kind is Kind.KERNEL and out in node.op.description.reuse
            if spare and out.storage in temporaries and not has_memory:
                donors[out] = spare.pop()
        for value in dying_in(node):
            dead[_reuse_key(bases.get(value, value), node)].append(value)
    return donors


def recycle(
    trace: Trace, allocates: Callable[[Node], object], unmade: Unmade, in_arena: Collection[Storage]
) -> tuple[Trace, dict[Proxy, Proxy]]:
    """Choose *donors*: dead values whose memory a later result takes.

    Return the trace with each donor freed only after it has been reused, and the donor of each result that has one.
    `allocates` says whether linked code allocates a node's results itself. The storages `in_arena` take no part.
    """
    donors = _find_donors(trace, allocates, unmade, in_arena)
    held = set(donors.values())

    def with_later_frees(node: Node) -> Node:
        frees = (*(v for v in node.frees if v not in held), *(donors[out] for out in node.outputs if out in donors))
        return node if frees == node.frees else node.replace(frees=frees)

    return replace(trace, nodes=[*map(with_later_frees, trace.nodes)]), donors
