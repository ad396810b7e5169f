"""Keeps eager's behaviour in the places where ATen takes another path on fake tensors or under a dispatch mode.

ATen asks `isTensorSubclassLike` before it reads a value or writes in place. Most of those places only choose between
an in-place op and its functional form, which give the same values. These are the others:

- `one_hot` compares with a range and no longer checks its labels. `one_hot` below takes its place.
- `quantile` and `nanquantile` no longer check that a tensor `q` lies between 0 and 1. They stay opaque. From torch
  2.14 on, so do those with a number for `q`. They sort where eager selects, and pick others among equal elements.
- `svdvals`, `eigvals` and `eigvalsh` also compute the vectors, by a slower algorithm. They stay opaque.
- The derivative of `eig` no longer checks that the loss is independent of the vectors' phases. It stays opaque.
- The derivatives of `prod` and `cumprod` assume zeros, which changes infinities and NaNs. They stay opaque.
- The derivative of a whole tensor's `max`, `min` or `median` multiplies by a mask, where the CPU selects with it.
  `masks_a_gradient` finds that product.
- From torch 2.14 on, the derivatives of `maximum`, `clamp` and their like fill a contiguous copy, where eager fills in
  place. `fills_a_gradient` finds that op.
- A few derivatives give other strides, and stay opaque if their arguments are not contiguous.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.fake_tracing.gradient_layouts import is_noncontiguous
from jitcore.ir import traits, wrapping
from jitcore.ir.values import leaves, values_in

aten = torch.ops.aten
_FROM_2_14 = torch.__version__ >= "2.14"

_COMPUTES_VECTORS = ("_linalg_svd", "_linalg_eigh", "linalg_eig")
_OTHER_DERIVATIVE = ("prod", "cumprod", "cumprod_", "linalg_eig")
_OTHER_GRADIENT_STRIDES = {
    aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default, aten.ormqr.default,
    aten.linalg_householder_product.default, aten.binary_cross_entropy_with_logits.default,
}  # fmt: skip
# The nodes of autograd's graph that share a gradient among the elements that equal the result.
_SHARING_STEPS = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")
# Those that share a gradient between two operands that are equal.
_TYING_STEPS = (
    "MaximumBackward0", "MinimumBackward0", "FmaxBackward0", "FminBackward0", "ClampBackward0", "ClampMinBackward1",
    "ClampMaxBackward1",
) if _FROM_2_14 else ()  # fmt: skip


def reason_to_stay_opaque(op: Any, fakes: Any, arguments: Any) -> str | None:
    """Return how a forward op or its derivative would differ from eager's on fake tensors, or None if neither would.

    `fakes` holds the op's arguments as fake tensors, and `arguments` holds them as proxies.
    """
    name = traits.name(op)
    if not (torch.is_grad_enabled() and any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(fakes))):
        return f"{op} may compute vectors that eager does not" if name in _COMPUTES_VECTORS else None
    if name in _OTHER_DERIVATIVE:
        return f"the derivative of {op} looks at values"
    if op in _OTHER_GRADIENT_STRIDES and any(map(is_noncontiguous, values_in(arguments))):
        return f"{op} would give its gradient other strides"
    return None


def looks_at_values(fn: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a torch function reads values in eager and not on fake tensors, with no sign in its ops."""
    if traits.name(fn) not in ("quantile", "nanquantile"):
        return False
    return _FROM_2_14 or isinstance(args[1] if args[1:] else kwargs["q"], Tensor)


def masks_a_gradient(op: Any, args: Any) -> bool:
    """Return whether an op of a backward multiplies a mask by a gradient, where eager selects with that mask.

    The product would turn an infinite gradient into NaN for all the elements that the mask leaves out.
    """
    if op is not aten.mul.Tensor or args[0].dtype is not torch.bool or args[0].device.type != "cpu":
        return False
    return type(_torch.current_autograd_node()).__name__ in _SHARING_STEPS


def fills_a_gradient(op: Any) -> bool:
    """Return whether an op of a backward fills a copy of a gradient, where eager fills it in place."""
    return op is aten.masked_fill.Scalar and type(_torch.current_autograd_node()).__name__ in _TYING_STEPS


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Return `F.one_hot` as a scatter, which is how eager computes it, and which checks the labels on the device."""
    if num_classes == -1 or wrapping.is_wrapper(input):  # eager does not check a subclass either
        return torch.nn.functional.one_hot(input, num_classes)
    return input.new_zeros((*input.shape, num_classes)).scatter(-1, input.unsqueeze(-1), 1)
