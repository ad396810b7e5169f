"""Gathers the steps of each `torch.func` transform into one node, so that they are lowered together or not at all.

A group starts where a level is entered. It ends where all levels have been left and no later node uses a wrapper. So it
reaches from a `vjp` to the last call of the function that `vjp` returned, and includes whatever lies between.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jitcore.frontend.lookasides.torch.autograd_function import FunctionCall
from jitcore.ir import gradients
from jitcore.ir.nesting import walk
from jitcore.ir.trace import Kind, Node, Observed, Op, Trace, free_values
from jitcore.ir.transforms import TransformCall
from jitcore.ir.values import Proxy, Value, storages_of
from jitcore.lowering.copying import with_body
from jitcore.lowering.opaque import must_stay_opaque


def _is_wrapper(value: Any) -> bool:
    return isinstance(value, Proxy) and value.transformed


def group_transforms(trace: Trace) -> Trace:
    """Return a source trace with one node in place of the steps of each outermost transform."""
    if not any(node.in_transform for node in walk(trace.nodes)):
        return trace
    # A wrapper that outlives the call, as in the function that `vjp` returns, is only an object to the epilogue.
    leaked = {value: Value(value.name) for value in trace.results if _is_wrapper(value)}
    outputs = tuple(leaked.get(value, value) for value in trace.outputs)
    return replace(trace, nodes=_grouped(trace, leaked), outputs=outputs)


def _grouped(trace: Trace, leaked: dict[Value, Value]) -> list[Node]:
    nodes = [
        with_body(node, _grouped(node.op.bodies[0], {})) if isinstance(node.op.fn, FunctionCall) else node
        for node in trace.nodes
    ]
    last_use = {value: position for position, node in enumerate(nodes) for value in node.inputs}
    result, done = list[Node](), 0
    for start, end in _spans(nodes, last_use):
        defined = (out for node in nodes[start:end] for out in node.outputs)
        outputs = tuple(out for out in defined if last_use.get(out, -1) >= end or out in trace.results)
        result += (*nodes[done:start], _transform_node(trace, nodes[start:end], outputs, leaked))
        done = end
    return result + nodes[done:]


def _spans(nodes: list[Node], last_use: dict[Value, int]) -> Iterator[tuple[int, int]]:
    """Yield the position of the first node of each group, and the position after its last."""
    start, last = None, 0
    for position, node in enumerate(nodes):
        if start is None and not node.in_transform:
            continue
        start = position if start is None else start
        last = max([last, *(last_use.get(out, 0) for out in node.outputs if _is_wrapper(out))])
        if not node.in_transform and position >= last:
            yield start, position + 1
            start = None
    if start is not None:
        raise ValueError("it leaves a torch.func transform or a level of forward-mode AD open")


def _transform_node(trace: Trace, steps: list[Node], outputs: tuple[Value, ...], leaked: dict[Value, Value]) -> Node:
    """Return the node that runs `steps` and defines `outputs`."""
    steps = [
        replace(step, op=replace(step.op, kind=Kind.SOURCE)) if step.op.kind is Kind.TRANSFORMED else step
        for step in steps
    ]
    assert steps[0].mode
    mode = steps[0].mode._replace(grad=any(step.mode.grad for step in steps if step.mode))
    if any(step.mode.inference != mode.inference for step in steps if step.mode):
        raise ValueError("it enters or leaves inference mode in a torch.func transform")
    inputs = free_values(steps)
    body = Trace(trace.names.fresh("transformed"), inputs, steps, outputs, trace.names, ambient=mode)
    reason = _obstacle(steps, outputs)
    op = Op(trace.names.fresh("transform"), TransformCall(body), Kind.OPAQUE if reason else Kind.SOURCE, bodies=(body,))
    result = tuple(leaked.get(out, out) for out in outputs)
    writes = _sharing_memory(inputs, [proxy for step in steps for proxy in step.writes])
    location = next((step for step in steps if not _is_in_contextlib(step)), steps[0]).location
    node = Node(op, inputs, {}, result, writes, location, mode, checkpointed=steps[0].checkpointed, note=reason)
    node.observed = _merged(steps, inputs, result)
    return node


def _is_in_contextlib(step: Node) -> bool:
    """Return whether torch ran a step in a `contextlib` block, whose lines and handlers count as the user's."""
    return step.location is not None and step.location.file == contextlib.__file__


def _obstacle(steps: list[Node], outputs: tuple[Value, ...]) -> str:
    """Return why the steps of a transform cannot be lowered, or "" if lowering has to be tried."""
    if any(map(_is_wrapper, outputs)):
        return "a tensor from inside it outlives the call, as in the function that vjp returns"
    step = next((step for step in steps if must_stay_opaque(step) or gradients.is_backward(step)), None)
    return f"{step.op} in it (at {step.location}) cannot be compiled" if step else ""


def _sharing_memory(inputs: tuple[Value, ...], written: list[Proxy]) -> tuple[Proxy, ...]:
    storages = storages_of(written)
    return tuple(value for value in inputs if isinstance(value, Proxy) and value.storage in storages)


def _merged(steps: list[Node], inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> Observed:
    """Return what was observed of the steps of a transform, as far as it concerns its inputs and outputs."""
    observed = [step.observed for step in steps if step.observed]
    tracked = {proxy: is_leaf for each in reversed(observed) for proxy, is_leaf in each.tracked.items()}
    return Observed(
        {value: tracked[value] for value in inputs if value in tracked},
        frozenset(proxy for each in observed for proxy in each.tracked_results).intersection(outputs),
        caught=any(step.observed.caught for step in steps if step.observed and not _is_in_contextlib(step)),
        irreversible=any(each.irreversible for each in observed),
        communicates=any(each.communicates for each in observed),
        version_bumped=_sharing_memory(inputs, [proxy for each in observed for proxy in each.version_bumped]),
    )
