"""Runs PyTorch's autograd engine on the fake tensors of a forward, and records the ATen ops of the backward.

A *step* is a node of torch's autograd graph, and is identified by its sequence number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from jitcore import _torch
from jitcore._torch import autograd
from jitcore.fake_tracing.tracer import Tracer
from jitcore.ir.trace import Location, Node
from jitcore.logs import Progress


class Forward(Protocol):
    """The part of a `Replay` that a backward uses."""

    tracer: Tracer

    def node_being_differentiated(self) -> Node | None: ...


class BackwardPass:
    """One run of the engine under an active tracer. It attributes each ATen node and guard to a source node."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.steps: list[int] = []  # for each new ATen node, the step that ran it, or -1
        self.ran: list[Any] = []  # the steps that the engine has run
        self.specializing: list[Node] = []  # the source nodes whose derivatives specialized a volatile symbol
        self.arrival: list[int] = []  # the numbers of the leaves, in the order in which their gradients are complete
        self.current: Node | None = None  # the source node whose derivative is running
        self._progress = Progress("differentiating")

    def run(self, roots: Sequence[Any], cotangents: Any, leaves: Sequence[Any], **options: Any) -> tuple[Any, ...]:
        """Return a fake tensor or None for the gradient of each leaf. `options` go to `torch.autograd.grad`."""
        options = {"retain_graph": True, "allow_unused": True, **options}
        tracer = self.forward.tracer
        locate: Callable[[], Location | None] = tracer.locate
        tracer.locate, tracer.in_backward = self._locate, True
        hooks = [step.register_prehook(self._between_steps) for step in autograd.steps_behind(roots)]
        hooks += [leaf.register_hook(partial(self._arrive, n)) for n, leaf in enumerate(leaves)]
        try:
            with torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(roots, leaves, cotangents, **options)
        finally:
            tracer.locate, tracer.in_backward = locate, False
            for hook in hooks:
                hook.remove()
        self._between_steps(None)
        return gradients

    def _arrive(self, number: int, grad: Any) -> None:
        self.arrival.append(number)

    def _locate(self) -> Location | None:
        """Return the location for a new ATen node, and note the step that is running it."""
        step = _torch.current_autograd_node()
        self.steps.append(autograd.sequence_number(step) if step else -1)
        self.current = self.forward.node_being_differentiated()
        return self.current.location if self.current else None

    def _between_steps(self, grads: Any) -> None:
        """Attribute the newest guards on symbols to the step that has just run, and move on to the next step."""
        self._progress(len(self.steps))
        node = self.current
        if self.forward.tracer.symbols.collect_guards(node.location if node else None) and node:
            self.specializing.append(node)
        self.current = self.forward.node_being_differentiated()
        if step := _torch.current_autograd_node():
            self.ran.append(step)
