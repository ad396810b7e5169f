"""Runs the pipeline on one fragment: on its forward, and on a backward for each pattern of cotangents that occurs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from jitcore._process import cached_property, closes_its_blocks, collector_paused
from jitcore.compiler.cotangents import CotangentDescriber, Undescribable
from jitcore.compiler.link import Linker
from jitcore.compiler.pipeline import BackwardInputs, Pipeline
from jitcore.compiler.stored import Retracer, Shelf, shared_with_backward
from jitcore.ir import checks, prims, traits
from jitcore.ir.sizes import Formula, Undecided, evaluate, hints
from jitcore.ir.trace import Kind, Renaming, Trace, symbols_in
from jitcore.ir.traits import Trait, communicates
from jitcore.ir.values import Proxy, Storage, map_leaves, storages_of
from jitcore.logs import compiling
from jitcore.lowering import Fragment, Unlowerable
from jitcore.lowering.tape import Cotangents, Derivative, GradientTape, Wanted
from jitcore.passes.conform_layouts import unverified
from jitcore.passes.reuse_buffers import worth_overwriting
from jitcore.passes.stream_gradients import BATCH_BYTES

_MAX_BACKWARDS = 64  # for one fragment


class Workshop(NamedTuple):
    """What the fragments of one compilation are compiled with."""

    pipeline: Pipeline
    linker: Linker
    shelf: Shelf
    retracer: Retracer


@dataclass(eq=False)
class Backward:
    """A fragment's backward for one pattern of cotangents. It is fused and linked only when it is first needed."""

    pipeline: Pipeline
    linker: Linker
    joined: list[Trace]  # its stages up to the one that starts from the values which the forward saved
    held: tuple[Proxy, ...]  # the saved values and fragment inputs that it takes, before the cotangents
    guards: list[Callable[[], Any]]  # each returns None while an autograd.Function's backward is unchanged
    conditions: list[Formula]  # what it assumes of symbols, beyond the call's guards
    gradients: tuple[Any, ...]  # a proxy or None for each differentiable input
    inputs: BackwardInputs
    store: Callable[[Backward], None] | None = None  # keeps it on disk; it is called once, when all stages are there

    @cached_property
    @closes_its_blocks
    def stages(self) -> list[Trace]:
        """All the stages of this backward, ending with the one that runs."""
        with collector_paused(), compiling("a backward"):
            return self.pipeline.finalise(self.joined, self.inputs)

    @cached_property
    def overwritten(self) -> list[int]:
        """The positions in `held` of the tensors that its kernels store results over."""
        kernels = (node.op.description for node in self.stages[-1].nodes if node.op.kind is Kind.KERNEL)
        donors = {donor for kernel in kernels for donor in kernel.reuse.values()}
        return [position for position, proxy in enumerate(self.held) if proxy in donors]

    @cached_property
    def held_storages(self) -> set[Storage]:
        return storages_of(self.held)

    @cached_property
    def reads_after_yields(self) -> list[set[Storage]]:
        """For each time that `run` yields, the storages that it reads before it yields again or returns."""
        found: list[set[Storage]] = []
        for node in self.stages[-1].nodes:
            if node.op is checks.YIELD:
                found.append(set())
            elif found:
                found[-1] |= storages_of(node.inputs)
        return found

    @cached_property
    @closes_its_blocks
    @collector_paused()
    @compiling("a backward")
    def run(self) -> Callable[..., Any]:
        """The function that computes the gradients.

        It takes a list of the `held` tensors and the cotangents, which it empties, and then the values of the symbols.
        If there are `reads_after_yields`, it gives a generator, as `passes/stream_gradients.py` describes.
        """
        function = self.linker.link(self.stages[-1]).function
        store, self.store = self.store, None
        if store:  # its kernels are being built meanwhile
            store(self)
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
        """Whether a gradient shares its memory with a cotangent, and so takes its strides from that cotangent."""
        trace = self.joined[-1]
        return not {c.storage for c in trace.inputs[len(self.held) :]}.isdisjoint(r.storage for r in trace.results)

    @cached_property
    def float32_products(self) -> set[str]:
        """The types of device on which autocast would lower the precision of one of this backward's ops."""
        results = (node.result for node in self.joined[-1].nodes if traits.has(node, Trait.MATMUL) and not node.writes)
        return {result.device.type for result in results if result.dtype is torch.float32}

    def is_valid_for(self, numbers: Sequence[Any]) -> bool:
        """Return whether this backward's guards pass, and its conditions hold for these values of the symbols."""
        try:
            values = dict(zip(self.joined[-1].symbols, numbers))
            return all(guard() is None for guard in self.guards) and all(c.at(values) for c in self.conditions)
        except Exception:
            return False


