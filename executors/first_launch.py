"""Compares a kernel's first launch with its primitives run by torch.

Integers and booleans must be equal. A float may be off by a few units in the last place. Where that fails, the
primitives run again with each inexact one nudged by as much as honest rounding could move it. How far that moves a
result, through cancellation or across a step, widens the tolerance for that element alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore.executors.torch_eager import evaluate
from jitcore.ir import layout, prims
from jitcore.ir.trace import Node, Trace

ULPS = 4
_SPREADS, _TRIALS = 4, 12
# In units in the last place. Arithmetic is exact, but may round the other way once its operands have moved.
_NUDGES = dict.fromkeys((*prims.TRANSCENDENTAL, "sum"), 16) | dict.fromkeys(("add", "sub", "mul", "div", "sqrt"), 1)


class Mismatch(Exception):
    """A kernel's results are not torch's."""


def scratch(region: Trace, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs, with copies for those that the region writes; and the memory of those copies."""
    written = region.written()
    groups: dict[Any, list[int]] = {}
    for position, proxy in enumerate(region.inputs):
        if proxy.storage in written:
            groups.setdefault(proxy.storage, []).append(position)
    copies, memory = list(inputs), []
    for positions in groups.values():
        members = [inputs[position] for position in positions]
        start = min(int(t.storage_offset()) * t.itemsize for t in members) // 16 * 16
        end = max((int(t.storage_offset()) + layout.span(tuple(t.shape), t.stride())) * t.itemsize for t in members)
        block = members[0].new_empty(0, dtype=torch.uint8).set_(members[0].untyped_storage())[start:end].clone()
        for position, t in zip(positions, members):
            offset = int(t.storage_offset()) - start // t.itemsize
            copies[position] = t.new_empty(0).set_(block.untyped_storage(), offset, t.shape, t.stride())
            memory.append(copies[position])
    return copies, memory


def _results(run: Callable[..., Any], region: Trace, inputs: Sequence[Tensor]) -> list[Tensor]:
    copies, written = scratch(region, inputs)
    return [*run(*copies), *written]


def _nudging(trial: int) -> Callable[[Node, list[Any], Any], Any]:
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


def check(program: Callable[..., Any], region: Trace, inputs: Sequence[Tensor]) -> None:
    """Raise Mismatch unless the program agrees with torch. The inputs are left as they were."""
    want = _results(lambda *args: evaluate(region, args), region, inputs)
    got = _results(program, region, inputs)
    if [(t.dtype, t.shape, t.stride()) for t in got] != [(t.dtype, t.shape, t.stride()) for t in want]:
        raise Mismatch("its results have other dtypes, shapes or strides than torch's")
    wrong = [~_close(*pair) for pair in zip(got, want)]
    for trial in range(_TRIALS):
        if not any(mask.any() for mask in wrong):
            return
        nudged = _results(lambda *args, trial=trial: evaluate(region, args, _nudging(trial)), region, inputs)
        for mask, ours, exact, moved in zip(wrong, got, want, nudged):
            ours, exact, moved = (t[mask].double() for t in (ours, exact, moved))
            unstable = exact.isfinite() != moved.isfinite()
            mask[mask.clone()] = ~(((ours - exact).abs() <= _SPREADS * (moved - exact).abs()) | unstable)
    for mask, ours, exact in zip(wrong, got, want):
        if mask.any():
            raise Mismatch(
                f"{int(mask.sum())} elements differ from torch's, such as {ours[mask][0]} for {exact[mask][0]}"
            )
