"""The op that stands for `flex_attention` in a source trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from jitcore._torch import flex
from jitcore.ir import modes, wrapping
from jitcore.ir.attention.chunks import Attention, Inputs, empty_like
from jitcore.ir.attention.functions import tensors_in


class Implementation(Protocol):
    """The two directions of attention. `Attention` describes them."""

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]: ...

    def backward(self, inputs: Inputs, outcome: Sequence[Any], sums: Sequence[Tensor | None]) -> Sequence[Any]: ...


class _WithoutValues:
    """The implementation for fake and meta tensors, which only makes results."""

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        query, wide = inputs.query, torch.promote_types(inputs.query.dtype, torch.float32)
        return empty_like(inputs.result_shape, query), *(query.new_empty(query.shape[:3], dtype=wide) for _ in "lm")

    def backward(self, inputs: Inputs, outcome: Sequence[Any], sums: Sequence[Tensor | None]) -> Sequence[Any]:
        return [*map(empty_like, inputs.gradient_shapes, inputs[:3])]


class _NotDifferentiable(torch.autograd.Function):
    """Gives a gradient of attention the history that it has in eager, which raises in a second backward."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, result: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError("the backward of flex_attention cannot be differentiated")


class _Differentiable(torch.autograd.Function):
    """Gives an Implementation the derivative of attention. It takes the fields of `Inputs` as one flat list."""

    @staticmethod
    def forward(ctx: Any, implementation: Implementation, operand_count: int, *flat: Any) -> tuple[Tensor, ...]:
        result, logsumexp, maxima = implementation.forward(_unflattened(flat, operand_count))
        ctx.implementation, ctx.operand_count = implementation, operand_count
        ctx.numbers = [None if isinstance(item, Tensor) else item for item in flat]
        ctx.save_for_backward(result, logsumexp, *(item if isinstance(item, Tensor) else None for item in flat))
        ctx.mark_non_differentiable(maxima)
        ctx.set_materialize_grads(False)
        return result, logsumexp, maxima

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_logsumexp: Any, _: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad():
            found = _Differentiable._gradients(ctx, grad, grad_logsumexp, *saved)
        if torch.is_grad_enabled():
            found = [None if each is None else _NotDifferentiable.apply(each, saved[0]) for each in found]
        return None, None, *found

    @staticmethod
    def _gradients(
        ctx: Any, grad: Any, grad_logsumexp: Any, result: Tensor, logsumexp: Tensor, *saved: Any
    ) -> list[Any]:
        inputs = _unflattened([n if t is None else t for t, n in zip(saved, ctx.numbers)], ctx.operand_count)
        sums = [
            t.new_zeros(t.shape, dtype=torch.promote_types(t.dtype, torch.float32)) if is_needed else None
            for t, is_needed in zip(inputs.score_operands, ctx.needs_input_grad[6:])
        ]
        outcome = result, logsumexp, torch.zeros_like(result) if grad is None else grad, grad_logsumexp
        with modes.mode(autocast=()):
            found = ctx.implementation.backward(inputs, outcome, sums)
        gradients = [g if g is None or g.shape[0] == t.shape[0] else g.sum(0, True) for g, t in zip(found, inputs[:3])]
        of_operands = (None if total is None else total.to(t.dtype) for total, t in zip(sums, inputs.score_operands))
        return [*gradients, None, *of_operands, *(None for _ in inputs.mask_operands)]


def _unflattened(flat: Sequence[Any], operand_count: int) -> Inputs:
    query, key, value, scale, *operands = flat
    return Inputs(query, key, value, scale, tuple(operands[:operand_count]), tuple(operands[operand_count:]))


def differentiably(implementation: Implementation, inputs: Inputs) -> tuple[Tensor, ...]:
    """Run an implementation's forward, so that autograd will run its backward."""
    flat = *inputs[:4], *inputs.score_operands, *inputs.mask_operands
    return _Differentiable.apply(implementation, len(inputs.score_operands), *flat)


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    is_cast = device in modes.AUTOCAST_DEVICES and torch.is_autocast_enabled(device)
    is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast and is_eligible else tensor


@dataclass(frozen=True, eq=False)
class FlexAttention:
    """The callable of the node, which gives the result, the logsumexp and the maxima of the scores.

    It takes query, key, value and scale, and then a tuple of what each of the two functions has captured.
    """

    attention: Attention

    def inputs(self, query: Any, key: Any, value: Any, scale: Any, of_score: Any, of_mask: Any) -> Inputs:
        """Return the inputs of attention, after autocast and the prologues of the functions."""
        query, key, value = map(_autocast, (query, key, value))
        with modes.mode(autocast=()):
            operands = self.attention.score.operands(of_score), self.attention.mask.operands(of_mask)
        return Inputs(query, key, value, scale, *operands)

    def is_ordinary(self, inputs: Inputs) -> bool:
        """Return whether the tensors are plain and not empty, and torch's operator would not refuse them."""
        differentiable = tensors_in((*inputs[:3], *inputs.score_operands))
        of_mask = tensors_in(inputs.mask_operands)
        if any(map(wrapping.is_wrapper, (*differentiable, *of_mask))) or any(t.requires_grad for t in of_mask):
            return False
        needs_backward = torch.is_grad_enabled() and any(t.requires_grad for t in differentiable)
        if needs_backward and not flex.has_backward_blocks(self.attention.blocks):
            return False
        query, key, value = inputs[:3]
        shapes_fit = key.shape[:3] == value.shape[:3] and (key.shape[0] == 1 or key.shape[0] == query.shape[0])
        return shapes_fit and all(tensor.numel() for tensor in inputs[:3])

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        inputs = self.inputs(*args)
        # One of torch's tracers, as in the backward of a `cond`, has to see the operator itself.
        is_real = type(inputs.query) in (Tensor, torch.nn.Parameter)
        return self._run(inputs, self.attention if is_real else None)

    def without_values(self, *args: Any) -> tuple[Tensor, ...]:
        """Return results like those of a call, for a recording on fake or meta tensors."""
        return self._run(self.inputs(*args), _WithoutValues())

    def _run(self, inputs: Inputs, implementation: Implementation | None) -> tuple[Tensor, ...]:
        with modes.mode(autocast=()):
            if implementation and self.is_ordinary(inputs):
                return differentiably(implementation, inputs)
            return self.attention.whole(inputs)
