"""The op that runs `torch.cond` or `torch.while_loop` on recorded bodies.

It calls torch's own operator, so its derivative is eager's too. Only Dynamo's capture of the bodies is left out.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from jitcore._torch import higher_order
from jitcore.ir import codegen
from jitcore.ir.trace import Trace


@dataclass(frozen=True, eq=False)
class ControlFlow:
    """The callable of a node with two bodies: the branches of a `cond`, or the test and the step of a loop.

    Both bodies take some numbers, then what the loop carries if it is a loop, and then the tensors that they read.
    """

    bodies: tuple[Trace, Trace]
    is_loop: bool

    @cached_property
    def _functions(self) -> list[Any]:
        return [*map(codegen.to_function, self.bodies)]

    def __call__(self, subject: Any, tensors: tuple[Any, ...], numbers: tuple[Any, ...]) -> Any:
        """Return a tuple of results. `subject` is the predicate of a `cond`, or what a loop starts with."""
        first, second = (partial(function, *numbers) for function in self._functions)
        if self.is_loop:
            return higher_order.while_loop(lambda *values: first(*values)[0], second, subject, tensors)
        return higher_order.cond(subject, first, second, tensors)
