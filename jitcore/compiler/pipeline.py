"""The stages between a lowered fragment and the code that runs, in order."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from jitcore import lowering
from jitcore.compiler.claims import Marks, offer
from jitcore.executors.selection import Selection
from jitcore.ir.trace import Node, Pass, Renaming, Trace
from jitcore.ir.values import Proxy, Storage
from jitcore.ir.verifier import verify
from jitcore.lowering.tape import Derivative
from jitcore.passes.capture import capture
from jitcore.passes.claim import claim_calls, claim_ops
from jitcore.passes.common_subexpressions import common_subexpressions
from jitcore.passes.conform_layouts import conform_layouts
from jitcore.passes.dead_code import dead_code
from jitcore.passes.decompose import decompose
from jitcore.passes.device_seeds import device_seeds
from jitcore.passes.free_dead_values import free_dead_values
from jitcore.passes.fuse import fuse, materialised
from jitcore.passes.overwrites import overwrites
from jitcore.passes.partition import partition, recompute
from jitcore.passes.place_products import place_products
from jitcore.passes.reuse_buffers import reuse_buffers
from jitcore.passes.user import supervised


@dataclass(frozen=True)
class Pipeline:
    """Each method but `lower` takes the stages of a trace so far, and returns them with its own appended."""

    executors: Selection
    user_passes: tuple[Pass, ...]
    fusing: bool
    marks: Marks = field(default_factory=Marks)

    def lower(self, source: Trace) -> list[lowering.Fragment | Node]:
        """The source trace as fragments of ATen ops, and the opaque nodes between them."""
        if not self.executors.has_claims:
            return lowering.lower(source)
        parts = lowering.lower(self.marks.prepare(source, self.executors))
        self.marks.report(parts, self.executors)
        return parts

    def simplify(self, stages: list[Trace]) -> list[Trace]:
        by_users: list[Pass] = [*map(supervised, self.user_passes)]
        if self.executors.has_claims:
            calls, ops = (
                partial(claim_calls, call_for=self.marks.call_for),
                partial(claim_ops, offer=partial(offer, executors=self.executors)),
            )
            by_users = [calls, *by_users, ops]
        to_primitives: list[Pass] = [
            dead_code,
            partial(decompose, machines=self.executors.fused_for, fast_random=self.executors.fast_random),
            overwrites,
        ]
        if self.executors.fast_random and self.executors.cuda_graphs:
            to_primitives.append(device_seeds)
        return _run(stages, *by_users, *to_primitives * self.fusing, common_subexpressions, dead_code)

    def differentiate(self, derivative: Derivative, residuals: Renaming) -> list[Trace]:
        """The backward's first stages, reading the residuals under the names that the forward's passes gave them."""
        lowered = derivative.trace
        renaming = Renaming((value, residuals(value)) for value in derivative.residuals)
        renamed = lowered.derive("lower", [renaming.node(node) for node in lowered.nodes], renaming)
        return self.simplify([replace(renamed, inputs=tuple(dict.fromkeys(renaming(lowered.inputs))))])

    def split(self, stages: list[Trace], backward: Trace | None, volatile: Collection[Storage]) -> list[Trace]:
        def choose(forward: Trace) -> Trace:
            if backward is None:
                return replace(forward, stage="cut")
            filled = materialised(replace(forward, saved=()), self.executors.machine)
            return replace(dead_code(partition(forward, backward, filled, volatile)), stage="cut")

        return _run(stages, choose)

    def join(
        self, stages: list[Trace], forward: Trace, saved: Collection[Proxy], cotangents: tuple[Proxy, ...]
    ) -> list[Trace] | None:
        """Start the backward from what was saved. None if it needs more."""
        backward = recompute(stages[-1], forward, saved, cotangents)
        return None if backward is None else _run(stages, lambda _: backward)

    def execute(self, stages: list[Trace], doubtful_inputs: Collection[Proxy] = ()) -> list[Trace]:
        is_backward = stages[-1].boxed
        fusion = partial(fuse, machines=self.executors.machine)
        products = partial(place_products, allocators=self.executors.allocator)
        to_kernels: list[Pass] = [fusion, reuse_buffers, products] if self.fusing else []
        to_graph = [capture] if self.executors.cuda_graphs else []
        conform = partial(conform_layouts, outputs=not is_backward, doubtful_inputs=doubtful_inputs)
        # The forward's values are freed once its fragments are spliced together.
        return _run(stages, *to_kernels, conform, *to_graph, *[free_dead_values] * is_backward)


def _run(stages: list[Trace], *passes: Callable[[Trace], Trace]) -> list[Trace]:
    stages = list(stages)
    for step in passes:
        stages.append(step(stages[-1]))
        if os.environ.get("JITCORE_VERIFY"):
            verify(stages[-1], stages[-2])
    return stages
