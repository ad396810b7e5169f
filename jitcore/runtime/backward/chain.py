"""Runs one backward pass through a call that has several autograd nodes.

The node of each output leaves its cotangent here. The first link to run then starts the backward for all the inputs,
and each link advances it until its own gradients are there.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from jitcore import _torch
from jitcore.runtime.backward.links import LinkSpec
from jitcore.runtime.backward.rerun import Grads
from jitcore.runtime.backward.state import BackwardState, Batch


class _Pass:
    """What one run of the engine has brought to a call so far, and the gradients that no link has collected yet."""

    def __init__(self, outputs: int) -> None:
        self.cotangents: list[Tensor | None] = [None] * outputs
        self.awaited = set(range(outputs))
        self.batches: Iterator[Batch] | None = None
        self.ready: Batch = {}
        self.lock = threading.RLock()  # the nodes for different devices run on different threads


class Chain:
    """The autograd nodes of one call. They keep it alive, so it refers to them weakly."""

    def __init__(self, state: BackwardState) -> None:
        self.state = state
        self.output_nodes: dict[int, weakref.ref[Any]] = {}
        self.link_nodes: list[tuple[LinkSpec, weakref.ref[Any]]] = []
        self._passes: dict[int, _Pass] = {}

    def _current(self) -> _Pass:
        if (task := _torch.graph_task()) not in self._passes:
            self._passes.setdefault(task, _Pass(len(self.output_nodes)))
            _torch.after_backward_pass(partial(self._passes.__delitem__, task))
        return self._passes[task]

    def arrive(self, index: int, cotangent: Tensor | None) -> None:
        """Take the cotangent of an output."""
        current = self._current()
        current.cotangents[index] = cotangent
        current.awaited.discard(index)

    def _wanted(self, links: Sequence[tuple[LinkSpec, weakref.ref[Any]]]) -> tuple[int, ...]:
        """Return the inputs of these links whose gradients the running pass asks for."""
        alive = ((link, node) for link, reference in links if (node := reference()))
        return tuple(sorted(link.inputs[n] for link, node in alive for n in _torch.wanted_inputs(node)))

    def _expects_more(self, current: _Pass) -> bool:
        """Return whether a cotangent is still to come. The engine runs later nodes first, so that is rare."""
        return any((node := self.output_nodes[index]()) and _torch.will_run(node) for index in current.awaited)

    def gradients(self, link: LinkSpec, node: Any) -> Grads:
        """Return the gradients of the inputs of a link, whose autograd node is running."""
        current = self._current()
        with current.lock:
            if current.batches is None and self._expects_more(current):
                # All that reaches this link has arrived, so it can have a backward of its own.
                wanted = self._wanted([(link, weakref.ref(node))])
                batches = self.state.gradients(current.cotangents, wanted, is_last=False)
                found = {index: gradient for batch in batches for index, gradient in batch.items()}
                return [found.get(index) for index in link.inputs]
            if current.batches is None:
                asked = None if _torch.is_whole_pass() else self._wanted(self.link_nodes)
                current.batches, current.cotangents = self.state.gradients(current.cotangents, asked), []
            ready = current.ready
            while not all(index in ready for index in link.inputs) and (batch := next(current.batches, None)):
                ready.update(batch)
                batch.clear()
            return [ready.pop(index, None) for index in link.inputs]
