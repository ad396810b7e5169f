"""Finds the strides that eager gives to gradients.

A recording never sees a backward pass, so it cannot correct the fake kernels of backward ops. Those kernels are trusted
on contiguous arguments. On any others, an elementwise op gets its strides from eager's rule, and the real kernel of a
backward op is run once on zeros to see which strides it gives.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import layout, modes, prims, traits
from jitcore.ir.sizes import hint, hints
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves, map_leaves, values_in

aten = torch.ops.aten

# On fake tensors, autograd differentiates each of these ops by a second formula, which gives other strides.
_TWO_FORMULAS = {
    aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default, aten.prod.default,
    aten.prod.dim_int, aten.ormqr.default, aten.linalg_householder_product.default,
    aten.binary_cross_entropy_with_logits.default,
}  # fmt: skip
# Ops with these traits are too costly to run on zeros, or cannot be run on them.
_NOT_RUN = Trait.CONVOLUTION | Trait.ATTENTION | Trait.EMBEDDING | Trait.TAKES_WORKSPACE | Trait.DRAWS
_MAX_ELEMENTS = 1 << 28  # in an argument of an op that is run on zeros


def _is_noncontiguous(proxy: Proxy) -> bool:
    shape = hints(proxy.shape)
    return not layout.equivalent(shape, hints(proxy.strides), layout.contiguous_strides(shape))


def needs_eager_autograd(op: Any, fakes: Any, arguments: Any) -> bool:
    """Return whether differentiating a forward op on fake tensors could give its gradient other strides than eager's.

    `fakes` holds the op's arguments as fake tensors, and `arguments` holds them as proxies.
    """
    tracked = (leaf.requires_grad for leaf in leaves(fakes) if isinstance(leaf, torch.Tensor))
    return op in _TWO_FORMULAS and any(tracked) and any(map(_is_noncontiguous, values_in(arguments)))


def _elementwise_strides(op: Any, arguments: Any) -> tuple[tuple[int, ...], ...]:
    """Return the strides of an elementwise op's result if it casts an operand, and else `()`.

    A fake kernel first casts its operands to float32 or to their common dtype. That fills in a broadcast operand, which
    then affects the result's strides. Eager makes such a copy only on the CPU, and only of an operand of another dtype.
    """
    operands = [_as_recorded(leaf) for leaf in leaves(arguments) if isinstance(leaf, Proxy) and leaf.ndim]
    promoted = operands[1:] if op is aten.where.self and arguments[0][0].ndim else operands
    if len(operands) < 2 or not promoted or not any(map(_is_noncontiguous, operands)):
        return ()
    common = reduce(torch.promote_types, (operand.dtype for operand in promoted))
    if common not in prims.HALVES and all(operand.dtype is common for operand in promoted):
        return ()

    def as_read(operand: Proxy) -> layout.Layout:
        is_copied = operand.device.type == "cpu" and operand in promoted and operand.dtype is not common
        return operand.shape, layout.preserved_strides(*operand.layout) if is_copied else operand.strides

    shape = layout.broadcast_shape(*(operand.shape for operand in operands))
    return (hints(layout.pointwise_strides(shape, [*map(as_read, operands)])),)


def real_strides(op: Any, arguments: Any) -> tuple[tuple[int, ...] | None, ...]:
    """Return the strides of each result of a backward op on real tensors, or `()` if its fake kernel must be trusted.

    `arguments` is the op's `(args, kwargs)`, with proxies for tensors.
    """
    if traits.has(op, Trait.POINTWISE) and not traits.has(op, Trait.BACKWARD | Trait.OWN_LAYOUT | Trait.CUSTOM):
        return _elementwise_strides(op, arguments)
    if not traits.has(op, Trait.BACKWARD | Trait.FFT) or traits.has(op, _NOT_RUN):
        return ()
    tensors = values_in(arguments)
    usable = all(t.device.type == "cpu" or (t.device.type == "cuda" and torch.cuda.is_initialized()) for t in tensors)
    # An FFT permutes even a contiguous argument, and its fake kernel in older versions of torch does so differently.
    if not usable or not (traits.has(op, Trait.FFT) or any(map(_is_noncontiguous, tensors))):
        return ()
    if any(hint(t.numel) > _MAX_ELEMENTS or t.lazy for t in tensors):
        return ()
    return _run_on_zeros(op, _Arguments(map_leaves(_as_recorded, arguments)))


def _as_recorded(leaf: Any) -> Any:
    """Return a proxy or a number with each symbol replaced by its recorded value."""
    if isinstance(leaf, Proxy):
        return replace(leaf, shape=hints(leaf.shape), strides=hints(leaf.strides))
    return hint(leaf)


class _Arguments:
    """An op's arguments as a cache key, which compares the constants and each proxy's dtype, device and layout."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.key = repr(map_leaves(lambda x: (x.dtype, x.device, x.layout) if isinstance(x, Proxy) else x, tree))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arguments) and self.key == other.key


@lru_cache(maxsize=1024)
def _run_on_zeros(op: Any, arguments: _Arguments) -> tuple[tuple[int, ...] | None, ...]:
    """Run an op on real tensors of zeros. Return the strides of each result, or `()` if the op raises."""

    def zeros(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return leaf
        shape, strides = hints(leaf.shape), hints(leaf.strides)
        memory = torch.zeros(hint(layout.span(shape, strides)), dtype=leaf.dtype, device=leaf.device)
        return memory.as_strided(shape, strides)

    try:
        with _torch.without_modes(), modes.mode(grad=False), _torch.below_autograd():
            args, kwargs = map_leaves(zeros, arguments.tree)
            return tuple(None if result is None else result.stride() for result in leaves(op(*args, **kwargs)))
    except RuntimeError:
        return ()
