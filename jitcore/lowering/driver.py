"""Splits a source trace into lowered fragments and the opaque nodes between them.

Lowering walks the trace and replays the longest run of nodes that it can. If a node in the run proves unlowerable, that
node becomes opaque and the shorter run is replayed. If a node specializes a symbol that changes often, the guard cannot
be taken back, so lowering starts a new attempt in which that node is opaque from the start.

An attempt writes symbolic layouts into proxies and notes into nodes, so each attempt has its own copy of the trace.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from jitcore import _torch
from jitcore._torch import transforms
from jitcore.fake_tracing.tracer import Tracer, Unlowerable
from jitcore.ir import checks
from jitcore.ir.trace import Kind, Node, Trace, symbols_in
from jitcore.ir.transforms import TransformCall
from jitcore.ir.values import Proxy, map_leaves
from jitcore.lowering.copying import copy_source
from jitcore.lowering.fragments import Fragment, lower_fragment
from jitcore.lowering.grouping import group_transforms
from jitcore.lowering.numbers import Numbers, without_numbers
from jitcore.lowering.opaque import layout_follows_from_arguments, must_stay_opaque, with_checked_body
from jitcore.lowering.overflow import overflow_checks
from jitcore.lowering.reads import move_reads
from jitcore.lowering.replay import Replay, Specialized

log = logging.getLogger(__name__)
_MAX_RESTARTS = 8


class Lowered(NamedTuple):
    """The result of lowering a source trace."""

    # A copy of the source trace that shares its proxies with `parts`. Its layouts are symbolic, a node that proved
    # unlowerable has a note that says why, and the body of an opaque autograd.Function has its checks.
    source: Trace
    # What runs, in order. The nodes that guard the call's sizes and numbers come first, and only they have kind NUMBER.
    parts: list[Fragment | Node]


def lower(source: Trace) -> Lowered:
    """Lower a source trace to fragments of ATen ops and the opaque nodes between them. `source` is left unchanged."""
    # A segment is compiled as soon as its recording stops, which may be in a transform or in a branch on fake tensors.
    with transforms.without_levels(), _torch.without_modes():
        return _lower(source)


def _lower(source: Trace) -> Lowered:
    specializing: set[int] = set()
    restarts = 0
    while True:
        trace = move_reads(group_transforms(copy_source(source)))
        attempt = _Attempt(trace, specializing, is_last=restarts == _MAX_RESTARTS)
        try:
            return attempt.run()
        except Specialized as error:
            op, location = error.node.op, error.node.location
            log.debug("%s at %s stays opaque: it cannot take a symbol", op, location)
            # A loop or a repeated layer makes the same call many times, and each would cost another attempt.
            calls = ((node.op.fn, node.location) for node in trace.nodes)
            specializing.update(position for position, call in enumerate(calls) if call == (op.fn, location))
            restarts += 1


def _is_inference(node: Node) -> bool:
    return bool(node.mode and node.mode.inference)


class _Attempt:
    """One attempt at lowering, with symbols of its own. It edits the trace that it is given.

    `specializing` holds the positions of the nodes that specialized a volatile symbol in earlier attempts. The last
    attempt lets other nodes do so, and so never raises Specialized.
    """

    def __init__(self, trace: Trace, specializing: Collection[int], *, is_last: bool) -> None:
        self.trace = trace
        # For each opaque node, whether the layouts of its results follow from its arguments.
        self.opaque = {node: layout_follows_from_arguments(node) for node in trace.nodes if must_stay_opaque(node)}
        for position in specializing:
            self._make_opaque(trace.nodes[position], "it needs the value of a size or number that changes", False)
        self.numbers = Numbers(trace)
        self.symbols = self.numbers.symbols
        self.symbols.may_specialize_volatile = is_last
        self.epochs: list[list[Fragment | Node]] = [[]]  # each but the last ends with an opaque node
        reads = ((v, n) for n, node in enumerate(trace.nodes) if node.op.kind is not Kind.NUMBER for v in node.inputs)
        self.last_use = dict(reads) | dict.fromkeys(trace.results, len(trace.nodes))

    def run(self) -> Lowered:
        nodes, position = self.trace.nodes, 0
        while position < len(nodes):
            node = nodes[position]
            if node in self.opaque:
                self._add_opaque(node)
                position += 1
            elif node.op.kind is Kind.NUMBER:
                self.numbers.evaluate(node, lambda proxy: self._new_tracer().placeholder(proxy))
                position += 1
            else:
                position = self._try_fragment(position)
        return self._finish()

    # Walking the trace

    def _new_tracer(self) -> Tracer:
        return Tracer(self.trace.names, self.symbols)

    def _make_opaque(self, node: Node, reason: str, layout_known: bool) -> None:
        self.opaque[node], node.note = layout_known, reason

    def _add_opaque(self, node: Node) -> None:
        """End the current epoch with an opaque node, and give symbols to whatever varies among its results."""
        layout_known = self.opaque[node]
        if node.op.fn is torch.Tensor.tolist:  # the number of its results is part of the trace
            self.symbols.specialize(node.args[0].shape, node.location)
        varies = any(isinstance(out, Proxy) and out in self.trace.dynamic_values for out in node.outputs)
        inferred = {}
        # Running a transform on fake tensors again could specialize a size.
        if layout_known and varies and not self.trace.frozen and not isinstance(node.op.fn, TransformCall):
            inferred = Replay(self._new_tracer(), self.numbers, ()).infer_layouts(node)
        self.numbers.after_opaque(node, inferred, checked=not layout_known)
        self.epochs[-1].append(node)
        self.epochs.append([])

    def _end_of_span(self, start: int) -> int:
        """Return where a fragment from `start` has to end: at an opaque node, or where inference mode changes."""
        nodes, end = self.trace.nodes, start + 1
        while end < len(nodes) and nodes[end] not in self.opaque:
            if nodes[end].op.kind is not Kind.NUMBER and _is_inference(nodes[end]) != _is_inference(nodes[start]):
                break
            end += 1
        return end

    def _try_fragment(self, start: int) -> int:
        """Lower the longest possible fragment from `start`, and return the position of the node after it.

        If that fails, make the node at fault opaque, or all the nodes if no single one is at fault, and return `start`.
        """
        end = self._end_of_span(start)
        span = self.trace.nodes[start:end]
        try:
            fragment = lower_fragment(self.trace, span, lambda proxy: self.last_use.get(proxy, -1) >= end, self.numbers)
        except Unlowerable as error:
            at_fault = [error.node] if error.node and error.node in span else span
            log.debug("%s at %s stays opaque: %s", at_fault[0].op, at_fault[0].location, error)
            for node in at_fault:
                if node.op.kind is not Kind.NUMBER:
                    self._make_opaque(node, str(error), error.layout_known)
            # The node has gained nothing from specializing a size before it failed.
            if self.symbols.collect_guards(at_fault[0].location) and len(at_fault) == 1:
                raise Specialized(at_fault[0]) from None
            return start
        self.epochs[-1].append(fragment)
        return end

    # Putting the parts together, once all the guards are known

    def _finish(self) -> Lowered:
        checked = {
            node: with_checked_body(node, self.trace.dynamic_values)
            for node, layout_known in self.opaque.items()
            if node.op.bodies and not layout_known
        }
        parts: list[Fragment | Node] = []
        host_nodes = self.numbers.nodes_by_epoch()
        self._simplify_layouts(self.trace.inputs, 0)
        for epoch, own_parts in enumerate(self.epochs):
            parts += host_nodes.get(epoch, ())
            for part in own_parts:
                if isinstance(part, Node):
                    parts.append(self._finish_opaque(checked.get(part, part), epoch))
                else:
                    fragment = self._finish_fragment(part, epoch)
                    parts += [*overflow_checks(fragment.forward), fragment] if self.symbols else [fragment]
        self.symbols.guards.clear()  # a backward that is derived later has to check only the guards that it adds
        parts += self._returned_numbers()
        return Lowered(replace(self.trace, nodes=[checked.get(node, node) for node in self.trace.nodes]), parts)

    def _returned_numbers(self) -> Iterator[Node]:
        """Yield a node to define each result of the trace that has become an expression or a constant."""
        defined = {*self.trace.inputs, *(out for node in self.opaque for out in node.outputs)}
        for value in self.trace.results:
            if value in self.numbers.values and value not in defined:
                yield Node(checks.NAME, (self.numbers.values[value],), {}, value)

    def _finish_opaque(self, node: Node, epoch: int) -> Node:
        """Return an opaque node as it will run: of kind OPAQUE, and with expressions for the numbers that it takes."""
        self._simplify_layouts(node.outputs, epoch + 1)
        args, kwargs = self._resolved_arguments(node, epoch)
        op = replace(node.op, kind=Kind.OPAQUE) if node.op.kind is Kind.SOURCE else node.op
        return replace(node, op=op, args=args, kwargs=kwargs)

    def _finish_fragment(self, fragment: Fragment, epoch: int) -> Fragment:
        """Put the final expressions into a fragment's traces, and note the symbols that they use."""
        if not self.trace.dynamic_values:
            return fragment
        traces = [fragment.source, fragment.forward]
        if fragment.tape:
            traces.append(fragment.tape.derivative.trace)
        for trace in traces:
            trace.nodes = [self._resolved(node, epoch) for node in trace.nodes]
        if fragment.tape:
            self._simplify_layouts((*fragment.tape.cotangents, *fragment.tape.derivative.gradients), epoch)
        fragment.views = [self._resolved(node, epoch) for node in fragment.views]
        fragment.source.symbols = symbols_in(
            [node for trace in traces for node in trace.nodes],
            [member for proxy in (*fragment.source.inputs, *fragment.outputs) for member in proxy.family],
        )
        return fragment

    def _resolved(self, node: Node, epoch: int) -> Node:
        """Return a fragment's node with expressions for the numbers that it takes, and no names for those it gives."""
        args, kwargs = self._resolved_arguments(node, epoch)
        self._simplify_layouts(node.outputs, epoch)
        return replace(node, args=args, kwargs=kwargs, result=without_numbers(node.result))

    def _resolved_arguments(self, node: Node, epoch: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._simplified(self.numbers.resolve((node.args, node.kwargs)), epoch)

    def _simplified(self, tree: Any, epoch: int) -> Any:
        return map_leaves(lambda leaf: self.symbols.simplify(leaf, epoch), tree)

    def _simplify_layouts(self, values: Iterable[Any], epoch: int) -> None:
        for proxy in (member for value in values if isinstance(value, Proxy) for member in value.family):
            proxy.shape, proxy.strides, proxy.offset = self._simplified((*proxy.layout, proxy.offset), epoch)
