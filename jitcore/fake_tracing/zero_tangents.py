"""Does on fake tensors what torch does with the tensors that it has marked as all zeros.

Forward-mode AD gives a constant such a tensor as its tangent, and so do a few derivatives. Eager skips the arithmetic
on it, so that its product with an infinity is 0. A fake tensor cannot keep the mark, since a view of it would not be
fake. So it is an ordinary tensor of zeros here, and the mark is kept by its storage.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch import transforms
from jitcore.ir import traits
from jitcore.ir.traits import Trait
from jitcore.ir.values import leaves, map_leaves

aten = torch.ops.aten
_INNER_PRODUCTS = (aten.dot.default, aten.vdot.default)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar, aten.linalg_cross.default, *_INNER_PRODUCTS)
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}


class ZeroTangents:
    """The marked fake tensors of one tracer, which keeps them alive."""

    def __init__(self) -> None:
        self._storages: set[int] = set()

    def __contains__(self, leaf: Any) -> bool:
        return bool(self._storages) and isinstance(leaf, Tensor) and _torch.storage_id(leaf) in self._storages

    def concern(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether `run` has to take the place of a call. A tensor that the call writes loses its mark."""
        if func is transforms.ZERO_TANGENT:
            return True
        if not self._storages or traits.has(func, Trait.VIEW):
            return False
        self._storages.difference_update(map(_torch.storage_id, traits.written_arguments(func, args, kwargs)))
        return any(leaf in self for leaf in leaves(args))

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call as the ops that eager runs for it. The tracer has to be active, so that it records them."""
        if func is transforms.ZERO_TANGENT:
            return self._marked(aten.zeros.default(*args, **kwargs))
        are_zero = [arg in self for arg in args]
        is_product = func in _PRODUCTS or (func is aten.div.Tensor and not are_zero[1])
        if is_product or (func in _SIGNS and all(are_zero)):
            shape, dtype = _result_of(args[:2])
            device = args[are_zero.index(True)].device
            return self._marked(
                aten.zeros.default(() if func in _INNER_PRODUCTS else shape, dtype=dtype, device=device)
            )
        if func in _SIGNS and isinstance(other := args[are_zero.index(False)], Tensor):
            shape, dtype = _result_of(args)
            copy = transforms.CAST(aten.expand.default(other, shape), dtype=dtype)
            factor = _SIGNS[func] * kwargs.get("alpha", 1) if are_zero[0] else 1
            return copy if type(factor) is int and factor == 1 else aten.mul.Tensor(copy, factor)
        return func(*map_leaves(self._materialised, args), **kwargs)

    def _marked(self, zeros: Tensor) -> Tensor:
        self._storages.add(_torch.storage_id(zeros))
        return zeros

    def _materialised(self, leaf: Any) -> Any:
        if leaf not in self:
            return leaf
        return aten.expand.default(aten.zeros.default([], dtype=leaf.dtype, device=leaf.device), leaf.shape)


def _result_of(args: Any) -> tuple[Any, torch.dtype]:
    """Return the shape and the dtype of the result of an arithmetic op."""
    shape = torch.broadcast_shapes(*(arg.shape for arg in args if isinstance(arg, Tensor)))
    examples: dict[Any, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0}
    return shape, torch.result_type(*(examples.get(type(arg), arg) for arg in args))
