"""Runs a fragment again in eager, for the backward passes that compiled code cannot serve.

Such passes are a double backward, one with batched cotangents, one in anomaly mode, and one in which the program
observes the gradient of an output that other outputs were computed from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch.autograd import sequence_number
from jitcore.compiler.fragment import CompiledFragment
from jitcore.ir import codegen, layout, modes, traits
from jitcore.ir.sizes import hints
from jitcore.ir.trace import is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, storages_of
from jitcore.lowering import Fragment
from jitcore.runtime import rng
from jitcore.runtime.backward.numpy_writes import NumpyWrites

Grads = Sequence[Tensor | None]
_MAX_COPY_BYTES = 1 << 20


class GradientObservers(NamedTuple):
    """The ways in which the program can observe the gradient of one output: `retain_grad` and hooks."""

    tensor: Callable[[], Tensor | None]  # a weak reference to the output
    hooks: dict[int, Any]
    node: int  # the sequence number of its `grad_fn`

    def current(self) -> Tensor | None:
        """Return the output if it is still alive and has not been given another history by a write."""
        tensor = self.tensor()
        node = None if tensor is None else tensor.grad_fn
        return tensor if node is not None and sequence_number(node) == self.node else None

    def notify(self, muted: list[bool], grad: Tensor | None) -> Tensor | None:
        """Do what autograd does when `grad` reaches the output, and return it as the hooks have left it.

        Nothing is done while the list `muted` has an item.
        """
        if muted or grad is None:
            return None
        for hook in list(self.hooks.values()):
            grad = grad if (changed := hook(grad)) is None else changed
        if (tensor := self.tensor()) is not None and tensor.retains_grad:
            tensor.grad = grad.clone() if tensor.grad is None else tensor.grad + grad
        return grad


def _needed_inputs(fragment: Fragment) -> set[int]:
    """Return the positions of the inputs whose values a fragment's gradients depend on."""
    assert fragment.tape
    nodes = fragment.forward.nodes
    # A batch norm that updates its running statistics does not use them.
    statistics = {node: storages_of(node.writes) for node in nodes if traits.has(node, Trait.UPDATES_STATISTICS)}
    live = storages_of(fragment.tape.outputs) | storages_of(fragment.forward.saved).difference(*statistics.values())
    for node in reversed(nodes):
        if storages_of((*node.outputs, *node.writes)) & live and (node.writes or not is_view(node)):
            live |= storages_of(node.inputs).difference(statistics.get(node, ()))
    return {position for position, proxy in enumerate(fragment.source.inputs) if proxy.storages & live}


def _is_cheap_to_copy(proxy: Proxy) -> bool:
    return not proxy.wrapping and proxy.nbytes <= _MAX_COPY_BYTES and layout.is_dense(*map(hints, proxy.layout))


def inputs_to_copy(fragment: Fragment, written: set[Storage]) -> list[int]:
    """Return the positions of the inputs that have to be copied before a fragment runs, in case of a rerun.

    These are the small inputs that a rerun needs and that each call overwrites, like the vectors of a spectral norm.
    `written` are the storages that the whole call writes.
    """
    assert fragment.tape
    inputs = fragment.source.inputs
    aliases = Counter(proxy.storage for proxy in inputs)
    candidates = {
        position
        for position, proxy in enumerate(inputs)
        if proxy.storage in written and aliases[proxy.storage] == 1 and proxy not in fragment.tape.inputs
        if _is_cheap_to_copy(proxy)
    }
    return sorted(candidates & _needed_inputs(fragment)) if candidates else []


