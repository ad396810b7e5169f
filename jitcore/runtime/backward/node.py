"""A fragment's place in the autograd graph.

The forward has already run when its outputs are attached. One node computes all the gradients. If there are several
outputs, each hangs from that node by a tap, which also has an edge to every output that it was computed from. Those
edges carry nothing unless somebody is watching such an output's gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.compiler.fragment import Backward, CompiledFragment
from jitcore.ir import wrapping
from jitcore.ir.values import storages_of
from jitcore.runtime import rng
from jitcore.runtime.backward.rerun import Listeners, Rerun, Rerunner

Grads = Sequence[Tensor | None]

_FREED = (
    "Trying to backward through the graph a second time, but the saved tensors of a jitted call have been freed. "
    "Specify retain_graph=True if you need to backward through the graph a second time."
)
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation: {}"
_HELD_BY_US = (
    ". Eager would not have needed it, but the fused backward recomputes from it. "
    "Later calls of this jitted function will not; repeat the step."
)


class AttachBackward:
    """The op that gives a fragment's outputs their history."""

    def __init__(
        self, compiled: CompiledFragment, copied: Sequence[int], on_overwritten_input: Callable[[], None]
    ) -> None:
        assert compiled.tape
        self.compiled, self.tape, self.copied = compiled, compiled.tape, copied
        self.natural = self.tape.natural
        self.on_overwritten_input = on_overwritten_input
        forward, fragment = compiled.stages[-1], compiled.fragment
        self.tracked = [fragment.source.inputs.index(proxy) for proxy in self.tape.inputs]
        self.differentiable = [fragment.outputs.index(proxy) for proxy in self.tape.outputs]
        self.slots = {proxy: slot for slot, proxy in enumerate(compiled.saved)}
        # What the caller can reach, and so overwrite, of the saved memory: inputs first, then outputs.
        self.visible = (*fragment.source.inputs, *compiled.renaming(fragment.outputs))
        self.memory = [storages_of(compiled.renaming(proxy.plain)) for proxy in self.visible]
        saved = storages_of(forward.saved)
        self.watched = [n for n, storages in enumerate(self.memory) if storages & saved]
        self.shared = [slot for slot, proxy in enumerate(forward.saved) if proxy in self.visible]
        self.observable = sorted({index for above in self.tape.upstream for index in above})
        # The outputs that a double backward can pass through, on its way back from the first one's formulas.
        kept = storages_of(fragment.forward.saved)
        self.revisited = [
            index for index, proxy in enumerate(self.tape.outputs) if index in self.observable or proxy.storages & kept
        ]
        self.order = sorted(range(len(self.differentiable)), key=lambda index: len(self.tape.upstream[index]))

    @property
    def unrepeatable(self) -> str | None:
        """Why the forward cannot run again in eager, if it cannot."""
        if self.compiled.communicates:
            return "would repeat its collectives; call the function without jit"
        if self.compiled.draws_in_kernels:
            return "cannot draw the numbers that its kernels drew; use fast_random=False"
        return None

    @cached_property
    def rerunner(self) -> Rerunner:
        if self.unrepeatable:
            raise RuntimeError(f"this backward pass has to run a jitted call again in eager, which {self.unrepeatable}")
        return Rerunner(self.compiled.fragment, self.copied)

    def __call__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        saved: list[Any],
        seeds: Any = (),
        numbers: Any = (),
        copies: Sequence[Tensor] = (),
    ) -> None:
        pending = BackwardState(self, inputs, outputs, saved, seeds)
        pending.numbers = numbers
        if copies:
            for position, copy in zip(self.copied, copies):
                pending.inputs[position] = copy
        results = [outputs[position] for position in self.differentiable]
        tracked = [inputs[position] for position in self.tracked]
        if len(results) == 1:
            Compiled.apply([pending, results], *tracked)
        else:
            stand_ins = Compiled.apply([pending, [result.detach() for result in results]], *tracked)
            for index in self.order:
                above = [results[other] for other in self.tape.upstream[index]]
                OutputEdge.apply([pending, index, results[index]], stand_ins[index], *above)
        for index in self.revisited:
            pending.listeners[index] = Listeners(weakref.ref(results[index]), _torch.hook_table(results[index]))


def _alias(tensor: Tensor) -> Tensor:
    """The same memory and version, without a history that could come to refer to us."""
    if tensor.is_leaf and (tensor.requires_grad or type(tensor) is not Tensor):  # a subclass may lack `detach`
        return tensor
    return tensor.detach()


def _untied(tensor: Tensor) -> Tensor:
    return _torch.untied_alias(tensor) if type(tensor) is Tensor else tensor


