"""Finds the strides that eager gives to gradients.

A recording never sees a backward pass, so it cannot correct the fake kernels of backward ops. Those kernels are trusted
on contiguous arguments. On any others, an elementwise op gets its strides from eager's rule, and the real kernel of a
backward op is run once on zeros to see which strides it gives.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch

from jitcore.fake_tracing.zeros import as_recorded, run_on_zeros
from jitcore.ir import layout, prims, traits
from jitcore.ir.sizes import hints
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves, values_in

aten = torch.ops.aten

# Ops with these traits are too costly to run on zeros, or cannot be run on them.
_NOT_RUN = Trait.CONVOLUTION | Trait.ATTENTION | Trait.EMBEDDING | Trait.TAKES_WORKSPACE | Trait.DRAWS


def is_noncontiguous(proxy: Proxy) -> bool:
    """Return whether a tensor was not contiguous in the recorded call."""
    shape = hints(proxy.shape)
    return not layout.equivalent(shape, hints(proxy.strides), layout.contiguous_strides(shape))


def _elementwise_strides(op: Any, arguments: Any) -> tuple[tuple[int, ...], ...]:
    """Return the strides of an elementwise op's result if it casts an operand, and else `()`.

    A fake kernel first casts its operands to float32 or to their common dtype. That fills in a broadcast operand, which
    then affects the result's strides. Eager makes such a copy only on the CPU, and only of an operand of another dtype.
    """
    operands = [as_recorded(leaf) for leaf in leaves(arguments) if isinstance(leaf, Proxy) and leaf.ndim]
    promoted = operands[1:] if op is aten.where.self and arguments[0][0].ndim else operands
    if len(operands) < 2 or not promoted or not any(map(is_noncontiguous, operands)):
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
    # An FFT permutes even a contiguous argument, and its fake kernel in older versions of torch does so differently.
    if not (traits.has(op, Trait.FFT) or any(map(is_noncontiguous, values_in(arguments)))):
        return ()
    return run_on_zeros(op, arguments).strides
