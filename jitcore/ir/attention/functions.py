"""The recorded form of a score function or a mask function.

Such a function is called for one *point*: a batch, a head, a query's position and a key's position, each as a tensor of
one number. A score function takes the score first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from jitcore._torch import flex
from jitcore.ir import codegen
from jitcore.ir.trace import Trace

Operands = tuple[Any, ...]  # tensors and numbers
POSITIONS = ("b", "h", "i", "j")


def tensors_in(operands: Operands) -> tuple[torch.Tensor, ...]:
    return tuple(operand for operand in operands if isinstance(operand, torch.Tensor))


class _ContiguousGradient(torch.autograd.Function):
    """The identity, with the layout that torch's operator gives to the gradient of a captured tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad.contiguous()


@dataclass(frozen=True, eq=False)
class PointFunction:
    """A function of one point, in two parts.

    `prologue` does the work that is the same at every point. It takes what the function has captured, and returns the
    *operands*. `body` takes the point and then the operands.
    """

    prologue: Trace
    body: Trace

    @property
    def traces(self) -> tuple[Trace, ...]:
        """The parts that do anything."""
        return (self.prologue, self.body) if self.prologue.nodes else (self.body,)

    @property
    def takes_score(self) -> bool:
        return len(self.body.inputs) - len(self.prologue.outputs) > len(POSITIONS)

    @cached_property
    def _prologue(self) -> Callable[..., Operands]:
        return codegen.to_function(self.prologue)

    @cached_property
    def at_point(self) -> Callable[..., tuple[Any]]:
        """The body as a function, which returns a tuple of one result."""
        return codegen.to_function(self.body)

    def operands(self, captured: Sequence[Any]) -> Operands:
        """Run the prologue, and return the operands."""
        if not self.prologue.nodes:
            return self._prologue(*captured)
        captured = [_ContiguousGradient.apply(x) if getattr(x, "requires_grad", False) else x for x in captured]
        with flex.tensor_lookups():
            return self._prologue(*captured)

    def bound(self, operands: Operands) -> tuple[Callable[..., Any], tuple[torch.Tensor, ...]]:
        """Return a function that takes a point and then some tensors, and those tensors. It holds the other operands.

        Torch finds the gradient of an operand only through a lookup, so one without dimensions is given one.
        """
        places = [n for n, operand in enumerate(operands) if isinstance(operand, torch.Tensor)]
        widened = {n for n in places if operands[n].requires_grad and not operands[n].ndim}
        numbers = [None if n in places else operand for n, operand in enumerate(operands)]
        count = len(POSITIONS) + self.takes_score

        def function(*args: Any) -> Any:
            given = dict(zip(places, args[count:]))
            # Torch 2.10 takes only a tensor for the index of a lookup.
            given.update({n: given[n][torch.zeros((), dtype=torch.int64, device=given[n].device)] for n in widened})
            return self.at_point(*args[:count], *(given.get(n, number) for n, number in enumerate(numbers)))[0]

        return function, tuple(operands[n].unsqueeze(0) if n in widened else operands[n] for n in places)

    def over(self, positions: Sequence[torch.Tensor], operands: Operands) -> torch.Tensor:
        """Return the result at each combination of four vectors of positions. A score function is given zeros."""
        scores = [torch.zeros([p.size(0) for p in positions], device=positions[0].device)] if self.takes_score else []
        mapped = flex.over_positions(lambda *point: self.at_point(*point, *operands)[0], takes_score=self.takes_score)
        with flex.tensor_lookups():
            return mapped(*scores, *positions)
