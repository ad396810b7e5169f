"""Compares a kernel's first launch with its primitives run by torch, within the bounds in `comparison.py`.

The check must not be what runs a device out of memory. So torch's results for a large region are computed one tile at a
time, and if even that does not fit, they are computed on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from jitcore.executors.common.comparison import KernelBounds, Mismatch, compare, nudge_primitives
from jitcore.executors.common.tiles import Tiles, Untileable
from jitcore.executors.protocol import Program
from jitcore.executors.torch_eager import Adjust, concrete, evaluate
from jitcore.ir import layout, prims
from jitcore.ir.checks import memory_of
from jitcore.ir.sizes import hints
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel.description import Kernel

WHOLE_UP_TO = 1 << 19  # a region is evaluated in tiles if one of its tensors has more elements than this
_HOST = torch.device("cpu")
_BOUNDS = KernelBounds()


def _copied(
    region: Trace, inputs: Sequence[Any], storages: Collection[Storage], device: torch.device | None = None
) -> list[Any]:
    """Return the inputs with copies in place of those on `storages`. The copies keep their aliasing and alignment."""
    groups: dict[Storage, list[int]] = {}
    for position, proxy in enumerate(region.inputs):
        if proxy.storage in storages:
            groups.setdefault(proxy.storage, []).append(position)
    copies = list(inputs)
    for positions in groups.values():
        members = [inputs[position] for position in positions]
        start = min(int(t.storage_offset()) * t.itemsize for t in members) // 16 * 16
        end = max((int(t.storage_offset()) + layout.span(tuple(t.shape), t.stride())) * t.itemsize for t in members)
        memory = members[0].new_empty(0, dtype=torch.uint8).set_(members[0].untyped_storage())
        block = memory[start:end].to(device, copy=True)
        for position, t in zip(positions, members):
            offset = int(t.storage_offset()) - start // t.itemsize
            empty = block.new_empty(0, dtype=t.dtype)
            copies[position] = empty.set_(block.untyped_storage(), offset, t.shape, t.stride())
    return copies


def scratch(region: Trace, inputs: Sequence[Any]) -> list[Any]:
    """Return the inputs, with copies in place of those that the region writes."""
    return _copied(region, inputs, region.written())


def written_positions(region: Trace) -> list[int]:
    """Return the positions of the inputs whose storage the region writes."""
    written = region.written()
    return [position for position, proxy in enumerate(region.inputs) if proxy.storage in written]


def _results(run: Callable[..., Any], region: Trace, inputs: Sequence[Any]) -> list[Tensor]:
    """Run on scratch copies, and return the outputs and then the written inputs."""
    copies = scratch(region, inputs)
    return [*run(*copies), *(copies[position] for position in written_positions(region))]


def _contested(region: Trace, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each result, which elements a `put_` writes more than once. No value there is the right one."""

    def marked_with(mark: int) -> list[Tensor]:
        def put(destination: Tensor, source: Tensor, index: Tensor, dim: int) -> None:
            index = index.expand(hints(prims.taken_shape(destination, index, dim)))
            counts = torch.zeros_like(destination, dtype=torch.int32)
            destination.masked_fill_(counts.scatter_add_(dim, index, counts.new_ones(()).expand_as(index)) > 1, mark)

        nodes = [replace(n, op=replace(n.op, fn=put)) if n.op is prims.OPS["put_"] else n for n in region.nodes]
        return _results(lambda *args: evaluate(replace(region, nodes=nodes), args), region, inputs)

    return [(first == 0) & (second == 1) for first, second in zip(marked_with(0), marked_with(1))]


def _compare_whole(got: Sequence[Tensor], region: Trace, inputs: Sequence[Tensor]) -> None:
    """Compare a launch's results with torch's, which are computed on whole tensors."""

    def reference(adjust: Adjust | None) -> list[Tensor]:
        return _results(lambda *args: evaluate(region, args, adjust), region, inputs)

    want = reference(None)
    if any(node.op is prims.OPS["put_"] for node in region.nodes):
        got = [*map(torch.where, _contested(region, inputs), want, got)]
    compare(got, want, (reference(nudge_primitives(trial)) for trial in range(_BOUNDS.TRIALS)), _BOUNDS)


