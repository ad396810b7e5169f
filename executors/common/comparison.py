"""Compares an executor's results with torch's, allowing for rounding.

Each element is first compared within a tolerance. Where that fails, torch computes its results again with some values
nudged by as much as rounding could move them. How far that moves an element, through cancellation or across a
discontinuity, widens the tolerance for that element alone.

`KernelBounds` and `nudge_primitives` serve fused kernels, and `OpBounds` and `nudge_input` serve claimed ops.
`torch.testing.assert_close` cannot do this job, because it has one tolerance for a whole tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.executors.torch_eager import Adjust
from jitcore.ir import prims
from jitcore.ir.trace import Node

_SPREADS = 4  # an element may be off by this many times as much as a nudge moves it
_SUMS = ("sum", "cumsum", "partial_sums")
# How far the result of each inexact primitive is nudged, in units in the last place. Arithmetic is correctly rounded,
# but may round the other way once its operands have moved.
_PRIMITIVE_ULPS = {
    **dict.fromkeys((*prims.TRANSCENDENTAL, "logistic2", *_SUMS), 16),
    **dict.fromkeys(("add", "sub", "mul", "fma", "div", "sqrt"), 1),
}
_NARROWED = {"tf32": 2.0**-10, "bf16": 2.0**-7}  # a unit in the last place, under each reduced precision of float32
_PRODUCT_PIECE = 1 << 21  # the weights that are widened at a time
_INPUT_ULPS = 16  # how far the inputs of a claimed op are nudged
_OP_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}  # narrower types get two units in the last place


class Mismatch(Exception):
    """An executor's results differ from torch's."""


class Bounds(Protocol):
    """The rules for how far a result may be from torch's. Both methods return a mask of the elements that pass."""

    def close(self, got: Tensor, want: Tensor) -> Tensor:
        """Return which elements are within the plain tolerance."""

    def explained(self, got: Tensor, want: Tensor, nudged: Tensor) -> Tensor:
        """Return which elements are off by no more than rounding explains, given torch's result after a nudge."""


def compare(got: Sequence[Tensor], want: Sequence[Tensor], trials: Iterable[Sequence[Tensor]], bounds: Bounds) -> None:
    """Raise Mismatch if an element of `got` is neither close to `want` nor explained by one of the `trials`.

    Each trial is torch's results after another nudge. Trials are drawn only while some element is still unexplained.
    """
    masks = (~bounds.close(ours, exact) for ours, exact in zip(got, want))
    wrong = {n: mask for n, mask in enumerate(masks) if mask.any()}
    if not wrong:
        return
    for nudged in trials:
        for n, mask in wrong.items():
            mask[mask.clone()] = ~bounds.explained(got[n][mask], want[n][mask], nudged[n][mask])
        wrong = {n: mask for n, mask in wrong.items() if mask.any()}
        if not wrong:
            return
    n, mask = next(iter(wrong.items()))
    raise Mismatch(f"{int(mask.sum())} elements differ from torch's, such as {got[n][mask][0]} for {want[n][mask][0]}")


class KernelBounds:
    """The bounds for a fused kernel: integers must be equal, and floats within a few units in the last place."""

    ULPS = 4
    TRIALS = 12

    def close(self, got: Tensor, want: Tensor) -> Tensor:
        if not want.is_floating_point():
            return got == want
        info = torch.finfo(want.dtype)
        if want.dtype in prims.FLOAT8:  # it has so few digits that only the next value may pass
            return torch.isclose(got.float(), want.float(), rtol=info.eps, atol=info.tiny * info.eps, equal_nan=True)
        return torch.isclose(got, want, rtol=self.ULPS * info.eps, atol=info.tiny, equal_nan=True)

    def explained(self, got: Tensor, want: Tensor, nudged: Tensor) -> Tensor:
        got, want, nudged = got.double(), want.double(), nudged.double()
        unstable = want.isfinite() != nudged.isfinite()
        return ((got - want).abs() <= _SPREADS * (nudged - want).abs()) | unstable


