"""Replays the steps of a `torch.func` transform on fake tensors, and checks each against the recording.

The levels and wrappers are torch's own, so the tracer sees the ops that the batching rules and the derivatives run on
the plain tensors. The proxy of a wrapper describes that plain tensor. Only the results of the whole transform become
values of the ATen trace.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

import torch

from jitcore._torch import transforms
from jitcore.fake_tracing.tracer import WRONG_STRIDES, StrideCorrections, Tracer, Unlowerable
from jitcore.ir import layout
from jitcore.ir.sizes import hint, hints
from jitcore.ir.trace import Kind, Node
from jitcore.ir.transforms import TransformCall
from jitcore.ir.values import Proxy, Storage, Value
from jitcore.lowering.numbers import Numbers

Results = list[tuple[Proxy, Any]]


class Host(Protocol):
    """The part of a `Replay` that a transform uses."""

    tracer: Tracer
    numbers: Numbers
    fakes: dict[Value, torch.Tensor]

    def results_of(self, node: Node) -> Results: ...

    def take_symbolic_layouts(self, results: Results) -> None: ...

    def result_to_correct(self, recorded: Proxy, traced: Proxy, start: int) -> tuple[int, int]: ...

    def can_run_twice(self, node: Node, start: int) -> bool: ...


class TransformSteps:
    """One replay of the body of a transform."""

    def __init__(self, host: Host, call: TransformCall) -> None:
        self._host, self._tracer, self._call = host, host.tracer, call
        # The storage in the ATen trace for each recorded one, and the reverse.
        self._traced = {value.storage: value.storage for value in call.body.inputs if isinstance(value, Proxy)}
        self._recorded: dict[Storage, Storage] = dict(self._traced)

    def run(self) -> None:
        """Replay each step, and leave the fake tensors of its results in the host's `fakes`."""
        was_in_transform, self._tracer.in_transform = self._tracer.in_transform, True
        try:
            with self._call.own_levels(), torch.autograd.set_multithreading_enabled(False):
                for step in self._call.body.nodes:
                    self._evaluate(step) if step.op.kind is Kind.NUMBER else self._lower(step)
        finally:
            self._tracer.in_transform, self._tracer.corrections = was_in_transform, {}

    def _evaluate(self, step: Node) -> None:
        """Lower a step that gives numbers. A size is asked of the wrapper, since the proxy also has the batch sizes."""
        if any(isinstance(value, Proxy) for value in step.inputs):
            query = step.op.fn
            step = replace(step, op=replace(step.op, fn=lambda *args, **kwargs: query(*args, **kwargs)))
        self._host.numbers.evaluate(step, self._host.fakes.__getitem__)

    def _lower(self, step: Node) -> None:
        host, tracer = self._host, self._tracer
        start = len(tracer.nodes)
        results = host.results_of(step)
        if (corrections := self._corrections(results, start)) and host.can_run_twice(step, start):
            del tracer.nodes[start:]
            tracer.corrections = corrections
            results = host.results_of(step)
            tracer.corrections = {}
        for recorded, fake in results:
            self._check(step, recorded, fake)
        host.fakes.update(results)
        if host.numbers.dynamic_values:
            host.take_symbolic_layouts([(recorded, transforms.unwrapped(fake)) for recorded, fake in results])

    def _proxy_of(self, fake: torch.Tensor) -> Proxy:
        return self._tracer.proxy_of(transforms.unwrapped(fake))

    def _corrections(self, results: Results, start: int) -> StrideCorrections:
        """Return the strides to force on the ATen nodes from `start` on, where that can make a result match."""
        corrections = {}
        for recorded, fake in results:
            traced = self._proxy_of(fake)
            if hints(traced.shape) == hints(recorded.shape) and hints(traced.strides) != hints(recorded.strides):
                try:
                    corrections[self._host.result_to_correct(recorded, traced, start)] = hints(recorded.strides)
                except Unlowerable:
                    continue  # `_check` decides whether the difference matters
        return corrections

    def _check(self, step: Node, recorded: Proxy, fake: torch.Tensor) -> None:
        """Raise unless a fake result is what eager gave, apart from the strides of dimensions of size 1."""
        assert step.observed
        traced = self._proxy_of(fake)
        facts = [(each.dtype, each.device, hints(each.shape), each.lazy) for each in (recorded, traced)]
        if facts[0] != facts[1] or transforms.is_wrapped(fake) != recorded.transformed:
            raise Unlowerable(f"the fake kernel of {step.op} gives another dtype or shape")
        if not layout.equivalent(hints(recorded.shape), hints(recorded.strides), hints(traced.strides)):
            raise Unlowerable(f"{WRONG_STRIDES} in {step.op}")
        is_paired = self._traced.setdefault(recorded.storage, traced.storage) is traced.storage
        is_paired &= self._recorded.setdefault(traced.storage, recorded.storage) is recorded.storage
        if not is_paired or (hint(traced.offset) != hint(recorded.offset) and recorded.numel != 0):
            raise Unlowerable(f"the fake kernel of {step.op} aliases differently")
        if not step.op.bodies and fake.requires_grad != (recorded in step.observed.tracked_results):
            raise Unlowerable(f"{step.op} tracks gradients differently on fake tensors")