def _compare_in_tiles(pairs: Sequence[tuple[Proxy, Tensor]], region: Trace, inputs: Sequence[Tensor]) -> None:
    """Compare a launch's results with torch's, which are computed one tile at a time."""

    @cache
    def reference(trial: int | None) -> Tiles:
        return Tiles(region, inputs, pairs[0][1].device, None if trial is None else nudge_primitives(trial))

    for proxy, ours in pairs:
        for box in reference(None).boxes(proxy):
            trials = ([reference(trial).final(proxy, box)] for trial in range(_BOUNDS.TRIALS))
            compare([ours[box]], [reference(None).final(proxy, box)], trials, _BOUNDS)


def _paired(region: Trace, got: Sequence[Tensor]) -> list[tuple[Proxy, Tensor]]:
    """Pair each result of a launch with its proxy. Raise Mismatch if an output has the wrong dtype or layout."""
    proxies = (*region.outputs, *(region.inputs[position] for position in written_positions(region)))
    outputs = got[: len(got) - len(proxies) + len(region.outputs)]
    if [(t.dtype, t.shape, t.stride()) for t in outputs] != [(p.dtype, *p.layout) for p in region.outputs]:
        raise Mismatch("its results have other dtypes, shapes or strides than torch's")
    return list(zip(proxies, got))


def _check_on_device(program: Program, kernel: Kernel, inputs: Sequence[Any]) -> None:
    """Check a launch on copies of the inputs that it writes, with torch's results on the same device."""
    got = _results(program.trial, kernel.region, inputs)
    region, tensors = concrete(kernel.region, inputs)
    pairs = _paired(region, got)
    if any(value.numel > WHOLE_UP_TO for node in region.nodes for value in (*node.inputs, *node.outputs)):
        with suppress(Untileable):
            return _compare_in_tiles(pairs, region, tensors)
    _compare_whole(got, region, tensors)


def _on_host(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Copy tensors to the host as they lie in memory, which needs no temporary on the device."""
    return (memory_of(t).to(_HOST, copy=True).as_strided(t.shape, t.stride()) for t in tensors)


def _check_on_host(program: Program, kernel: Kernel, inputs: Sequence[Any]) -> None:
    """Check a launch with no more of the device's memory than any later launch takes.

    The inputs are saved on the host, where torch's results are computed. The launch runs on the inputs themselves,
    which are then restored.
    """
    region, tensors = concrete(kernel.region, inputs)
    written = written_positions(region)
    changed = [*written, *map(kernel.region.inputs.index, kernel.reuse.values())]
    before = _copied(region, tensors, {proxy.storage for proxy in region.inputs}, _HOST)
    try:
        got = [*_on_host((*program(*inputs), *(tensors[position] for position in written)))]
    finally:
        for position in changed:
            memory_of(tensors[position]).copy_(memory_of(before[position]))
    pairs = _paired(region, got)
    with suppress(Untileable):
        return _compare_in_tiles(pairs, region, before)
    _compare_whole(got, _moved_to_host(region), before)


def _moved_to_host(region: Trace) -> Trace:
    """Return a region whose primitives make their results on the host. Its proxies still name the device."""

    def moved(node: Node) -> Node:
        return replace(node, args=tuple(_HOST if isinstance(arg, torch.device) else arg for arg in node.args))

    return replace(region, nodes=[*map(moved, region.nodes)])


def check(program: Program, kernel: Kernel, inputs: Sequence[Any]) -> None:
    """Raise Mismatch unless the Program agrees with torch. The inputs are left as they were."""
    # The second attempt is outside the handler, so that the tensors which the traceback holds are freed first.
    with suppress(torch.OutOfMemoryError):
        return _check_on_device(program, kernel, inputs)
    _check_on_host(program, kernel, inputs)
