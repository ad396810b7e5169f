"""A fragment taken through the pipeline: its forward, and a backward for each pattern of cotangents that turns up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from jitcore._process import without_collecting
from jitcore.compiler import Linker
from jitcore.compiler.cotangents import Matcher, Undescribable
from jitcore.compiler.pipeline import Pipeline
from jitcore.ir import prims, traits
from jitcore.ir.sizes import Formula, Undecided, evaluate
from jitcore.ir.trace import Renaming, Trace, symbols_in
from jitcore.ir.traits import Trait, communicates
from jitcore.ir.values import Proxy, Storage, map_leaves
from jitcore.lowering import Fragment, Unlowerable
from jitcore.lowering.tape import Cotangents, Derivative
from jitcore.passes.conform_layouts import unverified

_MAX_BACKWARDS = 64


@dataclass(eq=False)
class Backward:
    pipeline: Pipeline
    linker: Linker
    joined: list[Trace]
    held: tuple[Proxy, ...]  # the saved values and fragment inputs that it takes, before the cotangents
    guards: list[Callable[[], Any]]
    conditions: list[Formula]
    gradients: tuple[Any, ...]
    doubtful: Collection[Proxy]  # those whose layout nothing has checked

    @cached_property
    def stages(self) -> list[Trace]:
        with without_collecting():
            return self.pipeline.execute(self.joined, self.doubtful)

    @cached_property
    def run(self) -> Callable[..., tuple[Any, ...]]:
        function = self.linker.link(self.stages[-1]).function
        if not any(gradient and gradient.wrapping for gradient in self.gradients):
            return function

        def rewrapping(boxed: list[Any], *numbers: Any) -> tuple[Any, ...]:
            plain, values = iter(function(boxed, *numbers)), dict(zip(self.joined[-1].symbols, numbers))

            def wrap(proxy: Any) -> Any:
                if proxy is None or proxy.wrapping is None:
                    return next(plain)
                layout = map_leaves(lambda size: evaluate(size, values), proxy.layout)
                return proxy.wrapping(*layout, *map(wrap, proxy.inner))

            return tuple(map(wrap, self.gradients))

        return rewrapping

    @cached_property
    def returns_cotangent(self) -> bool:
        trace = self.joined[-1]
        return not {c.storage for c in trace.inputs[len(self.held) :]}.isdisjoint(r.storage for r in trace.results)

    @cached_property
    def float32_products(self) -> set[str]:
        """The types of device on which autocast would lower the precision of one of its ops."""
        results = (node.result for node in self.joined[-1].nodes if traits.has(node, Trait.MATMUL) and not node.writes)
        return {result.device.type for result in results if result.dtype is torch.float32}

    def holds(self, numbers: Sequence[Any]) -> bool:
        try:
            values = dict(zip(self.joined[-1].symbols, numbers))
            return all(guard() is None for guard in self.guards) and all(c.at(values) for c in self.conditions)
        except Exception:
            return False


class CompiledFragment:
    def __init__(self, fragment: Fragment, pipeline: Pipeline, linker: Linker, volatile: Collection[Storage]) -> None:
        self.fragment, self.pipeline, self.linker, self.tape = fragment, pipeline, linker, fragment.tape
        stages = pipeline.simplify([fragment.forward])
        self._whole = stages[-1]  # still able to compute every residual
        self._residuals = Renaming(zip(fragment.forward.saved, self._whole.saved))
        backward = pipeline.differentiate(self.tape.derivative, self._residuals) if self.tape else None
        stages = pipeline.split(stages, backward[-1] if backward else None, volatile)
        self.stages = pipeline.execute(stages)
        self.saved = stages[-1].saved
        self.draws_in_kernels = any(node.op in (prims.SEED, prims.DEVICE_SEED) for node in stages[-1].nodes)
        self.communicates = any(map(communicates, fragment.forward.nodes))
        # From the lowered forward's outputs to those of the one that runs.
        self.renaming = Renaming(zip(fragment.forward.outputs, self.stages[-1].outputs))
        self._backwards: dict[Cotangents, list[Backward | None]] = {}
        self.natural = self.last_backward = None
        if self.tape and backward:
            self.natural = self.last_backward = self._join(self.tape.derivative, backward)
            self._backwards[self.tape.natural] = [self.natural]

    def _join(self, derivative: Derivative, stages: list[Trace]) -> Backward | None:
        cotangents = derivative.trace.inputs[len(derivative.residuals) :]
        joined = self.pipeline.join(stages, self._whole, self.saved, cotangents)
        symbols = self.fragment.symbols
        if joined is None or (symbols and not set(symbols_in(joined[-1].nodes)) <= set(symbols)):
            return None
        joined = [replace(trace, symbols=symbols) for trace in joined]
        held = joined[-1].inputs[: -len(cotangents)]
        facts = derivative.guards, derivative.conditions, derivative.gradients
        return Backward(self.pipeline, self.linker, joined, held, *facts, unverified(self._whole))

    @without_collecting()
    def _derive(self, cotangents: Cotangents) -> Backward | None:
        assert self.tape
        try:
            derivative = self.tape.differentiate(cotangents)
        except Unlowerable:
            return None
        if not set(derivative.residuals) <= set(self.fragment.forward.saved):
            return None
        try:
            return self._join(derivative, self.pipeline.differentiate(derivative, self._residuals))
        except Undecided:  # a user's pass needs ints, and it is too late to fix the sizes
            return None

    def backward_for(self, cotangents: Cotangents, numbers: Sequence[Any]) -> Backward | None:
        """None if it cannot be compiled from what the forward saved."""
        known = self._backwards.setdefault(cotangents, [])
        for backward in known:
            if backward is None or backward.holds(numbers):
                return backward
        if sum(map(len, self._backwards.values())) >= _MAX_BACKWARDS:
            return None
        known.append(self._derive(cotangents))
        return known[-1] if known[-1] and known[-1].holds(numbers) else None

    def backward_for_tensors(self, grads: Sequence[Any], numbers: Sequence[Any]) -> tuple[Backward | None, list[Any]]:
        """And the plain tensors that it takes for these cotangents."""
        assert self.tape
        if not numbers and all(grad is None or type(grad) is torch.Tensor for grad in grads):
            layouts = tuple(None if grad is None else grad.stride() for grad in grads)
            return self.backward_for(layouts, numbers), [grad for grad in grads if grad is not None]
        cotangents = Matcher(dict(zip(self.fragment.symbols, numbers)))
        try:
            backward = self.backward_for(tuple(map(cotangents.describe, self.tape.outputs, grads)), numbers)
        except Undescribable:
            return None, []
        return None if cotangents.copied and backward and backward.returns_cotangent else backward, cotangents.tensors
