"""Cuts a source trace into lowered regions and the opaque nodes between them."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitcore import _torch, modes
from jitcore.ir import checks
from jitcore.ir.trace import Kind, Mode, Node, Trace, free_values
from jitcore.ir.values import Proxy, values_in
from jitcore.lowering.escapes import find_exits
from jitcore.lowering.replay import Replay
from jitcore.lowering.tape import Tape
from jitcore.lowering.tracer import Tracer, Unlowerable

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Region:
    """A run of source nodes as one ATen trace, and one node of the autograd graph."""

    source: Trace
    forward: Trace  # its `saved` are the residuals of `tape.derivative`
    tape: Tape | None
    views: list[Node]
    counted: tuple[Proxy, ...]  # the inputs whose version eager would bump
    mode: Mode
    backward_sources: dict[Any, Trace]  # for each autograd.Function, the source trace of its backward


def _lower_span(trace: Trace, start: int, end: int, last_use: dict[Any, int]) -> Region:
    nodes = trace.nodes[start:end]
    inputs = free_values(nodes)
    outputs, views = find_exits(nodes, inputs, lambda proxy: last_use.get(proxy, -1) >= end)
    tracer = Tracer(trace.names)
    replay = Replay(tracer, set(views))
    tracked = {
        proxy: leaf for node in reversed(nodes) if node.observed for proxy, leaf in node.observed.tracked.items()
    }
    caching = any(node.mode and node.mode.casts is not None for node in nodes)
    with modes.mode(inference=False, grad=True):
        for proxy in inputs:
            fake = replay.fakes[proxy] = tracer.placeholder(proxy).requires_grad_(proxy in tracked)
            if caching and not tracked.get(proxy, True):
                replay.fakes[proxy] = fake.as_strided(proxy.shape, proxy.strides, proxy.offset)
                tracer.bind(replay.fakes[proxy], proxy)
        histories = [replay.fakes[proxy].grad_fn for proxy in inputs]
        try:
            with tracer.active():
                replay.run(nodes)
        finally:
            if caching:
                torch.clear_autocast_cache()
    if any(replay.fakes[proxy].grad_fn is not step for proxy, step in zip(inputs, histories)):
        raise Unlowerable("it rewrites the history of an older tensor", layout_known=True)
    forward = Trace("forward", inputs, tracer.nodes, outputs, trace.names, "lower")
    counted = tuple(proxy for proxy in inputs if _torch.version(replay.fakes[proxy]))
    differentiable = [proxy for proxy in outputs if replay.fakes[proxy].requires_grad]
    if any(replay.fakes[proxy].grad_fn is None for proxy in differentiable):
        raise Unlowerable("it returns a view made without grad of a tensor that has a history", layout_known=True)
    tape = Tape(replay, [proxy for proxy in inputs if proxy in tracked], differentiable) if differentiable else None
    forward.saved = tape.derivative.residuals if tape else ()
    source = Trace("region", inputs, nodes, tuple(differentiable), trace.names, ambient=trace.ambient)
    assert nodes[0].mode
    return Region(source, forward, tape, views, counted, nodes[0].mode, replay.backward_traces)


def _must_stay_opaque(node: Node) -> bool:
    if node.op.kind is not Kind.SOURCE or any(value.lazy for value in node.inputs):
        return True
    # The backward that a custom op registers is Python that nothing guards.
    return node.op.name.startswith("torch.ops.") and bool(
        node.observed and node.observed.tracked and node.mode and node.mode.grad
    )


def _kept(node: Node, layout_known: bool) -> list[Node]:
    """An opaque node, and checks on whatever about its results may depend on values."""
    proxies = () if layout_known else (value for value in node.outputs if isinstance(value, Proxy))
    tests = [Node(checks.CHECK_LAYOUT, (p, p.dtype, p.shape, p.strides), location=node.location) for p in proxies]
    if node.op.bodies:
        body = node.op.bodies[0]
        inner = [] if layout_known else [kept for step in body.nodes for kept in _kept(step, False)]
        body.nodes[:] = inner or body.nodes
    return [replace(node, op=replace(node.op, kind=Kind.OPAQUE)) if node.op.kind is Kind.SOURCE else node, *tests]


def _layout_follows_from_arguments(node: Node) -> bool:
    """For a node that was opaque from the start."""
    if node.op is checks.REBIND:
        return True
    return node.op.fn is getattr and all(isinstance(value, Proxy) for value in values_in(node.args))


def lower(trace: Trace) -> list[Region | Node]:
    nodes = trace.nodes
    last_use = {value: index for index, node in enumerate(nodes) for value in node.inputs}
    last_use.update(dict.fromkeys(trace.results, len(nodes)))
    position = {node: index for index, node in enumerate(nodes)}
    opaque = {node: _layout_follows_from_arguments(node) for node in nodes if _must_stay_opaque(node)}
    parts: list[Region | Node] = []
    start = 0
    while start < len(nodes):
        if nodes[start] in opaque:
            parts += _kept(nodes[start], opaque[nodes[start]])
            start += 1
            continue
        end = start + 1
        while end < len(nodes) and nodes[end] not in opaque and _inference(nodes[end]) == _inference(nodes[start]):
            end += 1
        try:
            parts.append(_lower_span(trace, start, end, last_use))
            start = end
        except Unlowerable as error:
            culprits = [error.node] if error.node in position else nodes[start:end]
            log.debug("%s at %s stays opaque: %s", culprits[0].op, culprits[0].location, error)
            opaque.update((node, error.layout_known) for node in culprits if node)
    return parts


def _inference(node: Node) -> bool:
    return bool(node.mode and node.mode.inference)
