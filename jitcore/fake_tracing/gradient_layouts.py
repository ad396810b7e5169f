"""The strides of gradients. The recording never sees a backward, so where layouts are unusual, eager is asked."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import layout, modes, traits
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import hint, hints
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves, map_leaves, values_in

aten = torch.ops.aten

# On fake tensors autograd uses a second formula for each of these, which lays its result out otherwise.
_TWO_FORMULAS = {
    aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default, aten.prod.default,
    aten.prod.dim_int, aten.ormqr.default, aten.linalg_householder_product.default,
    aten.binary_cross_entropy_with_logits.default,
}  # fmt: skip
# These are too costly to run on zeros, or cannot be.
_NOT_RUN = Trait.CONVOLUTION | Trait.ATTENTION | Trait.EMBEDDING | Trait.TAKES_WORKSPACE | Trait.DRAWS
_LARGEST = 1 << 28  # elements


def _unusual(proxy: Proxy) -> bool:
    shape = hints(proxy.shape)
    return not layout.equivalent(shape, hints(proxy.strides), layout.contiguous_strides(shape))


def needs_eager_autograd(op: Any, fakes: Any, arguments: Any) -> bool:
    tracked = (leaf.requires_grad for leaf in leaves(fakes) if isinstance(leaf, torch.Tensor))
    return op in _TWO_FORMULAS and any(tracked) and any(map(_unusual, values_in(arguments)))


def real_strides(op: Any, arguments: Any) -> tuple[Shape | None, ...]:
    """The strides of a backward op's results on real tensors, or nothing if its fake kernel has to be believed."""
    if not traits.has(op, Trait.BACKWARD) or traits.has(op, _NOT_RUN):
        return ()
    tensors = values_in(arguments)
    usable = all(t.device.type == "cpu" or (t.device.type == "cuda" and torch.cuda.is_initialized()) for t in tensors)
    if not usable or not any(map(_unusual, tensors)):
        return ()
    if any(hint(t.numel) > _LARGEST or t.lazy for t in tensors):
        return ()
    return _run_on_zeros(op, _Arguments(map_leaves(_as_recorded, arguments)))


def _as_recorded(leaf: Any) -> Any:
    return (
        replace(leaf, shape=hints(leaf.shape), strides=hints(leaf.strides)) if isinstance(leaf, Proxy) else hint(leaf)
    )


class _Arguments:
    """Equal to any others with the same layouts and constants."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.key = repr(map_leaves(lambda x: (x.dtype, x.device, x.layout) if isinstance(x, Proxy) else x, tree))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arguments) and self.key == other.key


@lru_cache(maxsize=1024)
def _run_on_zeros(op: Any, arguments: _Arguments) -> tuple[Shape | None, ...]:
    def zeros(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return leaf
        return torch.zeros(layout.span(*leaf.layout), dtype=leaf.dtype, device=leaf.device).as_strided(*leaf.layout)

    try:
        with _torch.without_modes(), modes.mode(grad=False), _torch.below_autograd():
            args, kwargs = map_leaves(zeros, arguments.tree)
            return tuple(None if result is None else result.stride() for result in leaves(op(*args, **kwargs)))
    except RuntimeError:
        return ()
