"""Compares a kernel's first launch with its primitives run by torch.

Integers and booleans must be equal. A float may be off by a few units in the last place. Where that fails, the
primitives run again with each inexact one nudged by as much as honest rounding could move it. How far that moves a
result, through cancellation or across a step, widens the tolerance for that element alone.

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

from jitcore.executors.common.tiles import Tiles, Untileable
from jitcore.executors.protocol import Program
from jitcore.executors.torch_eager import Adjust, concrete, evaluate
from jitcore.ir import layout, prims
from jitcore.ir.checks import memory_of
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel.description import Kernel

WHOLE_UP_TO = 1 << 19  # elements in a region's largest tensor
_HOST = torch.device("cpu")
ULPS = 4
_SPREADS, _TRIALS = 4, 12
# In units in the last place. Arithmetic is exact, but may round the other way once its operands have moved.
_NUDGES = dict.fromkeys((*prims.TRANSCENDENTAL, "sum"), 16) | dict.fromkeys(("add", "sub", "mul", "div", "sqrt"), 1)


class Mismatch(Exception):
    """A kernel's results are not torch's."""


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
    written = region.written()
    return [position for position, proxy in enumerate(region.inputs) if proxy.storage in written]


def _results(run: Callable[..., Any], region: Trace, inputs: Sequence[Any]) -> list[Tensor]:
    """Run on scratch copies, and return the outputs and then the written inputs."""
    copies = scratch(region, inputs)
    return [*run(*copies), *(copies[position] for position in written_positions(region))]


def _nudging(trial: int) -> Adjust:
    """The first two trials push everything up and down; the others push each element its own way."""
    generator = torch.Generator().manual_seed(trial)

    def nudge(node: Node, args: list[Any], result: Tensor) -> Tensor:
        name = prims.short_name(node.op)
        if not result.is_floating_point() or name not in _NUDGES:
            return result
        scale = result.abs()
        if name in ("add", "sub", "sum"):  # another order of summation errs by the size of the terms
            scale = args[0].abs().sum(args[1], keepdim=True) if name == "sum" else abs(args[0]) + abs(args[1])
        signs = (
            torch.randint(2, result.shape, generator=generator, dtype=torch.int8, device="cpu") if trial > 1 else None
        )
        sign = 1 - 2 * (trial if signs is None else signs.to(result.device))
        # A half result is a rounded float32 one, so it moves by one step at most.
        step = torch.finfo(result.dtype).eps * (1 if result.dtype in prims.HALVES else _NUDGES[name])
        return torch.where(scale.isfinite(), result + sign * scale * step, result)

    return nudge


def _close(got: Tensor, want: Tensor) -> Tensor:
    if not want.is_floating_point():
        return got == want
    info = torch.finfo(want.dtype)
    return torch.isclose(got, want, rtol=ULPS * info.eps, atol=info.tiny, equal_nan=True)


def _compare(got: Tensor, want: Tensor, nudged: Iterable[Tensor]) -> None:
    """Raise Mismatch for elements that are off by more than any of `nudged` explains. Those are computed on demand."""
    if not (wrong := ~_close(got, want)).any():
        return
    for trial in nudged:
        ours, exact, moved = (t[wrong].double() for t in (got, want, trial))
        unstable = exact.isfinite() != moved.isfinite()
        wrong[wrong.clone()] = ~(((ours - exact).abs() <= _SPREADS * (moved - exact).abs()) | unstable)
        if not wrong.any():
            return
    raise Mismatch(f"{int(wrong.sum())} elements differ from torch's, such as {got[wrong][0]} for {want[wrong][0]}")


def _compare_whole(got: Sequence[Tensor], region: Trace, inputs: Sequence[Tensor]) -> None:
    @cache
    def reference(trial: int | None) -> list[Tensor]:
        adjust = None if trial is None else _nudging(trial)
        return _results(lambda *args: evaluate(region, args, adjust), region, inputs)

    for n, ours in enumerate(got):
        _compare(ours, reference(None)[n], (reference(trial)[n] for trial in range(_TRIALS)))


def _compare_in_tiles(pairs: Sequence[tuple[Proxy, Tensor]], region: Trace, inputs: Sequence[Tensor]) -> None:
    @cache
    def reference(trial: int | None) -> Tiles:
        return Tiles(region, inputs, pairs[0][1].device, None if trial is None else _nudging(trial))

    for proxy, ours in pairs:
        for box in reference(None).boxes(proxy):
            nudged = (reference(trial).final(proxy, box) for trial in range(_TRIALS))
            _compare(ours[box], reference(None).final(proxy, box), nudged)


def _paired(region: Trace, got: Sequence[Tensor]) -> list[tuple[Proxy, Tensor]]:
    """Pair each of a launch's results with its proxy, which it has to fit."""
    proxies = (*region.outputs, *(region.inputs[position] for position in written_positions(region)))
    outputs = got[: len(got) - len(proxies) + len(region.outputs)]
    if [(t.dtype, t.shape, t.stride()) for t in outputs] != [(p.dtype, *p.layout) for p in region.outputs]:
        raise Mismatch("its results have other dtypes, shapes or strides than torch's")
    return list(zip(proxies, got))


def _check_on_device(program: Program, kernel: Kernel, inputs: Sequence[Any]) -> None:
    got = _results(program.trial, kernel.region, inputs)
    region, tensors = concrete(kernel.region, inputs)
    pairs = _paired(region, got)
    if any(value.numel > WHOLE_UP_TO for node in region.nodes for value in (*node.inputs, *node.outputs)):
        with suppress(Untileable):
            return _compare_in_tiles(pairs, region, tensors)
    _compare_whole(got, region, tensors)


def _on_host(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Copy tensors as they lie in memory, which takes no temporary on the device."""
    return (memory_of(t).to(_HOST, copy=True).as_strided(t.shape, t.stride()) for t in tensors)


def _check_on_host(program: Program, kernel: Kernel, inputs: Sequence[Any]) -> None:
    """Launch on the inputs themselves, which takes no more of the device's memory than any later launch does."""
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
    """Raise Mismatch unless the program agrees with torch. The inputs are left as they were."""
    # Once the exception is gone, so are the tensors that its traceback held.
    with suppress(torch.OutOfMemoryError):
        return _check_on_device(program, kernel, inputs)
    _check_on_host(program, kernel, inputs)
