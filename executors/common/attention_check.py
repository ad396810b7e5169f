"""Compares the first launch of an attention kernel with torch, which computes its results in chunks of bounded size.

The kernel sums in another order and rounds its weights at another scale, so no element is expected to have torch's
bits. Each result is instead compared as a whole, relative to its largest element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore.executors.common.comparison import Mismatch
from jitcore.executors.common.first_launch import scratch
from jitcore.executors.protocol import Program
from jitcore.executors.torch_eager import evaluate
from jitcore.ir import prims
from jitcore.ir.attention.lowered import SplitForward
from jitcore.kernel.attention import AttentionKernel, BackwardKernel, ForwardKernel

_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-12}
_SPREADS = 4  # a result may also be off by this many times as much as rounding the inputs moves torch's
_TRIALS = 2
_PIECE = 1 << 22  # elements


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield corresponding parts of tensors of one shape, in float32. Each is small, so that no temporary is large."""
    if tensors[0].numel() <= _PIECE:
        yield tuple(tensor.float() for tensor in tensors)
        return
    dim = max(range(tensors[0].ndim), key=tensors[0].size)
    for parts in zip(*(tensor.chunk(2, dim) for tensor in tensors)):
        yield from _pieces(*parts)


def _distance(got: Tensor, want: Tensor) -> float:
    """Return the largest difference. Torch's NaNs do not count, since they may come from a block that is skipped."""
    gaps = (
        torch.where((g == w) | w.isnan(), 0, g - w).abs().nan_to_num(torch.inf, torch.inf)
        for g, w in _pieces(got, want)
    )
    return max(float(gap.max()) for gap in gaps)


def _largest(tensor: Tensor) -> float:
    return max(float(part.nan_to_num(0, 0, 0).abs().max()) for (part,) in _pieces(tensor))


def _nudged(kernel: Any, inputs: Sequence[Any], step: float, seed: int) -> list[Any]:
    """Return the inputs with each element of those that enter a product moved up or down by a relative `step`."""
    generator = torch.Generator(kernel.device).manual_seed(seed)
    moved = [kernel.named.get(name) for name in ("query", "key", "value", "grad_out")]

    def nudge(tensor: Tensor) -> Tensor:
        signs = torch.empty_like(tensor).bernoulli_(generator=generator).mul_(2 * step).sub_(step)
        return signs.mul_(tensor).add_(tensor)

    return [
        nudge(x) if any(proxy is each for each in moved) else x
        for proxy, x in zip((*kernel.region.inputs, *kernel.region.symbols), inputs)
    ]


def _compared_sums(kernel: AttentionKernel) -> list[int]:
    """Return the positions of the inputs that the kernel adds to. Torch sums a half type too coarsely to judge by."""
    if not isinstance(kernel, BackwardKernel):
        return []
    pairs = zip(kernel.inputs.score_operands, kernel.region.nodes[0].args[-1])
    return [
        kernel.region.inputs.index(total) for operand, total in pairs if total and operand.dtype not in prims.HALVES
    ]


def check(program: Program, kernel: AttentionKernel, inputs: Sequence[Any]) -> None:
    """Raise Mismatch unless the Program agrees with torch. The inputs are left as they were."""

    def results(run: Callable[..., Any], given: Sequence[Any]) -> list[Tensor]:
        copies = scratch(kernel.region, given)
        found, step = run(*copies), kernel.region.nodes[0].op.fn
        found = step.merged(*found) if isinstance(step, SplitForward) else found
        return [*found, *(copies[position] for position in _compared_sums(kernel))]

    def in_torch(*given: Any) -> Any:
        return evaluate(kernel.region, given)

    got, want = results(program.trial, inputs), results(in_torch, inputs)
    if not isinstance(kernel, (ForwardKernel, BackwardKernel)):
        if not all(map(torch.equal, got, want)):
            raise Mismatch("it keeps other blocks than torch does")
        return
    dtype = kernel.inputs.query.dtype
    tolerance = _TOLERANCES[torch.float16 if dtype is torch.float32 and kernel.allows_tf32 else dtype]
    excesses = [_distance(ours, theirs) - tolerance * _largest(theirs) for ours, theirs in zip(got, want)]
    del got
    for trial in range(_TRIALS):
        if max(excesses) <= 0:
            return
        spreads = map(_distance, results(in_torch, _nudged(kernel, inputs, tolerance / 4, trial)), want)
        excesses = [0 if e < torch.inf and e <= _SPREADS * spread else e for e, spread in zip(excesses, spreads)]
    if max(excesses) > 0:
        raise Mismatch(f"a result differs from torch's by {max(excesses)} more than rounding explains")
