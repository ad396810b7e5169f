"""Guards the aliasing among a call's inputs: which objects are the same, and which tensors overlap in memory."""

from __future__ import annotations

import itertools
import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.guards.facts import DistinctTest
from jitcore.frontend.guards.tracker import GuardSource, SourceTracker
from jitcore.ir import layout, traits, wrapping
from jitcore.ir.nesting import walk
from jitcore.ir.printer import tuple_source
from jitcore.ir.trace import Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, plain_of, storages_of

# Equal instances of these types are interchangeable, so it does not matter whether two paths lead to the same one.
_VALUE_LIKE = (tuple, frozenset, slice, types.MappingProxyType, types.MethodType, *kinds.C_BOUND)
# Up to this many objects are compared in pairs. More are compared through a set of their ids.
_MAX_PAIRWISE = 3
_MANY = 32  # with this many tensors, it pays to compare their addresses without asking for their storages

# The addresses at which a tensor's storage starts and ends, and the address of the tensor's first element.
Extent = tuple[int, int, int]
# The indices of two tensors that share memory, and the distance in bytes from the first to the second.
Overlap = tuple[int, int, int]


def guard_distinct(sources: SourceTracker, *, dicts: bool) -> None:
    """Guard that the objects which were different in the recorded call are different objects again.

    Leave out the `dicts` if the call neither writes to any nor compares their identities, and so could not tell.
    """
    groups: dict[type, list[GuardSource]] = defaultdict(list)
    for source in sources.by_id.values():
        if not kinds.is_a(source.value, _VALUE_LIKE) and (dicts or type(source.value) not in (dict, OrderedDict)):
            groups[type(source.value)].append(source)
    for cls, group in groups.items():
        if len(group) > 1 and not all(source.identity_guarded for source in group) and not _differ_in_code(group):
            fact = DistinctTest(tuple(source.variable for source in group))
            sources.guard(_any_two_same(group), f"the {cls.__name__} objects that it reads are distinct", fact=fact)


def _differ_in_code(group: list[GuardSource]) -> bool:
    """Return whether some objects are functions that the guards on their code already tell apart."""
    return len({id(source.value.__code__) for source in group if source.function_guarded}) == len(group)


def _any_two_same(group: list[GuardSource]) -> str:
    """Return an expression that is true if any two of these guard sources give the same object."""
    if len(group) > _MAX_PAIRWISE:
        ids = ", ".join(f"id({source.variable})" for source in group)
        return f"len({{{ids}}}) != {len(group)}"
    pairs = ((a, b) for a, b in itertools.combinations(group, 2) if not (a.identity_guarded and b.identity_guarded))
    return " or ".join(f"{a.variable} is {b.variable}" for a, b in pairs)


def guard_overlaps(
    sources: SourceTracker,
    inputs: dict[Value, Any],
    extents: dict[Proxy, Extent],
    nodes: list[Node],
    stop: Callable[[str], object],
    *,
    has_fixed_sizes: bool,
) -> None:
    """Guard that the inputs which `nodes` write overlap the other inputs as they did in the recorded call.

    `inputs` maps each input of the trace to its object, and `extents` says where each plain input tensor lay. A trace
    that writes no input needs no such guard. `stop` is called if the trace cannot express the overlaps.
    """
    tensor_inputs = [value for value in inputs if isinstance(value, Proxy)]
    proxies = plain_of(tensor_inputs)
    written_storages = storages_of(proxy for node in nodes for proxy in node.writes)
    written = tuple(index for index, proxy in enumerate(proxies) if proxy.storage in written_storages)
    if not written or len(proxies) < 2:
        return
    recorded = [extents[proxy] for proxy in proxies]
    expected = overlaps(recorded, written)
    if any(proxies[first].storage is not proxies[other].storage for first, other, _ in expected):
        stop("it writes to memory that two separate storages share")
    tensors = tuple_source([sources.expression(inputs[proxy]) for proxy in tensor_inputs])
    search = _cheapest_search(tensor_inputs, recorded)
    reaches_beyond = any(traits.has(node, Trait.ADDRESSES_STORAGE) for node in walk(nodes))
    if search is sharing_in_memory and len(proxies) >= _MANY and has_fixed_sizes and not reaches_beyond:
        spans = tuple(layout.span(*proxy.layout) * proxy.dtype.itemsize for proxy in proxies)
        search = SharingOfElements(spans).search
    name = sources.script.constant(search, "sharing")
    sources.guard(
        f"{name}({tensors}, {written}) != {expected}", "the tensors that it writes overlap the others as before"
    )


