"""Builds the autograd graph for one call of a fragment.

The forward has already run when its outputs are attached. With one output and few gradients, a single `Compiled` node
computes them all. Otherwise the backward is a chain. Each output has an `OutputEdge`, which takes its cotangent, and
each group of inputs has a `Link`, which hands over their gradients. The edges between these nodes carry no gradient,
and only tell the engine what has to run before what. An `OutputEdge` is also joined to the outputs that its own was
computed from. Those edges carry a gradient if the program observes the gradient of such an output.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch.autograd import sequence_number
from jitcore.runtime.backward.chain import Chain
from jitcore.runtime.backward.links import LinkSpec
from jitcore.runtime.backward.rerun import GradientObservers
from jitcore.runtime.backward.state import FREED, BackwardSpec, BackwardState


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
    ) -> tuple[Tensor, ...]:
        """Attach the outputs of one call, and return a view of each that is a view in eager.

        Autograd treats a later write to a view in its own way: it drops the view's hooks, for instance.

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
        links = spec.links_in_order if len(tracked) > 1 and _torch.has_hooks(tracked) else spec.links
        if len(results) == 1 == len(links):
            Compiled.apply([state, results[0]], *tracked)
            if spec.tape.views:
                results[0] = results[0][...]
        else:
            self._attach_chain(Chain(state), links, tracked, results)
        for index in spec.revisited_outputs:
            result = results[index]
            state.observers[index] = GradientObservers(
                weakref.ref(result), _torch.hook_table(result), sequence_number(result.grad_fn)
            )
        return tuple(map(results.__getitem__, spec.tape.views))

    def _attach_chain(
        self, chain: Chain, links: Sequence[LinkSpec], tracked: list[Tensor], results: list[Tensor]
    ) -> None:
        """Make the nodes of a chain. Of those that are ready, the engine runs the one that was made last."""
        tape = self.spec.tape
        tokens: list[list[Tensor]] = [[] for _ in results]
        for link in reversed(links):
            token = Link.apply(
                [chain, link, results[link.outputs[0]].detach()], *(tracked[index] for index in link.inputs)
            )
            for index in link.outputs:
                tokens[index].append(token)
        for index in tape.output_order:
            parents = [results[other] for other in tape.parent_outputs[index]]
            OutputEdge.apply([chain, index, results[index], len(tokens[index])], *parents, *tokens[index])
            if index in tape.views:
                results[index] = results[index][...]


# These Functions get their outputs inside a list. Autograd does not look there, and so takes them for new tensors.


class Compiled(torch.autograd.Function):
    """The autograd node that runs the whole backward of a fragment. Users see its name in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, box: list[Any], *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.state, output = box
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.state.backward(grads, None if _torch.is_whole_pass() else _torch.wanted_inputs(ctx))


class Link(torch.autograd.Function):
    """The autograd node of some inputs in a chain. Its result is a token, which gives other nodes an edge to it."""

    @staticmethod
    def forward(ctx: Any, box: list[Any], *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.link, token = box
        ctx.chain.link_nodes.append((ctx.link, weakref.ref(ctx)))
        return token

    @staticmethod
    def backward(ctx: Any, *nothing: None) -> tuple[Tensor | None, ...]:
        return None, *ctx.chain.gradients(ctx.link, ctx)


class OutputEdge(torch.autograd.Function):
    """The autograd node of one output in a chain. Its edges lead to other outputs, and then to links."""

    @staticmethod
    def forward(ctx: Any, box: list[Any], *edges: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.index, output, ctx.links = box
        ctx.chain.output_nodes[ctx.index] = weakref.ref(ctx)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.chain.arrive(ctx.index, grads[0])
        return None, *ctx.chain.state.upstream_gradients(ctx.index, grads[0]), *[None] * ctx.links


class Spent(torch.autograd.Function):
    """The autograd node of a result whose history a backward inside the call has already freed."""

    @staticmethod
    def forward(ctx: Any, box: list[Tensor], leaf: Tensor) -> Tensor:
        return box[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        raise RuntimeError(FREED)


def mark_spent(*outputs: Tensor) -> None:
    """Give each output a history that requires grad, as in eager, and through which a backward raises."""
    leaf = torch.empty((), device="cpu", requires_grad=True)
    for output in outputs:
        Spent.apply([output], leaf)
