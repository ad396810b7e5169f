"""Describes the cotangents that turn up in the terms that a backward is compiled for."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from torch import Tensor

from jitcore.ir import layout, sizes, wrapping
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, Sym, Symbol
from jitcore.ir.values import Proxy
from jitcore.lowering.wrappers import Outline

_GAP = -1


class Undescribable(Exception):
    """No expression gives a size."""


@lru_cache(maxsize=1024)
def _explained(shape: Shape, concrete: Shape, strides: Shape) -> Shape | None:
    if shape == concrete:
        return strides
    explained = layout.explain_strides(shape, concrete, strides, lambda dim: _GAP)
    if _GAP not in explained:
        return explained
    # A dimension of size one can have any stride.
    plain = tuple(stride if size > 1 else 1 for size, stride in zip(concrete, strides))
    return None if plain == strides else _explained(shape, concrete, plain)


class Matcher:
    """Collects the plain `tensors` of the cotangents, and makes a copy of one whose strides no expression gives."""

    def __init__(self, values: dict[Symbol, Any]) -> None:
        self.values = values
        self.tensors: list[Tensor] = []
        self.copied = False

    def describe(self, output: Proxy, grad: Tensor | None) -> Shape | Outline | None:
        if grad is None:
            return None
        outline = self._outline(grad, output.shape, output)
        return outline if outline.wrapping else outline.strides

    def _outline(self, tensor: Tensor, shape: Shape, output: Proxy) -> Outline:
        tensor = wrapping.wait(tensor) if wrapping.is_pending(tensor) else tensor
        strides = _explained(shape, tuple(tensor.shape), tensor.stride())
        if not wrapping.is_wrapper(tensor):
            if strides is None:
                tensor, self.copied = tensor.clone(), True
                strides = _explained(shape, tuple(tensor.shape), tensor.stride())
            self.tensors.append(tensor)
        if strides is None:
            raise Undescribable
        parts = wrapping.inner_tensors(tensor)
        inner = tuple(self._outline(part, self._inner_shape(part, shape, output), output) for part in parts)
        return Outline(tensor.dtype, tensor.device, shape, strides, wrapping.Wrapping(tensor) if parts else None, inner)

    def _inner_shape(self, part: Tensor, outer: Shape, output: Proxy) -> Shape:
        """The sizes of what a wrapper holds: as in the forward, or the outer ones, or an equal share of those."""

        def size(dim: int, seen: int) -> Size:
            alike = [member.shape[dim] for member in reversed(output.family) if member.ndim == part.ndim]
            if part.ndim != len(outer) or type(outer[dim]) is not Sym or seen < 2:
                return seen
            whole = outer[dim].at(self.values)
            for candidate in (*alike, outer[dim] // max(whole // seen, 1)):
                if sizes.evaluate(candidate, self.values) == seen:
                    return candidate
            raise Undescribable

        return tuple(size(dim, seen) for dim, seen in enumerate(part.shape))
