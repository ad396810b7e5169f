"""The backward passes that compiled code cannot serve, such as a double backward, run the fragment again in eager."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.ir import codegen, layout, modes, traits
from jitcore.ir.sizes import hints
from jitcore.ir.trace import is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Storage, storages_of
from jitcore.lowering import Fragment
from jitcore.runtime import rng

Grads = Sequence[Tensor | None]
_MAX_COPY = 1 << 20  # bytes


class Listeners(NamedTuple):
    """Those who are told an output's gradient."""

    tensor: Callable[[], Tensor | None]  # a weak reference, for `retain_grad`
    hooks: dict[int, Any]

    def tell(self, muted: list[bool], grad: Tensor | None) -> Tensor | None:
        if muted or grad is None:
            return None
        for hook in list(self.hooks.values()):
            grad = grad if (changed := hook(grad)) is None else changed
        if (tensor := self.tensor()) is not None and tensor.retains_grad:
            tensor.grad = grad.clone() if tensor.grad is None else tensor.grad + grad
        return grad


def _needed(fragment: Fragment) -> set[int]:
    """The inputs whose values its gradients depend on."""
    assert fragment.tape
    nodes = fragment.forward.nodes
    # A batch norm that updates its running statistics does not use them.
    statistics = {node: storages_of(node.writes) for node in nodes if traits.has(node, Trait.UPDATES_STATISTICS)}
    live = storages_of(fragment.tape.outputs) | storages_of(fragment.forward.saved).difference(*statistics.values())
    for node in reversed(nodes):
        if storages_of((*node.outputs, *node.writes)) & live and (node.writes or not is_view(node)):
            live |= storages_of(node.inputs).difference(statistics.get(node, ()))
    return {n for n, proxy in enumerate(fragment.source.inputs) if proxy.storages & live}


def worth_copying(fragment: Fragment, state: set[Storage]) -> list[int]:
    """The small inputs that running again needs and that each call overwrites, like the vectors of a spectral norm."""
    assert fragment.tape
    inputs = fragment.source.inputs
    sharing = Counter(proxy.storage for proxy in inputs)
    small = {
        n
        for n, proxy in enumerate(inputs)
        if proxy.storage in state and sharing[proxy.storage] == 1 and proxy not in fragment.tape.inputs
        if not proxy.wrapping and proxy.nbytes <= _MAX_COPY and layout.is_dense(*map(hints, proxy.layout))
    }
    return sorted(small and small & _needed(fragment))


class Rerunner:
    def __init__(self, fragment: Fragment, copied: Collection[int]) -> None:
        """It is given copies of the `copied` inputs, made before the fragment ran."""
        assert fragment.tape
        self.source, self.nodes = fragment.source, fragment.forward.nodes
        self.function = codegen.to_function(fragment.source)
        self.tracked = [self.source.inputs.index(proxy) for proxy in fragment.tape.inputs]
        written = fragment.forward.written()
        self.written = {n for n, proxy in enumerate(self.source.inputs) if proxy.storages & written}
        self.needed = _needed(fragment).difference(copied)

    def missing(self, overwritten: Sequence[int]) -> list[int]:
        """The inputs that it needs, and whose values are gone."""
        return sorted(self.needed & {*self.written, *overwritten})

    def run(
        self, inputs: Sequence[Tensor], numbers: Sequence[Any], overwritten: Sequence[int], seeds: rng.States
    ) -> Rerun:
        for position in self.missing(overwritten):
            raise RuntimeError(
                "this backward pass has to run a jitted call again, but one of its inputs has been modified by an "
                f"inplace operation: {self.source.inputs[position].describe()}. Write to a copy of it, or call "
                "the function without jit"
            )
        seeds = [pair for pair in seeds if rng.drawn_from(self.nodes, [pair[0]])]
        if not rng.can_restore(seeds):
            raise RuntimeError(
                "this backward pass has to run a jitted call again, but its random numbers cannot be drawn again "
                "when either pass is captured in a CUDA graph. Call the function without jit"
            )
        ambient = self.source.ambient
        assert ambient
        with modes.mode(inference=False, grad=True):
            # An alias for each input, so that its gradient here is this fragment's share alone.
            aliases = [
                t.detach().clone() if n in self.written else t.view_as(t) if t.requires_grad else t
                for n, t in enumerate(inputs)
            ]
            for n in (n for n in self.tracked if not aliases[n].requires_grad):  # it has been frozen since
                aliases[n] = aliases[n].detach().requires_grad_()
        now = rng.save(generator for generator, _ in seeds)
        rng.restore(seeds)
        try:
            with modes.mode(inference=False, grad=ambient.grad, autocast=ambient.autocast, attention=ambient.attention):
                return Rerun(aliases, self.function(*aliases, *numbers))
        finally:
            rng.restore(now)


class Rerun:
    """Eager's own graph for one call of a fragment."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._muted: list[bool] = []  # the hooks share this, since one that held `self` would make a cycle

    def relay(self, listeners: Mapping[int, Listeners]) -> None:
        """A later backward that comes through these outputs would, in eager, come through the real ones."""
        for index, each in listeners.items():
            _torch.register_hook(self.outputs[index], partial(each.tell, self._muted))

    def _grad(self, seeds: dict[int, Tensor], targets: list[Tensor], forced: dict[int, Tensor | None]) -> Grads:
        """`forced` is what flows on from some outputs, in place of what reaches them."""
        with ExitStack() as hooks:
            self._muted.append(True)
            hooks.callback(self._muted.pop)
            for index, grad in forced.items():
                output: Any = self.outputs[index]

                def force(grads: Any, slot: int = output.output_nr, grad: Any = grad) -> Any:
                    return (*grads[:slot], None if grads[slot] is None else grad, *grads[slot + 1 :])

                hooks.enter_context(output.grad_fn.register_prehook(force))
            roots = [self.outputs[index] for index in seeds]
            options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
            return torch.autograd.grad(roots, targets, list(seeds.values()), **options)

    def between_outputs(self, index: int, grad: Tensor, above: Sequence[int]) -> Grads:
        """What one output passes to each of some others, by paths that meet none of them on the way."""
        return self._grad({index: grad}, [self.outputs[other] for other in above], dict.fromkeys(above))

    def to_inputs(self, grads: Grads, tracked: Sequence[int], complete: Sequence[int]) -> Grads:
        """The gradients of the `complete` outputs already include what later outputs pass to them."""
        seeds = {index: grad for index, grad in enumerate(grads) if grad is not None}
        return self._grad(seeds, [self.inputs[n] for n in tracked], {index: grads[index] for index in complete})