class BackwardState:
    """What one call holds until its backward."""

    def __init__(
        self,
        attach: AttachBackward,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        saved: list[Any],
        seeds: rng.States,
    ) -> None:
        self.attach, self.saved, self.seeds = attach, saved, seeds
        for slot in attach.shared:
            saved[slot] = saved[slot].detach()
        visible = (*inputs, *outputs)
        self.watched = {
            n: (_alias(visible[n]), _torch.version(visible[n])) for n in (*range(len(inputs)), *attach.watched)
        }
        # Kept for the backward passes that run the fragment again.
        self.inputs = [self.watched[n][0] if t.is_leaf else _untied(t) for n, t in enumerate(inputs)]
        self.spent = 0
        self.numbers: Sequence[Any] = ()  # the values of the fragment's symbols
        self.listeners: dict[int, Listeners] = {}
        self.task, self.exact = -1, False
        self.rerun: Rerun | None = None

    def _is_observed(self) -> bool:
        """Whether this backward pass shows anybody the gradient of an output that other outputs were computed from."""
        if self.attach.observable and self.task != (task := _torch.graph_task()):
            self.task, self.rerun = task, None
            observable = [self.listeners[index] for index in self.attach.observable]
            alive = [tensor for reference, _ in observable if (tensor := reference()) is not None]
            self.exact = any(hooks for _, hooks in observable) or any(tensor.retains_grad for tensor in alive)
            if not self.exact and (requested := _torch.requested_gradients()) != []:
                # An edge, or an output that was since overwritten, can stand for one of ours.
                self.exact = requested is None or any(
                    not isinstance(t, Tensor) or any(t is a for a in alive) for t in requested
                )
        return self.exact

    def _overwritten(self, positions: Sequence[int]) -> list[int]:
        return [n for n in positions if _torch.version(self.watched[n][0]) != self.watched[n][1]]

    def _run_again(self) -> Rerun:
        if self.rerun is None:
            if len(self.inputs) != len(self.attach.compiled.fragment.source.inputs):
                raise RuntimeError(_FREED)
            overwritten = self._overwritten(range(len(self.inputs)))
            self.rerun = self.attach.rerunner.run(self.inputs, self.numbers, overwritten, self.seeds)
            if torch.is_grad_enabled():
                self.rerun.relay(self.listeners)
        return self.rerun

    def through_edge(self, index: int, grad: Tensor | None) -> Grads:
        above = self.attach.tape.upstream[index]
        if grad is None or not above or not self._is_observed():
            return [None] * len(above)
        return self._run_again().between_outputs(index, grad, above)

    def backward(self, grads: Grads) -> Grads:
        attach, compiled = self.attach, self.attach.compiled
        present = [grad for grad in grads if grad is not None]
        if not present:
            return [None] * len(attach.tracked)
        steps = reduce(or_, (reach for reach, grad in zip(attach.tape.reach, grads) if grad is not None))
        if steps & self.spent:
            raise RuntimeError(_FREED)
        exact = self._is_observed()
        backward, laid_out = None, present
        if (
            not exact
            and not (torch.is_grad_enabled() and (steps or any(g.requires_grad for g in present)))
            and all(map(_is_plain, present))
        ):
            backward, laid_out = compiled.backward_for_tensors(grads, self.numbers)
        if backward is None or (_torch.any_autocast() and self._yields_to_autocast(backward)):
            result = self._run_again().to_inputs(grads, attach.tracked, attach.observable if exact else ())
            self.rerun = None
            self._spend(steps)
            return result
        self._check_versions(backward.held)
        compiled.last_backward = backward
        boxed = [*(self.saved[attach.slots[proxy]] for proxy in backward.held), *laid_out]
        self._spend(steps)
        with _torch.below_autograd():
            return backward.run(boxed, *self.numbers)

    def _yields_to_autocast(self, backward: Backward) -> bool:
        """Eager's backward casts its products if it is called under autocast, whatever the forward did."""
        return (
            any(map(torch.is_autocast_enabled, backward.float32_products))
            and not self.attach.unrepeatable
            and not self.attach.rerunner.missing(self._overwritten(range(len(self.inputs))))
        )

    def _check_versions(self, held: Sequence[Any]) -> None:
        attach = self.attach
        for position in self._overwritten(attach.watched) if held else ():
            proxy = attach.visible[position]
            if attach.memory[position] & storages_of(held):
                by_eager = attach.memory[position] & storages_of(attach.compiled.fragment.forward.saved)
                ours = not by_eager and position < len(self.inputs)
                if ours:
                    attach.on_overwritten_input()
                raise RuntimeError(_MODIFIED.format(proxy.describe()) + _HELD_BY_US * ours)

    def _spend(self, steps: int) -> None:
        """Free what eager would free. Outputs with a history of their own can still be differentiated."""
        if _torch.keeps_graph() or not steps:
            return
        self.spent |= steps
        pairs = zip(self.attach.natural, self.attach.tape.reach)
        left = tuple(strides if reach and not reach & self.spent else None for strides, reach in pairs)
        if all(strides is None for strides in left):
            self.saved, self.inputs, self.watched = [], [], {}
        elif backward := self.attach.compiled.backward_for(left, self.numbers):
            self.saved = [
                tensor if proxy in backward.held else None for proxy, tensor in zip(self.attach.slots, self.saved)
            ]


def _is_plain(grad: Tensor) -> bool:
    """Whether compiled code can take it, or what it wraps."""
    if wrapping.is_wrapper(grad):
        return all(map(_is_plain, wrapping.inner_tensors(grad)))
    plain = (
        type(grad) in (Tensor, torch.nn.Parameter) and grad.layout is torch.strided and not _torch.has_lazy_bits(grad)
    )
    return plain and not _torch.is_transformed(grad)


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.pending, outputs = box
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.pending.backward(grads)


class OutputEdge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[Any], *edges: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.pending, ctx.index, output = box
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, grads[0], *ctx.pending.through_edge(ctx.index, grads[0])
