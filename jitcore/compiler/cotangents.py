"""Describes the real cotangents of a backward pass in symbolic terms, to look up the backward compiled for them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from torch import Tensor

from jitcore.ir import layout, sizes, wrapping
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, Sym, Symbol
from jitcore.ir.values import Proxy
from jitcore.lowering.wrappers import TensorSpec

_GAP = -1  # stands for a stride that does not follow from the sizes


class Undescribable(Exception):
    """Raised when no expression in a fragment's symbols gives a size or a stride of a cotangent."""


@lru_cache(maxsize=1024)
def _symbolic_strides(shape: Shape, concrete: tuple[int, ...], strides: tuple[int, ...]) -> Shape | None:
    """Return the strides of a tensor with `concrete` sizes in terms of its symbolic `shape`, or None if it has gaps."""
    if shape == concrete:
        return strides
    explained = layout.explain_strides(shape, concrete, strides, lambda dim: _GAP)
    if _GAP not in explained:
        return explained
    # A dimension of size one can have any stride.
    plain = tuple(stride if size > 1 else 1 for size, stride in zip(concrete, strides))
    return None if plain == strides else _symbolic_strides(shape, concrete, plain)


class CotangentDescriber:
    """Describes the cotangents of one backward pass, given the `values` that the symbols had in its forward.

    It collects their plain tensors in `tensors`. If no expression gives a tensor's strides, it takes a dense copy
    instead, and sets `copied`.
    """

    def __init__(self, values: dict[Symbol, Any]) -> None:
        self.values = values
        self.tensors: list[Tensor] = []
        self.copied = False

    def describe(self, output: Proxy, grad: Tensor | None) -> Shape | TensorSpec | None:
        """Return the entry of `Cotangents` for an output whose cotangent is `grad`."""
        if grad is None:
            return None
        spec = self._spec(grad, output.shape, output)
        return spec if spec.wrapping else spec.strides

    def _spec(self, tensor: Tensor, shape: Shape, output: Proxy) -> TensorSpec:
        """Describe the cotangent of `output`, or a tensor inside that cotangent, whose symbolic sizes are `shape`."""
        tensor = wrapping.wait(tensor) if wrapping.is_pending(tensor) else tensor
        strides = _symbolic_strides(shape, tuple(tensor.shape), tensor.stride())
        if not wrapping.is_wrapper(tensor):
            if strides is None:
                tensor, self.copied = tensor.clone(), True
                strides = _symbolic_strides(shape, tuple(tensor.shape), tensor.stride())
            self.tensors.append(tensor)
        if strides is None:
            raise Undescribable
        parts = wrapping.inner_tensors(tensor)
        inner = tuple(self._spec(part, self._inner_shape(part, shape, output), output) for part in parts)
        recipe = wrapping.Wrapping(tensor) if parts else None
        return TensorSpec(tensor.dtype, tensor.device, shape, strides, recipe, inner)

    def _inner_shape(self, part: Tensor, outer: Shape, output: Proxy) -> Shape:
        """Return symbolic sizes for a tensor inside a wrapper whose own sizes are `outer`.

        The candidates for a size are those of the tensors in the forward's `output`, and then an equal share of the
        outer size, as a shard has.
        """

        def size(dim: int, actual: int) -> Size:
            if part.ndim != len(outer) or type(whole := outer[dim]) is not Sym or actual < 2:
                return actual
            in_forward = [member.shape[dim] for member in reversed(output.family) if member.ndim == part.ndim]
            shards = max(whole.at(self.values) // actual, 1)
            for candidate in (*in_forward, whole // shards):
                if sizes.evaluate(candidate, self.values) == actual:
                    return candidate
            raise Undescribable

        return tuple(size(dim, actual) for dim, actual in enumerate(part.shape))