class OpBounds:
    """The bounds for a claimed op, relative to an element's size plus the median size in its tensor.

    They are wider than a kernel's, because only the op's result is known and not how the executor computes it. The
    least precise of `dtypes`, the types in which the op may compute, sets the tolerance.
    """

    TRIALS = 8

    def __init__(self, dtypes: Iterable[torch.dtype]) -> None:
        real = [dtype.to_real() for dtype in dtypes if _is_inexact(dtype)]
        self.tolerance = max((_OP_TOLERANCES.get(dtype) or 2 * torch.finfo(dtype).eps for dtype in real), default=0.0)

    def close(self, got: Tensor, want: Tensor) -> Tensor:
        if not _is_inexact(want.dtype):
            return got == want
        magnitudes = _widened(want).abs()
        typical = float(magnitudes[magnitudes.isfinite()].median().nan_to_num())
        floor = self.tolerance * typical + torch.finfo(want.dtype).tiny
        return torch.isclose(_widened(got), _widened(want), rtol=self.tolerance, atol=floor, equal_nan=True)

    def explained(self, got: Tensor, want: Tensor, nudged: Tensor) -> Tensor:
        if not _is_inexact(want.dtype):
            return got == nudged
        got, want, nudged = map(_widened, (got, want, nudged))
        spread = (nudged - want).abs()
        return spread.isfinite() & ((got - want).abs() <= _SPREADS * spread)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _widened(tensor: Tensor) -> Tensor:
    """Return the tensor in float32 if it has a narrower floating-point type."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _relative_step(dtype: torch.dtype, ulps: int) -> float:
    """Return the relative size of a nudge. A half result is a rounded float32 one, so it moves by one unit at most."""
    return torch.finfo(dtype).eps * (1 if dtype in prims.HALVES else ulps)


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return 1 or -1 for each element of a tensor, on its device."""
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return 1 - 2 * bits.to(like.device)


def nudge_primitives(trial: int) -> Adjust:
    """Return a function that nudges the result of each inexact primitive of a region.

    Trial 0 moves every element up, trial 1 moves every element down, and later trials choose at random for each.
    """
    generator = torch.Generator().manual_seed(trial)

    def nudge(node: Node, args: list[Any], result: Tensor) -> Tensor:
        name = prims.short_name(node.op)
        if name == "matmul":
            return _moved(result, _product_error(result, *args), trial, generator)
        if not result.is_floating_point() or name not in _PRIMITIVE_ULPS:
            return result
        # Adding in another order gives an error in proportion to the terms, and not to their sum.
        if name in _SUMS:
            scale = node.op.fn(args[0].abs(), args[1])
        elif name in ("add", "sub"):
            scale = abs(args[0]) + abs(args[1])
        elif name == "fma":
            scale = abs(args[0] * args[1]) + abs(args[2])
        else:
            scale = result.abs()
        return _moved(result, scale * _relative_step(result.dtype, _PRIMITIVE_ULPS[name]), trial, generator)

    return nudge


def _moved(result: Tensor, distance: Tensor, trial: int, generator: torch.Generator) -> Tensor:
    """Return a result with each element moved by its `distance`, in the direction that the trial gives it."""
    sign = _random_signs(result, generator) if trial > 1 else 1 - 2 * trial
    return torch.where(distance.isfinite(), result + sign * distance, result)


def _product_error(result: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Return how far rounding may move each element of a matrix product.

    The errors of its many terms are independent, so they add up as the root of the sum of their squares. A bound that
    added their sizes would be larger than the result itself. Torch's library may round its operands to TF32 or to
    bfloat16, if the program has allowed that.
    """
    squares, depth = left.double().square(), left.shape[-1]
    pieces = right.split(max(1, _PRODUCT_PIECE // right[..., 0].numel()), -1)
    size = torch.cat([squares @ piece.double().square() for piece in pieces], -1).sqrt() + result.abs()
    step = torch.finfo(result.dtype).eps
    if result.dtype is torch.float32:
        step = max(
            step * max(_PRIMITIVE_ULPS["sum"], depth**0.5), _NARROWED.get(_torch.matmul_precision(result.device), 0)
        )
    return ((size if bias is None else size + bias.abs()) * step).to(result.dtype)


def nudge_input(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Return an input of a claimed op with each element moved up or down at random, as rounding might have moved it."""
    if tensor.dtype not in prims.FLOATS:
        return tensor
    moved = tensor - tensor * _relative_step(tensor.dtype, _INPUT_ULPS) * _random_signs(tensor, generator)
    return torch.where(moved.isfinite(), moved, tensor)


def nudge_result(tensor: Tensor, is_product: bool, generator: torch.Generator) -> Tensor:
    """Return an op's result, nudged like an input. Whole numbers, such as counts, are taken to be exact."""
    moved = nudge_input(tensor, generator)
    if is_product and tensor.dtype is torch.float32:
        moved += tensor * _NARROWED.get(_torch.matmul_precision(tensor.device), 0) * _random_signs(tensor, generator)
    return torch.where(tensor == tensor.round(), tensor, moved)