def _batches(tape: GradientTape) -> list[list[int]]:
    """Return the indices of the differentiable inputs in batches, in the order in which their gradients arrive."""
    batches, size = list[list[int]](), BATCH_BYTES
    for index in tape.arrival:
        if size >= BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(index)
        size += tape.inputs[index].nbytes
    return batches


class CompiledFragment:
    """The stages of a fragment's forward, and a cache of its backward passes.

    The backward for the tape's likely cotangents decides what the forward saves. Every other backward has to work
    from the same saved values. `overwritable` holds the storages that may be overwritten before the backward runs.
    `number` counts the fragments before this one.
    """

    def __init__(self, fragment: Fragment, number: int, workshop: Workshop, overwritable: Collection[Storage]) -> None:
        self.fragment, self.tape, self._number, self._workshop = fragment, fragment.tape, number, workshop
        self.linker, self._is_loaded, pipeline = workshop.linker, False, workshop.pipeline
        stages = pipeline.simplify([fragment.forward])
        self._unpartitioned = stages[-1]  # this stage still computes every residual
        self._residuals = Renaming(zip(fragment.forward.saved, self._unpartitioned.saved))
        backward = pipeline.differentiate(self.tape.derivative, self._residuals) if self.tape else None
        stages = pipeline.split(
            stages, backward[-1] if backward else None, overwritable, self.tape.inputs if self.tape else ()
        )
        self.stages = pipeline.finalise(stages)
        self.saved = stages[-1].saved
        self.draws_in_kernels = any(node.op in (prims.SEED, prims.DEVICE_SEED) for node in stages[-1].nodes)
        self.communicates = any(map(communicates, fragment.forward.nodes))
        # Maps the outputs of the lowered forward to those of the forward that runs.
        self.renaming = Renaming(zip(fragment.forward.outputs, self.stages[-1].outputs))
        self.batches = _batches(self.tape) if self.tape else []
        self._backwards: dict[tuple[Cotangents, Wanted], list[Backward | None]] = {}  # None is a failure to compile
        # The backward that decided the partition, until it is first asked for.
        self._simplified: dict[tuple[Cotangents, Wanted], list[Trace]] = {}
        if self.tape and backward:
            self._simplified[self.tape.likely_cotangents, None] = backward
        self.last_backward: Backward | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the backwards, which are stored apart."""
        return vars(self) | {"_is_loaded": True, "_backwards": {}, "_simplified": {}, "last_backward": None}

    @property
    def default_backward(self) -> Backward | None:
        """The backward for the tape's default cotangents, at the recorded sizes."""
        numbers = hints(self.fragment.symbols)
        return self.backward_for(self.tape.default_cotangents, None, numbers) if self.tape else None

    def link_likely_backward(self) -> None:
        """Compile the backward that lowering has traced, ahead of its first use."""
        for cotangents, wanted in [*self._simplified]:
            if backward := self.backward_for(cotangents, wanted, hints(self.fragment.symbols)):
                _ = backward.run

    def _join(self, derivative: Derivative, stages: list[Trace]) -> Backward | None:
        """Make a backward start from the forward's saved values and symbols. Return None if it needs any others."""
        cotangents = derivative.trace.inputs[len(derivative.residuals) :]
        joined = self._workshop.pipeline.join(stages, self._unpartitioned, self.saved, cotangents)
        symbols = self.fragment.symbols
        if joined is None or (symbols and not set(symbols_in(joined[-1].nodes)) <= set(symbols)):
            return None
        joined = [replace(trace, symbols=symbols) for trace in joined]
        assert self.tape
        is_plain = not any(gradient and gradient.wrapping for gradient in derivative.gradients)
        batches = [{index: self.tape.inputs[index] for index in batch} for batch in self.batches if is_plain]
        held = joined[-1].inputs[: -len(cotangents)]
        return Backward(
            self._workshop.pipeline,
            self.linker,
            joined,
            held,
            derivative.guards,
            derivative.conditions,
            derivative.gradients,
            BackwardInputs(unverified(self._unpartitioned), worth_overwriting(self.stages[-1]), batches),
        )

    @closes_its_blocks
    @collector_paused()
    @compiling("a backward")
    def _load_or_derive(self, cotangents: Cotangents, wanted: Wanted) -> Backward | None:
        """Return the backward for a new pattern of cotangents, from the disk if it is there."""
        shelf = self._workshop.shelf
        if not (key := shelf.backward_key((self._number, cotangents, wanted))):
            return self._derive(cotangents, wanted)
        shared = shared_with_backward(self.saved, self.fragment.symbols)
        if backward := shelf.load_backward(key, shared):
            return backward
        # A backward with conditions may have raised the lower bounds of sizes, which another process must not inherit.
        if (backward := self._derive(cotangents, wanted)) and not backward.conditions:
            backward.store = partial(shelf.store_backward, key, shared)
        return backward

    def _derive(self, cotangents: Cotangents, wanted: Wanted) -> Backward | None:
        """Trace and simplify the backward for a new pattern of cotangents. Return None if that is impossible."""
        assert self.tape
        if simplified := self._simplified.pop((cotangents, wanted), None):
            return self._join(self.tape.derivative, simplified)
        try:
            if self._is_loaded:
                derivative = self._workshop.retracer.differentiate(self.fragment, self._number, cotangents, wanted)
            else:
                derivative = self.tape.differentiate(cotangents, wanted)
        except Unlowerable:
            return None
        if not set(derivative.residuals) <= set(self.fragment.forward.saved):
            return None
        try:
            return self._join(derivative, self._workshop.pipeline.differentiate(derivative, self._residuals))
        except Undecided:  # a user's pass needs ints, and it is too late to specialize the sizes
            return None

    def backward_for(self, cotangents: Cotangents, wanted: Wanted, numbers: Sequence[Any]) -> Backward | None:
        """Return the backward for a pattern of cotangents and these values of the symbols, compiling it if need be.

        Return None if it cannot be compiled from what the forward saved, or if the fragment has too many already.
        """
        known = self._backwards.setdefault((cotangents, wanted), [])
        for backward in known:
            if backward is None or backward.is_valid_for(numbers):
                return backward
        if sum(map(len, self._backwards.values())) >= _MAX_BACKWARDS:
            return None
        known.append(self._load_or_derive(cotangents, wanted))
        return known[-1] if known[-1] and known[-1].is_valid_for(numbers) else None

    def backward_for_tensors(
        self, grads: Sequence[Any], wanted: Wanted, numbers: Sequence[Any]
    ) -> tuple[Backward | None, list[Any]]:
        """Return the backward compiled for these real cotangents, or None, and the plain tensors to call it with."""
        assert self.tape
        if not numbers and all(grad is None or type(grad) is torch.Tensor for grad in grads):
            layouts = tuple(None if grad is None else grad.stride() for grad in grads)
            return self.backward_for(layouts, wanted, numbers), [grad for grad in grads if grad is not None]
        describer = CotangentDescriber(dict(zip(self.fragment.symbols, numbers)))
        try:
            backward = self.backward_for(tuple(map(describer.describe, self.tape.outputs, grads)), wanted, numbers)
        except Undescribable:
            return None, []
        if describer.copied and backward and backward.returns_cotangent:  # the copy's strides are not eager's
            backward = None
        return backward, describer.tensors
