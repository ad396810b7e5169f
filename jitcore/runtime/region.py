"""A region taken through the pipeline: its forward, and a backward for each pattern of cotangents that turns up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from jitcore import codegen
from jitcore.ir import layout, prims
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Formula
from jitcore.ir.trace import Renaming, Trace, symbols_in
from jitcore.ir.values import Proxy, Storage
from jitcore.lowering import Region, Unlowerable
from jitcore.lowering.tape import Cotangents, Derivative
from jitcore.passes.conform_layouts import unverified
from jitcore.pipeline import Pipeline

_MAX_BACKWARDS = 64
_GAP = -1


@dataclass(eq=False)
class Backward:
    pipeline: Pipeline
    joined: list[Trace]
    held: tuple[Proxy, ...]  # the saved values and region inputs that it takes, before the cotangents
    guards: list[Callable[[], Any]]
    conditions: list[Formula]
    doubtful: Collection[Proxy]  # those whose layout nothing has checked

    @cached_property
    def stages(self) -> list[Trace]:
        return self.pipeline.execute(self.joined, self.doubtful)

    @cached_property
    def run(self) -> Callable[..., tuple[Any, ...]]:
        return codegen.to_function(self.stages[-1])

    @cached_property
    def returns_cotangent(self) -> bool:
        trace = self.joined[-1]
        return not {c.storage for c in trace.inputs[len(self.held) :]}.isdisjoint(r.storage for r in trace.results)

    def holds(self, numbers: Sequence[Any]) -> bool:
        try:
            values = dict(zip(self.joined[-1].symbols, numbers))
            return all(guard() is None for guard in self.guards) and all(c.at(values) for c in self.conditions)
        except Exception:
            return False


class CompiledRegion:
    def __init__(self, region: Region, pipeline: Pipeline, volatile: Collection[Storage]) -> None:
        self.region, self.pipeline, self.tape = region, pipeline, region.tape
        stages = pipeline.simplify([region.forward])
        self._whole = stages[-1]  # still able to compute every residual
        self._residuals = Renaming(zip(region.forward.saved, self._whole.saved))
        backward = pipeline.differentiate(self.tape.derivative, self._residuals) if self.tape else None
        stages = pipeline.split(stages, backward[-1] if backward else None, volatile)
        self.stages = pipeline.execute(stages)
        self.saved = stages[-1].saved
        self.draws_in_kernels = any(node.op is prims.SEED for node in stages[-1].nodes)
        self._backwards: dict[Cotangents, list[Backward | None]] = {}
        self.natural = self.last_backward = None
        if self.tape and backward:
            self.natural = self.last_backward = self._join(self.tape.derivative, backward)
            self._backwards[self.tape.natural] = [self.natural]

    def _join(self, derivative: Derivative, stages: list[Trace]) -> Backward | None:
        cotangents = derivative.trace.inputs[len(derivative.residuals) :]
        joined = self.pipeline.join(stages, self._whole, self.saved, cotangents)
        symbols = self.region.symbols
        if joined is None or (symbols and not set(symbols_in(joined[-1].nodes)) <= set(symbols)):
            return None
        joined = [replace(trace, symbols=symbols) for trace in joined]
        held = joined[-1].inputs[: -len(cotangents)]
        return Backward(self.pipeline, joined, held, derivative.guards, derivative.conditions, unverified(self._whole))

    def backward_for(self, cotangents: Cotangents, numbers: Sequence[Any]) -> Backward | None:
        """None if it cannot be compiled from what the forward saved."""
        assert self.tape
        known = self._backwards.setdefault(cotangents, [])
        for backward in known:
            if backward is None or backward.holds(numbers):
                return backward
        if sum(map(len, self._backwards.values())) >= _MAX_BACKWARDS:
            return None
        try:
            derivative = self.tape.differentiate(cotangents)
        except Unlowerable:
            derivative = None
        if derivative and set(derivative.residuals) <= set(self.region.forward.saved):
            known.append(self._join(derivative, self.pipeline.differentiate(derivative, self._residuals)))
        else:
            known.append(None)
        return known[-1] if known[-1] and known[-1].holds(numbers) else None

    def backward_for_tensors(self, grads: list[Any], numbers: Sequence[Any]) -> Backward | None:
        """It may replace one of `grads` by a copy, if no expression gives its strides."""
        assert self.tape
        if not numbers:
            return self.backward_for(tuple(None if grad is None else grad.stride() for grad in grads), numbers)
        layouts, copied = [], False
        for position, (output, grad) in enumerate(zip(self.tape.outputs, grads)):
            strides = None if grad is None else _explained(output.shape, tuple(grad.shape), grad.stride())
            if grad is not None and strides is None:
                grad, copied = grad.clone(), True
                grads[position], strides = grad, _explained(output.shape, tuple(grad.shape), grad.stride())
            layouts.append(strides)
        backward = self.backward_for(tuple(layouts), numbers)
        return None if copied and backward and backward.returns_cotangent else backward


@lru_cache(maxsize=1024)
def _explained(shape: Shape, sizes: Shape, strides: Shape) -> Shape | None:
    if shape == sizes:
        return strides
    # A dimension of size one can have any stride, and is given a plain one.
    plain = tuple(stride if size > 1 else 1 for size, stride in zip(sizes, strides))
    explained = layout.explain_strides(shape, sizes, strides, lambda dim: _GAP)
    if _GAP not in explained:
        return explained
    return None if plain == strides else _explained(shape, sizes, plain)
