"""The ops by which a trace holds a call of `backward`, and reads the gradients that the real engine has left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.ir import checks
from jitcore.ir.trace import Kind, Node, Op

Gradients = tuple[Tensor | None, ...]


def _strides_for(leaf: Tensor) -> Sequence[Any] | None:
    """Return the strides that autograd gives the `grad` of a leaf, or None if it makes that contiguous."""
    return leaf.stride() if _torch.is_dense(leaf) else None


def as_gradient(leaf: Tensor, gradient: Tensor) -> Tensor:
    """Return a copy of a gradient, laid out as autograd lays out the `grad` of this leaf."""
    if (strides := _strides_for(leaf)) is None:
        return gradient.clone(memory_format=torch.contiguous_format)
    return gradient.new_empty_strided(leaf.shape, strides).copy_(gradient)


def _has_layout_for(leaf: Tensor, gradient: Tensor) -> bool:
    if (wanted := _strides_for(leaf)) is None:
        return gradient.is_contiguous()
    return all(
        got != 0 if size == 1 else got == stride for size, got, stride in zip(leaf.shape, gradient.stride(), wanted)
    )


def settled(leaves: Sequence[Tensor], found: Gradients, is_held: Callable[[Tensor], bool]) -> Gradients:
    """Return gradients that can become the `grad` of their leaves, since each has the layout and the memory for that.

    `is_held` says whether something other than these gradients has the memory of one.
    """
    sharing = Counter(_torch.storage_id(each) for each in found if each is not None and each.layout is torch.strided)

    def settle(leaf: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout is not torch.strided:
            return gradient
        sharing[memory := _torch.storage_id(gradient)] -= 1
        is_own = not (sharing[memory] or is_held(gradient) or _torch.has_lazy_bits(gradient))
        if is_own and gradient.storage_offset() == 0 and _has_layout_for(leaf, gradient):
            return gradient.detach()
        return as_gradient(leaf, gradient)

    with torch.no_grad():
        return tuple(map(settle, leaves, found))


def gradients(
    roots: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    leaves: Sequence[Tensor],
    retain_graph: bool,
    *,
    absent: Collection[int] = (),
    copies: bool = False,
) -> Gradients:
    """Return what `backward` would add to the `grad` of each leaf. The hooks of the leaves are not called.

    The leaves at the positions `absent` must get none. With `copies`, no gradient is trusted to have its own memory.
    """
    with _torch.without_hooks(leaves):
        found = torch.autograd.grad(roots, leaves, seeds, retain_graph=retain_graph, allow_unused=True)
    if any(found[position] is not None for position in absent):
        raise checks.CheckFailed("a leaf that got no gradient now gets one")
    given = {_torch.storage_id(seed) for seed in seeds if seed is not None}
    return settled(leaves, found, lambda gradient: copies or _torch.storage_id(gradient) in given)


def is_backward(node: Node) -> bool:
    return node.op.fn is gradients


def sets_requires_grad(fn: Any, args: Sequence[Any]) -> bool:
    """Return whether a call turns `requires_grad` of its first argument on or off, and does nothing else."""
    return fn is Tensor.requires_grad_ or (fn is setattr and args[1] == "requires_grad")


def run_engine(accumulated: Sequence[Tensor], *args: Any) -> None:
    """Call the real `backward`. `accumulated` are the tensors of the trace that it may add gradients to."""
    torch.autograd.backward(*args)


def set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = gradient


def serves_engine(node: Node) -> bool:
    return node.op.fn in (run_engine, set_gradient, read_gradient)


def read_gradient(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor | None:
    """Return `tensor.grad` after a real backward, with these strides. If they are None, there must be no gradient."""
    gradient = tensor.grad
    if (gradient is None) != (strides is None):
        raise RuntimeError(
            "the backward in a jitted call gave gradients to other tensors than when it was recorded, and cannot be "
            "undone; call backward outside the jitted function"
        )
    if gradient is not None and strides is not None and gradient.stride() != strides:
        tensor.grad = gradient = checks.conform(gradient, gradient.dtype, tuple(gradient.shape), strides)
    return gradient


def drop_gradients(*leaves: Tensor) -> None:
    for leaf in leaves:
        leaf.grad = None


def backward_begins() -> None:
    """Mark where the nodes of a backward begin in a lowered trace."""


def backward_ends() -> None:
    """Mark where the nodes of a backward end in a lowered trace."""


GRADIENTS, AS_GRADIENT = (Op(f"prims.{fn.__name__}", fn, Kind.SOURCE) for fn in (gradients, as_gradient))
DROP_GRADIENTS = Op("drop_gradients", drop_gradients, Kind.OPAQUE)
BEGINS, ENDS = (Op(f"prims.{fn.__name__}", fn, Kind.LIBRARY, ordered=True) for fn in (backward_begins, backward_ends))