def _cheapest_search(inputs: list[Proxy], extents: list[Extent]) -> Callable[..., list[Overlap]]:
    """Return the function with which the prologue finds the overlaps among these inputs soonest."""
    if any(proxy.wrapping for proxy in inputs):
        return sharing_within
    if all(start for start, _, _ in extents) and not overlaps(extents, range(len(extents))):
        return sharing_in_memory  # the guards on the tensors themselves reject any that has no memory
    return sharing


def extent(tensor: torch.Tensor) -> Extent:
    """Return where a plain tensor lies in memory, or three zeros if it has no memory."""
    storage = tensor.untyped_storage()
    start = storage.data_ptr() if _torch.has_memory(tensor) else 0
    if not start:
        return 0, 0, 0
    return start, start + storage.nbytes(), start + int(tensor.storage_offset()) * tensor.itemsize


def overlaps(extents: Sequence[Extent], written: Sequence[int]) -> list[Overlap]:
    """Return the overlaps that involve the tensors whose indices are in `written`.

    Tensors whose storages overlap form a group. In each group that has a written tensor, the first member is paired
    with each of the others.
    """
    groups: list[list[int]] = []
    group_end = 0
    for index in sorted(range(len(extents)), key=lambda i: extents[i][0]):
        start, end, _ = extents[index]
        if start >= group_end:
            groups.append([])
        groups[-1].append(index)
        group_end = max(group_end, end)
    shared = (sorted(group) for group in groups if len(group) > 1 and not set(group).isdisjoint(written))
    return sorted((first, i, extents[i][2] - extents[first][2]) for first, *rest in shared for i in rest)


# A prologue calls one of the next four searches on each cache hit.


def sharing(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[Overlap]:
    """Return the `overlaps` among plain tensors."""
    return overlaps([extent(tensor) for tensor in tensors], written)


def sharing_within(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[Overlap]:
    """Return the `overlaps` among tensors, after replacing each wrapper by the plain tensors inside it."""
    return sharing([part for tensor in tensors for part in wrapping.plain_tensors(tensor)], written)


def sharing_in_memory(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[Overlap]:
    """Return the `overlaps` among plain tensors that all have memory. This is faster than `sharing` if none overlap."""
    return [] if _are_disjoint(tensors) else sharing(tensors, written)


class SharingOfElements:
    """A search that finds no overlaps if the tensors' own spans of bytes are disjoint, whatever their storages are."""

    __slots__ = ("_disjoint", "_spans")

    def __init__(self, spans: Sequence[int]) -> None:
        self._spans = spans
        self._disjoint: list[int] = []  # the last addresses at which the spans were disjoint

    def search(self, tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[Overlap]:
        addresses = [*map(torch.Tensor.data_ptr, tensors)]
        if addresses != self._disjoint:
            ends, starts = dict(zip(addresses, map(operator.add, addresses, self._spans))), sorted(addresses)
            if len(ends) != len(starts) or not all(map(operator.le, map(ends.__getitem__, starts), starts[1:])):
                return sharing(tensors, written)
            self._disjoint = addresses
        return []


def _are_disjoint(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether no two of these tensors' storages overlap. For speed, this has no loop in Python."""
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    sizes = dict(zip(map(torch.UntypedStorage.data_ptr, storages), map(torch.UntypedStorage.nbytes, storages)))
    starts = sorted(sizes)
    ends = map(operator.add, starts, map(sizes.__getitem__, starts))
    return len(starts) == len(tensors) and all(map(operator.le, ends, starts[1:]))
