"""Builds the autograd graph for one call of a fragment.

The forward has already run when its outputs are attached. One `Compiled` node computes all the gradients. If there are
several outputs, each is joined to that node by an `OutputEdge`, which is also joined to every output that its own was
computed from. These further edges carry no gradient unless the program observes the gradient of such an output.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.runtime.backward.rerun import GradientObservers
from jitcore.runtime.backward.state import BackwardSpec, BackwardState


class AttachBackward:
    """The function of a trace's `attach_backward` node, which gives a fragment's outputs their `grad_fn`."""

    def __init__(self, spec: BackwardSpec) -> None:
        self.spec = spec

    def __call__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        saved: list[Any],
        rng_states: Any = (),
        numbers: Any = (),
        copies: Sequence[Tensor] = (),
    ) -> None:
        """Attach the outputs of one call.

        `saved` is what the compiled backward reads, and `numbers` are the values of the fragment's symbols. A rerun
        needs `rng_states`, and `copies` of the inputs `spec.copied`, both from before the fragment ran.
        """
        spec = self.spec
        state = BackwardState(spec, inputs, outputs, saved, rng_states, numbers)
        if copies:
            for position, copy in zip(spec.copied, copies):
                state.inputs[position] = copy
        results = [outputs[position] for position in spec.differentiable_outputs]
        tracked = [inputs[position] for position in spec.differentiable_inputs]
        if len(results) == 1:
            Compiled.apply([state, results], *tracked)
        else:
            aliases = Compiled.apply([state, [result.detach() for result in results]], *tracked)
            for index in spec.topological_order:
                upstream = [results[other] for other in spec.tape.ancestor_outputs[index]]
                OutputEdge.apply([state, index, results[index]], aliases[index], *upstream)
        for index in spec.revisited_outputs:
            state.observers[index] = GradientObservers(weakref.ref(results[index]), _torch.hook_table(results[index]))


# Both Functions get their outputs inside a list. Autograd does not look there, and so takes them for new tensors.


class Compiled(torch.autograd.Function):
    """The autograd node that runs a fragment's backward. Users see its name in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, box: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.state, outputs = box
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.state.backward(grads)


class OutputEdge(torch.autograd.Function):
    """The autograd node of one output among several. Its first edge leads to `Compiled`, and the others to outputs."""

    @staticmethod
    def forward(ctx: Any, box: list[Any], *edges: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.state, ctx.index, output = box
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, grads[0], *ctx.state.upstream_gradients(ctx.index, grads[0])