class Rerunner:
    """Runs the source trace of one fragment under eager autograd."""

    def __init__(self, compiled: CompiledFragment, copied: Collection[int]) -> None:
        """Prepare a fragment. At the positions `copied`, `run` is given copies made before the fragment first ran."""
        fragment = compiled.fragment
        assert fragment.tape
        self._source, self._lowered_nodes = fragment.source, fragment.forward.nodes
        self._function = codegen.to_function(fragment.source)
        self._differentiable = [self._source.inputs.index(proxy) for proxy in fragment.tape.inputs]
        written = fragment.forward.written()
        self._written = {position for position, proxy in enumerate(self._source.inputs) if proxy.storages & written}
        self._needed = _needed_inputs(fragment).difference(copied)
        self._numpy_writes = NumpyWrites(compiled, self._needed)

    def lost_inputs(self, overwritten: Sequence[int]) -> list[int]:
        """Return the positions of the inputs that a rerun needs, but the fragment wrote or that are `overwritten`."""
        return sorted(self._needed & {*self._written, *overwritten})

    def _require_intact(self, overwritten: Sequence[int]) -> None:
        if lost := self.lost_inputs(overwritten):
            raise RuntimeError(
                "this backward pass has to run a jitted call again, but one of its inputs has been modified by an "
                f"inplace operation: {self._source.inputs[lost[0]].describe()}. Write to a copy of it, or call "
                "the function without jit"
            )

    def run(
        self,
        inputs: Sequence[Tensor],
        numbers: Sequence[Any],
        overwritten: Sequence[int],
        rng_states: rng.States,
        saved: Sequence[Any],
    ) -> Rerun:
        """Run the fragment with the modes and random numbers of its first run, and leave no trace of having done so."""
        self._require_intact(overwritten)
        rng_states = [(source, state) for source, state in rng_states if rng.drawn_from(self._lowered_nodes, [source])]
        if not rng.can_restore(rng_states):
            raise RuntimeError(
                "this backward pass has to run a jitted call again, but its random numbers cannot be drawn again "
                "when either pass is captured in a CUDA graph. Call the function without jit"
            )
        ambient = self._source.ambient
        assert ambient
        arguments = self._isolate(inputs)
        current_states = rng.save(generator for generator, _ in rng_states)
        rng.restore(rng_states)
        try:
            self._require_intact(self._numpy_writes.overwritten(inputs, numbers, saved))
            rng.restore(rng_states)
            with modes.mode(inference=False, grad=ambient.grad, autocast=ambient.autocast, attention=ambient.attention):
                return Rerun(arguments, self._function(*arguments, *numbers))
        finally:
            rng.restore(current_states)

    def _isolate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors to run on: a copy of each input that is written, and an alias of each that requires grad.

        The gradient of an alias is this fragment's share alone of the input's gradient.
        """
        arguments = list(inputs)
        with modes.mode(inference=False, grad=True):
            for position, tensor in enumerate(inputs):
                if position in self._written:
                    arguments[position] = tensor.detach().clone()
                elif tensor.requires_grad:
                    arguments[position] = tensor.view_as(tensor)
            for position in self._differentiable:
                if not arguments[position].requires_grad:  # it has been frozen since the forward
                    arguments[position] = arguments[position].detach().requires_grad_()
        return arguments


class Rerun:
    """Eager's own autograd graph for one call of a fragment."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._inputs, self._outputs = inputs, outputs
        # It has an item while a first pass runs. The hooks share it, since holding `self` would make a cycle.
        self._muted: list[bool] = []
        # After `connect`: tensors of this graph, the real ones that they stand for, and the outputs among them.
        self._stand_ins: list[Tensor] = []
        self._originals: list[Tensor] = []
        self._cut: dict[int, Tensor | None] = {}

    def connect(self, inputs: Sequence[Tensor], observers: Mapping[int, GradientObservers]) -> None:
        """Prepare for a later backward pass through the gradients. In eager, it would come through the real outputs.

        It does so for those that the program still holds. The observers of the others are shown their gradients.
        """
        real = {index: tensor for index, each in observers.items() if (tensor := each.current()) is not None}
        for index in observers.keys() - real.keys():
            _torch.register_hook(self._outputs[index], partial(observers[index].notify, self._muted))
        if real:
            pairs = [(own, t) for own, t in zip(self._inputs, inputs) if own.requires_grad and t.requires_grad]
            self._stand_ins = [own for own, _ in pairs] + [self._outputs[index] for index in real]
            self._originals, self._cut = [t for _, t in pairs] + [*real.values()], dict.fromkeys(real)

    def upstream_gradients(self, index: int, grad: Tensor, upstream: Sequence[int]) -> Grads:
        """Return what one output passes to each `upstream` output, along the paths that meet no other of them."""
        targets = [self._outputs[other] for other in upstream]
        return self._differentiate([self._outputs[index]], [grad], targets, dict.fromkeys(upstream))

    def input_gradients(self, grads: Grads, positions: Sequence[int], complete: Sequence[int]) -> Grads:
        """Return the gradients of the inputs at `positions`.

        The `grads` of the `complete` outputs already include what later outputs pass to them.
        """
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        roots, targets = [self._outputs[index] for index in present], [self._inputs[position] for position in positions]
        return self._differentiate(roots, [*present.values()], targets, {index: grads[index] for index in complete})

    def _differentiate(
        self,
        roots: list[Tensor],
        cotangents: list[Tensor],
        targets: list[Tensor],
        overrides: Mapping[int, Tensor | None],
        earlier: Sequence[tuple[Tensor, Tensor]] | None = None,
    ) -> Grads:
        """Return the gradients of `targets`, with a history that leads to real tensors if `connect` has found any.

        `earlier` pairs the stand-ins for the cotangents of earlier passes with those cotangents. It is None in
        the first pass, in which the real outputs' nodes have called the hooks.
        """
        if not (self._originals and torch.is_grad_enabled()):
            return self._grad(roots, cotangents, targets, overrides, is_muted=earlier is None)
        aliases = {id(c): (c.view_as(c), c) for c in cotangents if c.requires_grad}
        given = {id(c): alias for alias, c in aliases.values()}
        overrides = {index: given.get(id(grad), grad) for index, grad in overrides.items()}
        found = self._grad(
            roots, [given.get(id(c), c) for c in cotangents], targets, overrides, is_muted=earlier is None
        )
        tracked = [grad for grad in found if grad is not None and grad.requires_grad]
        pairs = [*(earlier or ()), *aliases.values()]
        connected = iter(
            _Connected.apply([self, tracked, pairs], *self._originals, *(c for _, c in pairs)) if tracked else ()
        )
        return [next(connected) if grad is not None and grad.requires_grad else grad for grad in found]

    def partial_gradients(self, results: list[Tensor], grads: Grads, pairs: Sequence[tuple[Tensor, Tensor]]) -> Grads:
        """Return what the gradients of `results` pass to each real tensor, along the paths that meet no other."""
        present = [(result, grad) for result, grad in zip(results, grads) if grad is not None]
        targets = [*self._stand_ins, *(alias for alias, _ in pairs)]
        if not present:
            return [None] * len(targets)
        return self._differentiate([r for r, _ in present], [g for _, g in present], targets, self._cut, pairs)

    def _grad(
        self,
        roots: list[Tensor],
        cotangents: list[Tensor],
        targets: list[Tensor],
        overrides: Mapping[int, Tensor | None],
        *,
        is_muted: bool,
    ) -> Grads:
        """Return the gradients of `targets`. Each output in `overrides` passes on that gradient in place of its own."""
        with ExitStack() as cleanup:
            if is_muted:
                self._muted.append(True)
                cleanup.callback(self._muted.pop)
            for index, grad in overrides.items():
                output: Any = self._outputs[index]
                cleanup.enter_context(output.grad_fn.register_prehook(partial(_override, output.output_nr, grad)))
            options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
            return torch.autograd.grad(roots, targets, cotangents, **options)


class _Connected(torch.autograd.Function):
    """The autograd node of gradients that a rerun has computed. Its edges lead to the real tensors of the call."""

    @staticmethod
    def forward(ctx: Any, box: list[Any], *originals: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.rerun, ctx.results, ctx.pairs = box
        return tuple(result.detach() for result in ctx.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.rerun.partial_gradients(ctx.results, grads, ctx.pairs)


def _override(output_nr: int, grad: Tensor | None, grads: Grads) -> tuple[Tensor | None, ...]:
    """Replace one of the gradients that reach an autograd node, unless it is absent."""
    return (*grads[:output_nr], None if grads[output_nr] is None else grad, *grads[output_nr + 1 :])
