"""The order of the passes between a lowered fragment and the code that runs.

    forward:   lower ─► simplify ─► split ─► finalise ─► link
    backward:  differentiate (which simplifies) ─► join ─► finalise ─► link

`simplify` runs `_op_passes`, `split` is the partition, `join` adds to the backward what it has to recompute, and
`finalise` runs `_kernel_passes`.

To add a pass, add one line to `_op_passes` if it works on ATen ops or primitives, or to `_kernel_passes` if it works
on fused kernels. Both lists run on the forward and on each backward.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from jitcore import lowering
from jitcore.compiler.claims import ClaimMarkers, offer
from jitcore.executors.selection import Selection
from jitcore.ir.trace import Pass, Renaming, Trace
from jitcore.ir.values import Proxy, Storage, storages_of
from jitcore.ir.verifier import verify
from jitcore.logs import Progress
from jitcore.lowering.tape import Derivative
from jitcore.passes.attention import attention_kernels, prepare_attention
from jitcore.passes.capture import capture
from jitcore.passes.claim import claim_calls, claim_ops
from jitcore.passes.common_subexpressions import common_subexpressions
from jitcore.passes.conform_layouts import conform_layouts
from jitcore.passes.dead_code import dead_code
from jitcore.passes.decompose import decompose, few_rows, random
from jitcore.passes.defer_waits import defer_waits
from jitcore.passes.device_numbers import device_numbers
from jitcore.passes.device_seeds import device_seeds
from jitcore.passes.free_dead_values import free_dead_values
from jitcore.passes.fuse import fuse, materialised
from jitcore.passes.grouped_heads import grouped_heads
from jitcore.passes.hoist_counters import hoist_counters
from jitcore.passes.inline_backward import by_phases, has_backward, rematerialise, update_early, without_markers
from jitcore.passes.overwrites import overwrites
from jitcore.passes.partition import (
    Memory,
    exposed_storages,
    partition,
    recomputable_under,
    recompute,
    without_unused_states,
)
from jitcore.passes.partition.recipes import generator_states
from jitcore.passes.place_products import place_products
from jitcore.passes.private_copies import private_copies
from jitcore.passes.product_epilogues import product_epilogues
from jitcore.passes.reuse_buffers import reuse_buffers
from jitcore.passes.small_products import announce_products, small_products
from jitcore.passes.stream_gradients import stream_gradients
from jitcore.passes.user import supervised


class BackwardInputs(NamedTuple):
    """What the passes need to know of the tensors around a backward."""

    doubtful: Collection[Proxy] = ()  # the values of the forward whose layouts nothing has checked
    spare: Collection[Proxy] = ()  # the saved values that nothing else can see, so that kernels may store over them
    batches: Sequence[Mapping[int, Proxy]] = ()  # the differentiable inputs, grouped by when their gradients are due


@dataclass(frozen=True)
class Pipeline:
    """The passes of one compilation.

    A *stage* is a trace after one pass. A method that takes `stages` runs its passes on the last of them, and returns a
    new list with the further stages appended.
    """

    executors: Selection
    user_passes: tuple[Pass, ...]
    fusing: bool  # whether an executor makes kernels for any of the trace's devices
    # The storages of the call's inputs, or None if kernels are not to draw eager's random numbers.
    guarded: Collection[Storage] | None = None
    markers: ClaimMarkers = field(default_factory=ClaimMarkers)

    def lower(self, source: Trace) -> lowering.Lowered:
        """Lower a source trace to fragments of ATen ops and the opaque nodes between them."""
        if not self.executors.has_claims:
            return lowering.lower(source)
        lowered = lowering.lower(self.markers.prepare(source, self.executors))
        self.markers.report(lowered, self.executors)
        return lowered

    def _op_passes(self) -> list[Pass]:
        """Return the passes that run before it is decided what the forward saves."""
        executors = self.executors
        passes: list[Pass] = []
        if executors.has_claims:
            passes.append(partial(claim_calls, call_for=self.markers.call_for))
        passes.extend(map(supervised, self.user_passes))
        if executors.has_claims:
            passes.append(partial(claim_ops, offer=partial(offer, executors=executors)))
        passes.append(partial(grouped_heads, fuses=executors.fuses))
        if self.fusing:
            passes.append(dead_code)
            passes.append(self._decompose)
            passes.append(partial(prepare_attention, machines=executors.fused_for, in_triton=executors.prefers_triton))
            passes.append(overwrites)
            passes.append(private_copies)
            if executors.cuda_graphs:
                passes.append(device_seeds)
        passes.append(common_subexpressions)
        passes.append(dead_code)
        passes.append(self._generator_states)
        return passes

    def _decompose(self, trace: Trace) -> Trace:
        """Rewrite ATen ops as primitives, and random ops too if kernels have a source of numbers."""
        executors = self.executors
        numbers: random.Source | None = None
        if executors.fast_random:
            numbers = random.fast_numbers
        elif self.guarded is not None and not trace.boxed:  # nothing checks that a backward may reserve numbers
            numbers = random.EagerNumbers(trace, executors.draw_rule, self.guarded, executors.cuda_graphs)
        return decompose(trace, executors.fused_for, executors.prefers_triton, numbers)

    def _generator_states(self, trace: Trace) -> Trace:
        """Let a backward repeat the draws that it is to recompute. A CUDA graph cannot read a generator's state."""
        devices = () if trace.boxed or self.executors.cuda_graphs else ("cpu", "cuda")
        return generator_states(trace, recomputable_under(self.executors.memory_budget), devices)

    def _kernel_passes(self, is_backward: bool, inputs: BackwardInputs) -> list[Pass]:
        """Return the passes that run after it is decided what the forward saves."""
        executors = self.executors
        passes: list[Pass] = []
        if self.fusing:
            if executors.cuda_graphs:
                passes.append(device_numbers)
            passes.append(hoist_counters)
            passes.append(partial(few_rows, machines=executors.fused_for, is_wanted=executors.fuses_product))
            passes.append(partial(product_epilogues, machines=executors.fused_for))
            passes.append(partial(by_phases, partial(fuse, machines=executors.machine)))
            passes.append(partial(reuse_buffers, spare=inputs.spare))
            passes.append(partial(attention_kernels, machines=executors.machine))
            passes.append(partial(place_products, allocators=executors.allocator))
            passes.append(partial(small_products, multiplies=executors.multiplies))
        passes.append(partial(conform_layouts, outputs=not is_backward, doubtful_inputs=inputs.doubtful))
        if is_backward:
            passes.append(partial(stream_gradients, batches=inputs.batches))
        if executors.cuda_graphs:
            passes.append(capture)
        passes.append(defer_waits)
        if is_backward:  # the forward's values are freed once its fragments have been spliced together
            passes.append(free_dead_values)
        return passes

    def simplify(self, stages: list[Trace]) -> list[Trace]:
        """Hand ops to the executors that claim them, run the user's passes, and rewrite ATen ops as primitives."""
        if self.fusing and not stages[-1].boxed:
            announce_products(stages[-1], self.executors.expect_product)
        return _run(stages, self._op_passes())

    def differentiate(self, derivative: Derivative, residuals: Renaming) -> list[Trace]:
        """Return the stages of a backward up to the end of `simplify`.

        `residuals` maps the forward values that the backward reads to what they became in the forward's passes.
        """
        lowered = derivative.trace
        renaming = Renaming((value, residuals(value)) for value in derivative.residuals)
        renamed = lowered.derive("lower", [renaming.node(node) for node in lowered.nodes], renaming)
        return self.simplify([replace(renamed, inputs=tuple(dict.fromkeys(renaming(lowered.inputs))))])

    def split(
        self, stages: list[Trace], backward: Trace | None, overwritable: Collection[Storage], tracked: Sequence[Proxy]
    ) -> list[Trace]:
        """Partition a forward: decide what it saves, and so what `backward` has to recompute.

        `overwritable` are the storages that may be overwritten before the backward runs, and `tracked` are the inputs
        that require grad.
        """
        budget = self.executors.memory_budget

        def choose_saved(forward: Trace) -> Trace:
            if has_backward(forward):
                forward = dead_code(
                    rematerialise(forward, partial(materialised, machines=self.executors.machine), budget)
                )
                used = {value for node in forward.nodes for value in node.inputs}
                forward = replace(forward, nodes=without_unused_states(forward.nodes, used))
                forward = update_early(forward)
                return replace(forward if self.fusing else without_markers(forward), stage="cut")
            if backward is None:
                return replace(forward, stage="cut", nodes=without_unused_states(forward.nodes, ()))
            filled = materialised(replace(forward, saved=()), self.executors.machine)
            unsafe = exposed_storages(forward, overwritable, storages_of(tracked) if budget else ())
            memory = Memory(filled, unsafe, storages_of(forward.saved))
            return replace(dead_code(partition(forward, backward, memory, budget)), stage="cut")

        return _run(stages, [choose_saved])

    def join(
        self, stages: list[Trace], forward: Trace, saved: Collection[Proxy], cotangents: tuple[Proxy, ...]
    ) -> list[Trace] | None:
        """Make a backward recompute, from the `saved` values of `forward`, the others that it reads.

        Return None if the saved values do not suffice.
        """
        backward = recompute(stages[-1], forward, saved, cotangents, self.executors.memory_budget)
        return None if backward is None else _run(stages, [lambda _: backward])

    def finalise(self, stages: list[Trace], inputs: BackwardInputs | None = None) -> list[Trace]:
        """Fuse a trace and make it ready to link."""
        return _run(stages, self._kernel_passes(stages[-1].boxed, inputs or BackwardInputs()))


def _run(stages: list[Trace], passes: list[Pass]) -> list[Trace]:
    """Return `stages` followed by the result of each pass in turn, which is verified if JITCORE_VERIFY is set."""
    stages = list(stages)
    progress = Progress("transforming", len(passes), "passes")
    for done, run_pass in enumerate(passes):
        progress(done)
        stages.append(run_pass(stages[-1]))
        if os.environ.get("JITCORE_VERIFY"):
            verify(stages[-1], stages[-2])
    return stages
