"""A region taken through the pipeline: its forward, and a backward for each pattern of cotangents that turns up."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jitcore import codegen
from jitcore.ir import prims
from jitcore.ir.trace import Renaming, Trace
from jitcore.ir.values import Proxy, Storage
from jitcore.lowering import Region, Unlowerable
from jitcore.lowering.tape import Cotangents, Derivative
from jitcore.passes.conform_layouts import unverified
from jitcore.pipeline import Pipeline

_MAX_BACKWARDS = 64


@dataclass(eq=False)
class Backward:
    pipeline: Pipeline
    joined: list[Trace]
    held: tuple[Proxy, ...]  # the saved values and region inputs that it takes, before the cotangents
    guards: list[Callable[[], Any]]
    doubtful: Collection[Proxy]  # those whose layout nothing has checked

    @cached_property
    def stages(self) -> list[Trace]:
        return self.pipeline.execute(self.joined, self.doubtful)

    @cached_property
    def run(self) -> Callable[[list[Any]], tuple[Any, ...]]:
        return codegen.to_function(self.stages[-1])

    def holds(self) -> bool:
        try:
            return all(guard() is None for guard in self.guards)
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
        if joined is None:
            return None
        return Backward(
            self.pipeline, joined, joined[-1].inputs[: -len(cotangents)], derivative.guards, unverified(self._whole)
        )

    def backward_for(self, cotangents: Cotangents) -> Backward | None:
        """None if it cannot be compiled from what the forward saved."""
        assert self.tape
        known = self._backwards.setdefault(cotangents, [])
        for backward in known:
            if backward is None or backward.holds():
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
        return known[-1]
