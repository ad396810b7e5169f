"""Cuts a source trace into lowered fragments and the opaque nodes between them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitcore import _torch
from jitcore.fake_tracing.tracer import Specialized, Tracer, Unlowerable
from jitcore.ir import checks, modes, traits
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Kind, Mode, Node, Trace, free_values, symbols_in
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, map_leaves, plain_of, values_in
from jitcore.ir.wrapping import is_portable
from jitcore.lowering.escapes import find_exits
from jitcore.lowering.numbers import Numbers
from jitcore.lowering.replay import Replay
from jitcore.lowering.tape import Tape

log = logging.getLogger(__name__)
_MAX_RESTARTS = 8


@dataclass(eq=False)
class Fragment:
    """A run of source nodes as one ATen trace, and one node of the autograd graph."""

    source: Trace
    forward: Trace  # its `saved` are the residuals of `tape.derivative`
    outputs: tuple[Proxy, ...]  # like the inputs of `source` they may be wrappers, unlike those of `forward`
    tape: Tape | None
    views: list[Node]
    counted: tuple[Proxy, ...]  # the inputs whose version eager would bump
    mode: Mode
    backward_sources: dict[Any, Trace]  # for each autograd.Function, the source trace of its backward

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """What its backward passes may need besides tensors."""
        return self.source.symbols


def _on_tensors(nodes: list[Node]) -> list[Node]:
    """Without the numbers, which are resolved apart."""

    def strip(tree: Any) -> Any:
        return map_leaves(lambda leaf: None if type(leaf) is Value else leaf, tree)

    return [
        replace(node, args=strip(node.args), kwargs=strip(node.kwargs), result=strip(node.result))
        if any(type(value) is Value for value in (*node.inputs, *node.outputs))
        else node
        for node in nodes
    ]


def _lower_span(trace: Trace, span: list[Node], used_later: Any, numbers: Numbers) -> Fragment:
    nodes = [node for node in span if node.op.kind is not Kind.NUMBER]
    plain = _on_tensors(nodes)
    originals = dict(zip(plain, nodes))
    inputs = free_values(plain)
    try:
        outputs, repeated = find_exits(plain, inputs, used_later)
    except Unlowerable as error:
        error.node = error.node and originals[error.node]
        raise
    views = [originals[node] for node in repeated]
    tracer = Tracer(trace.names, numbers.symbols)
    replay = Replay(tracer, numbers, set(views))
    tracked = {
        proxy: leaf for node in reversed(nodes) if node.observed for proxy, leaf in node.observed.tracked.items()
    }
    caching = any(node.mode and node.mode.casts is not None for node in nodes)
    with modes.mode(inference=False, grad=True):
        for proxy in inputs:
            fake = replay.fakes[proxy] = tracer.placeholder(proxy).requires_grad_(proxy in tracked)
            if caching and not tracked.get(proxy, True):
                replay.fakes[proxy] = fake.as_strided(fake.shape, fake.stride(), fake.storage_offset())
                tracer.bind(replay.fakes[proxy], proxy)
        histories = [replay.fakes[proxy].grad_fn for proxy in inputs]
        try:
            with tracer.active():
                replay.run(span)
        finally:
            if caching:
                torch.clear_autocast_cache()
    if any(replay.fakes[proxy].grad_fn is not step for proxy, step in zip(inputs, histories)):
        raise Unlowerable("it rewrites the history of an older tensor", layout_known=True)
    if not all(is_portable(m.wrapping) for proxy in (*inputs, *outputs) for m in proxy.family if m.wrapping):
        raise Unlowerable("a wrapper whose context holds tensors enters or leaves it")
    forward = Trace("forward", plain_of(inputs), tracer.nodes, plain_of(outputs), trace.names, "lower")
    counted = tuple(proxy for proxy in inputs if _torch.version(replay.fakes[proxy]))
    differentiable = [proxy for proxy in outputs if replay.fakes[proxy].requires_grad]
    if any(replay.fakes[proxy].grad_fn is None for proxy in differentiable):
        raise Unlowerable("it returns a view made without grad of a tensor that has a history", layout_known=True)
    tape = Tape(replay, [proxy for proxy in inputs if proxy in tracked], differentiable) if differentiable else None
    forward.saved = tape.derivative.residuals if tape else ()
    source = Trace("fragment", inputs, nodes, tuple(differentiable), trace.names, ambient=trace.ambient)
    assert nodes[0].mode
    return Fragment(source, forward, outputs, tape, views, counted, nodes[0].mode, replay.backward_traces)


def _must_stay_opaque(node: Node) -> bool:
    if node.op.kind is Kind.NUMBER:
        return False
    if node.op.kind is not Kind.SOURCE or any(isinstance(value, Proxy) and value.lazy for value in node.inputs):
        return True
    wrapped = (
        m.wrapping for v in (*node.inputs, *node.outputs) if isinstance(v, Proxy) for m in v.family if m.wrapping
    )
    if any(recipe.differentiates_inside or not recipe.complete for recipe in wrapped):
        return True
    # The backward that a custom op registers is Python that nothing guards.
    return traits.has(node, Trait.CUSTOM) and bool(
        node.observed and node.observed.tracked and node.mode and node.mode.grad
    )


def _with_checks(nodes: list[Node], varying: Any) -> list[Node]:
    """The body of an opaque Function, which checks the sizes that it has taken for constants."""
    checked = []
    for node in nodes:
        if node.op.bodies:
            node.op.bodies[0].nodes[:] = _with_checks(node.op.bodies[0].nodes, varying)
        fixed = (out for out in node.outputs if isinstance(out, Proxy) and out not in varying)
        checked += [
            node,
            *(Node(checks.CHECK_LAYOUT, (p, p.dtype, *p.layout, p.name), location=node.location) for p in fixed),
        ]
    return checked


def _layout_follows_from_arguments(node: Node) -> bool:
    """For a node that was opaque from the start."""
    if node.op is checks.REBIND or (node.observed and node.observed.predictable):
        return True
    return node.op.fn is getattr and all(isinstance(value, Proxy) for value in values_in(node.args))


def _inference(node: Node) -> bool:
    return bool(node.mode and node.mode.inference)


class _Lowering:
    """One attempt, with symbols of its own."""

    def __init__(self, trace: Trace, opaque: dict[Node, bool]) -> None:
        """`opaque` says of each such node whether its results' layouts follow from its arguments."""
        self.trace, self.opaque = trace, opaque
        self.numbers = Numbers(trace, trace.frozen)
        self.stages: list[list[Fragment | Node]] = [[]]  # each but the last ends with an opaque node
        reads = ((v, n) for n, node in enumerate(trace.nodes) if node.op.kind is not Kind.NUMBER for v in node.inputs)
        self.last_use = dict(reads) | dict.fromkeys(trace.results, len(trace.nodes))

    def _replay(self) -> Replay:
        return Replay(Tracer(self.trace.names, self.numbers.symbols), self.numbers, ())

    def _end_of_span(self, start: int) -> int:
        nodes, end = self.trace.nodes, start + 1
        while end < len(nodes) and nodes[end] not in self.opaque:
            if nodes[end].op.kind is not Kind.NUMBER and _inference(nodes[end]) != _inference(nodes[start]):
                break
            end += 1
        return end

    def _keep(self, node: Node) -> None:
        known = self.opaque[node]
        if node.op.fn is torch.Tensor.tolist:  # the number of its results is part of the trace
            self.numbers.symbols.fix(node.args[0].shape, node.location)
        varies = any(isinstance(out, Proxy) and out in self.trace.varying for out in node.outputs)
        inferred = self._replay().infer(node) if known and varies and not self.trace.frozen else {}
        self.numbers.after_opaque(node, inferred, checked=not known)
        self.stages[-1].append(node)
        self.stages.append([])

    def run(self) -> None:
        nodes, start = self.trace.nodes, 0
        while start < len(nodes):
            if (first := nodes[start]) in self.opaque or first.op.kind is Kind.NUMBER:
                if first in self.opaque:
                    self._keep(first)
                else:
                    self.numbers.evaluate(first, lambda proxy: self._replay().stand_in(proxy))
                start += 1
                continue
            span = nodes[start : (end := self._end_of_span(start))]
            try:
                fragment = _lower_span(
                    self.trace, span, lambda p, end=end: self.last_use.get(p, -1) >= end, self.numbers
                )
            except Unlowerable as error:
                culprits = [error.node] if error.node and error.node in span else span
                log.debug("%s at %s stays opaque: %s", culprits[0].op, culprits[0].location, error)
                for node in (node for node in culprits if node.op.kind is not Kind.NUMBER):
                    self.opaque[node], node.note = error.layout_known, str(error)
                self.numbers.symbols.collect(culprits[0].location)
                continue
            self.stages[-1].append(fragment)
            start = end

    # Putting the parts together

    def _resolved(self, node: Node, stage: int) -> Node:
        """With expressions for its numbers."""
        if not self.trace.varying:
            return node
        args, kwargs = self._simplified(self.numbers.resolve((node.args, node.kwargs)), stage)
        result = _on_tensors([node])[0].result
        self._simplify_layouts(node.outputs, stage)
        return replace(node, args=args, kwargs=kwargs, result=result)

    def _simplified(self, tree: Any, stage: int) -> Any:
        return map_leaves(lambda leaf: self.numbers.symbols.simplify(leaf, stage), tree)

    def _simplify_layouts(self, values: Any, stage: int) -> None:
        for proxy in (member for value in values if isinstance(value, Proxy) for member in value.family):
            proxy.shape, proxy.strides, proxy.offset = self._simplified((*proxy.layout, proxy.offset), stage)

    def _finish_fragment(self, fragment: Fragment, stage: int) -> Fragment:
        if not self.trace.varying:
            return fragment
        traces = [fragment.source, fragment.forward, *([fragment.tape.derivative.trace] if fragment.tape else [])]
        for trace in traces:
            trace.nodes = [self._resolved(node, stage) for node in trace.nodes]
        if fragment.tape:
            self._simplify_layouts((*fragment.tape.cotangents, *fragment.tape.derivative.gradients), stage)
        fragment.views = [self._resolved(node, stage) for node in fragment.views]
        fragment.source.symbols = symbols_in(
            [n for trace in traces for n in trace.nodes],
            [m for proxy in (*fragment.source.inputs, *fragment.outputs) for m in proxy.family],
        )
        return fragment

    def _finish_node(self, node: Node, stage: int) -> Node:
        if node.op.bodies and not self.opaque[node]:
            body = node.op.bodies[0]
            body.nodes[:] = _with_checks([n for n in body.nodes if n.op is not checks.CHECK_LAYOUT], self.trace.varying)
        self._simplify_layouts(node.outputs, stage + 1)
        args, kwargs = self._simplified(self.numbers.resolve((node.args, node.kwargs)), stage)
        op = replace(node.op, kind=Kind.OPAQUE) if node.op.kind is Kind.SOURCE else node.op
        return replace(node, op=op, args=args, kwargs=kwargs)

    def parts(self) -> Iterator[Fragment | Node]:
        numbers, trace = self.numbers, self.trace
        hoisted = numbers.nodes_by_stage()
        self._simplify_layouts(trace.inputs, 0)
        for stage, parts in enumerate(self.stages):
            yield from hoisted.get(stage, ())
            for part in parts:
                yield self._finish_node(part, stage) if isinstance(part, Node) else self._finish_fragment(part, stage)
        if numbers.symbols:
            numbers.symbols.guards.clear()  # those that a later backward adds are its own
        defined = {*trace.inputs, *(out for node in self.opaque for out in node.outputs)}
        for value in (value for value in trace.results if value in numbers.values and value not in defined):
            yield Node(checks.NAME, (numbers.values[value],), {}, value)


def lower(trace: Trace) -> list[Fragment | Node]:
    """It starts with the nodes that guard sizes and numbers, which alone are of kind NUMBER."""
    opaque = {node: _layout_follows_from_arguments(node) for node in trace.nodes if _must_stay_opaque(node)}
    for restarts in range(_MAX_RESTARTS + 1):
        lowering = _Lowering(trace, dict(opaque))
        lowering.numbers.symbols.tolerant = restarts == _MAX_RESTARTS
        try:
            lowering.run()
            break
        except Specialized as error:
            culprit = error.args[0]
            log.debug("%s at %s stays opaque: it cannot take a symbol", culprit.op, culprit.location)
            for node in (n for n in trace.nodes if (n.op.fn, n.location) == (culprit.op.fn, culprit.location)):
                opaque[node], node.note = False, "it needs the value of a size or number that changes"
    return list(lowering.parts())
