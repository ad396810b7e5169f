"""The autograd graph of a fragment on fake tensors, which yields a backward trace for any cotangents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from jitcore import _torch
from jitcore.fake_tracing.tracer import Specialized, Unlowerable
from jitcore.frontend import Stopped
from jitcore.ir import layout, modes
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Formula
from jitcore.ir.trace import Location, Node, Trace, free_values
from jitcore.ir.values import Proxy, plain_of
from jitcore.lowering.replay import Replay
from jitcore.lowering.wrappers import Outline

# For each differentiable output, the strides of its cotangent or the outline of a wrapper, or None if it has none.
Cotangents = tuple[Shape | Outline | None, ...]


@dataclass
class Derivative:
    trace: Trace  # from residuals, then cotangents, to a gradient or None for each differentiable input
    residuals: tuple[Proxy, ...]  # the forward values that eager's backward reads
    guards: list[Callable[[], Any]]  # each returns None while a custom backward would still do the same
    gradients: tuple[Any, ...]  # each a proxy or None, of whose plain tensors the trace's outputs consist
    conditions: list[Formula] = field(default_factory=list)  # on the symbols


def _outline(proxy: Proxy) -> Outline:
    if proxy.wrapping and proxy.wrapping.pending:
        return _outline(proxy.inner[0])
    strides = layout.preserved_strides(*proxy.layout)
    return Outline(proxy.dtype, proxy.device, proxy.shape, strides, proxy.wrapping, tuple(map(_outline, proxy.inner)))


def _natural(output: Proxy) -> Shape | Outline:
    outline = _outline(output)
    return outline if outline.wrapping else outline.strides


class Tape:
    def __init__(self, replay: Replay, inputs: Sequence[Proxy], outputs: Sequence[Proxy]) -> None:
        self.replay = replay
        self.outputs = tuple(outputs)
        # An edge to an input that no output depends on would run that input's own backward, which eager does not.
        graph = _graph([replay.fakes[output] for output in outputs])
        reached = {*graph, *(id(node.variable) for node in graph if hasattr(node, "variable"))}
        self.inputs = tuple(p for p in inputs if (replay.fakes[p].grad_fn or id(replay.fakes[p])) in reached)
        self._saving: set[int] = set()
        self.derivative = self._differentiate(self.natural, blame=True)
        self.upstream, self.reach = self._structure()

    @property
    def natural(self) -> Cotangents:
        return tuple(map(_natural, self.outputs))

    @property
    def cotangents(self) -> tuple[Proxy, ...]:
        return self.derivative.trace.inputs[len(self.derivative.residuals) :]

    def differentiate(self, layouts: Cotangents) -> Derivative:
        """After the call's guards are fixed, so whatever it assumes of sizes has to be checked for itself."""
        symbols = self.replay.tracer.symbols
        derivative = self._differentiate(layouts, blame=False)
        symbols.collect(None)
        derivative.conditions = [condition for condition, _ in symbols.guards.values()]
        return derivative

    def _differentiate(self, layouts: Cotangents, blame: bool) -> Derivative:
        replay, tracer = self.replay, self.replay.tracer
        given = [(output, strides) for output, strides in zip(self.outputs, layouts) if strides is not None]
        outlines = [(o, s if type(s) is Outline else Outline(o.dtype, o.device, o.shape, s)) for o, s in given]
        wrapped = [outline.proxy(tracer.names, f"grad_{output.name}") for output, outline in outlines]
        cotangents = plain_of(wrapped)
        at: list[Any] = [None]
        steps: list[int] = []
        fixing: list[Node] = []

        def locate() -> Location | None:
            steps.append(current._sequence_nr() if (current := _torch.current_autograd_node()) else -1)
            at[0] = replay.running_backward()
            return at[0].location if at[0] else None

        def track(_: Any) -> None:
            if tracer.symbols.collect(at[0] and at[0].location) and at[0]:
                fixing.append(at[0])
            at[0] = replay.running_backward()

        roots, seeds = [replay.fakes[output] for output, _ in given], [*map(tracer.placeholder, wrapped)]
        with (
            tracer.active(),
            modes.mode(inference=False, autocast=()),
            torch.autograd.set_multithreading_enabled(False),
        ):
            tracer.nodes, tracer.locate, tracer.forward, replay.backward_guards = [], locate, False, []
            hooks = [node.register_prehook(track) for node in _graph(roots)]
            try:
                leaves = [replay.fakes[value] for value in self.inputs]
                grads = torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)
                outputs = plain_of(gradients := tuple(map(tracer.proxy_of, grads)))
            except (Exception, Stopped) as error:
                raise Unlowerable(f"its backward cannot be traced: {error}", at[0], layout_known=True) from error
            finally:
                for hook in hooks:
                    hook.remove()
            nodes, guards = tracer.nodes, replay.backward_guards
        track(None)
        if blame and fixing:
            raise Specialized(fixing[0])
        residuals = tuple(value for value in free_values(nodes, outputs) if value not in cotangents)
        held = set(residuals)
        self._saving.update(step for step, node in zip(steps, nodes) if not held.isdisjoint(node.inputs))
        trace = Trace("backward", (*residuals, *cotangents), nodes, outputs, tracer.names, "lower", boxed=True)
        if trace.written() & {value.storage for value in trace.inputs}:
            raise Unlowerable("a backward writes to a saved tensor or a cotangent", layout_known=True)
        return Derivative(trace, residuals, guards, gradients)

    def _structure(self) -> tuple[list[tuple[int, ...]], list[int]]:
        """For each output: the outputs that it was computed from, and a bit for each step that saves tensors."""
        fakes = [self.replay.fakes[output] for output in self.outputs]
        edges = {(fake.grad_fn, fake.output_nr): 1 << index for index, fake in enumerate(fakes)}
        bits = {step: 1 << bit for bit, step in enumerate(self._saving)}
        above: dict[Any, int] = {}
        saving: dict[Any, int] = {}
        for node in _graph(fakes):
            above[node], saving[node] = 0, bits.get(node._sequence_nr(), 0)
            for edge in (edge for edge in node.next_functions if edge[0] is not None):
                above[node] |= above[edge[0]] | edges.get(edge, 0)
                saving[node] |= saving[edge[0]]
        masks = [above.get(fake.grad_fn, 0) for fake in fakes]
        return [tuple(i for i in range(len(fakes)) if mask >> i & 1) for mask in masks], [
            saving.get(f.grad_fn, 0) for f in fakes
        ]


def _graph(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The autograd nodes behind some tensors, each after those that it passes gradients to."""
    order: list[Any] = []
    seen: set[Any] = {None}
    stack: list[tuple[Any, bool]] = [(tensor.grad_fn, False) for tensor in tensors]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((parent, False) for parent, _ in node.next_functions)]
    return order
