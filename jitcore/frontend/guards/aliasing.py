"""The guard on which inputs overlap in memory. It matters only to a trace that writes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from jitcore import _torch
from jitcore.ir import wrapping
from jitcore.ir.printer import tuple_source
from jitcore.ir.values import Proxy, plain_of, storages_of

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

Extent = tuple[int, int, int]  # where a tensor's storage starts and ends, and where the tensor starts


def extent(tensor: torch.Tensor) -> Extent:
    storage = tensor.untyped_storage()
    start = storage.data_ptr() if _torch.has_memory(tensor) else 0
    return (
        (start, start + storage.nbytes(), start + int(tensor.storage_offset()) * tensor.itemsize)
        if start
        else (0, 0, 0)
    )


def overlaps(extents: Sequence[Extent], written: Sequence[int]) -> list[tuple[int, int, int]]:
    """For each tensor that shares memory with a written one: the first of its group, itself, and their distance."""
    groups: list[list[int]] = []
    reach = 0
    for index in sorted(range(len(extents)), key=lambda i: extents[i][0]):
        start, end, _ = extents[index]
        if start >= reach:
            groups.append([])
        groups[-1].append(index)
        reach = max(reach, end)
    shared = (sorted(group) for group in groups if len(group) > 1 and not set(group).isdisjoint(written))
    return sorted((first, i, extents[i][2] - extents[first][2]) for first, *rest in shared for i in rest)


def _lie_apart(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether no two of these tensors' storages overlap. This is the usual case, and needs no loop in Python."""
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    sizes = dict(zip(map(torch.UntypedStorage.data_ptr, storages), map(torch.UntypedStorage.nbytes, storages)))
    starts = sorted(sizes)
    ends = map(operator.add, starts, map(sizes.__getitem__, starts))
    return len(starts) == len(tensors) and all(map(operator.le, ends, starts[1:]))


def sharing_in_memory(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return what `sharing` does, sooner, for plain tensors that have memory."""
    return [] if _lie_apart(tensors) else sharing(tensors, written)


def sharing(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[tuple[int, int, int]]:
    return overlaps([extent(tensor) for tensor in tensors], written)


def sharing_within(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[tuple[int, int, int]]:
    return sharing([part for tensor in tensors for part in wrapping.plain_tensors(tensor)], written)


def guard(recorder: Recorder) -> None:
    builder, sources = recorder.builder, recorder.sources
    inputs = [value for value in builder.inputs if isinstance(value, Proxy)]
    proxies = plain_of(inputs)
    storages = storages_of(proxy for node in builder.nodes for proxy in node.writes)
    written = tuple(i for i, proxy in enumerate(proxies) if proxy.storage in storages)
    if not written or len(proxies) < 2:
        return
    extents = [builder.extents[proxy] for proxy in proxies]
    pattern = overlaps(extents, written)
    if any(proxies[first].storage is not proxies[other].storage for first, other, _ in pattern):
        recorder.stop("it writes to memory that two separate storages share")
    tensors = tuple_source([sources.expression(builder.inputs[proxy]) for proxy in inputs])
    find = sharing_within if any(proxy.wrapping for proxy in inputs) else sharing
    if find is sharing and all(start for start, _, _ in extents) and not overlaps(extents, range(len(extents))):
        find = sharing_in_memory  # the tensors' own guards keep out those without memory
    failure = f"{sources.script.constant(find)}({tensors}, {written}) != {pattern}"
    sources.guard(failure, "the tensors that it writes overlap the others as before")
