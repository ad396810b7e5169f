"""Wraps each run of consecutive launches in a CUDA graph. Ops that involve the host stay between the graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby

import torch

from jitcore import _torch
from jitcore.ir import checks, prims, traits
from jitcore.ir.attention.lowered import Step
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values, is_view, symbols_in, unlinked
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, leaves, storages_of
from jitcore.kernel import graph as graph_description
from jitcore.kernel.graph import Graph
from jitcore.passes.free_dead_values import free_dead_values
from jitcore.passes.reuse_buffers import with_reuse

_LEAST_LAUNCHES = 2  # replaying a graph costs as much as one launch
# Outside a capture, these ops read the seed and the offset of their dropout on the host.
_SEEDED_ON_HOST = ("_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward")


def _capture_device(node: Node) -> torch.device | None:
    """Return the device on which a graph can replay a node, or None if the node has to run outside any graph."""
    if _involves_host(node) or not _has_plain_tensors(node):
        return None
    device, *others = {value.device for value in (*node.inputs, *node.outputs)}
    return device if not others and graph_description.is_supported(device) else None


def _involves_host(node: Node) -> bool:
    """Return whether a node does work on the host, or waits for the device. A replay would do neither."""
    # A custom op may run Python, and an op with neither results nor writes reads values in order to check them.
    if (
        node.op in (prims.SEED, prims.DEVICE_RESERVE, prims.DEVICE_NUMBERS)
        or traits.has(node, Trait.CUSTOM)
        or isinstance(node.op.fn, Step)  # torch's attention copies a constant from the host
        or not (node.outputs or node.writes)
    ):
        return True
    # A constant tensor would be copied from the host.
    has_constant = any(isinstance(leaf, torch.Tensor) for leaf in leaves((node.args, node.kwargs)))
    return has_constant or traits.synchronises(node)


def _has_plain_tensors(node: Node) -> bool:
    """Return whether a node takes and returns only tensors that a graph can copy in and rebuild from their layouts."""
    if not all(isinstance(value, Proxy) and not value.lazy for value in (*node.inputs, *node.outputs)):
        return False
    if is_view(node):  # a result is rebuilt from its storage by sizes and strides alone, so its dtype cannot change
        return all(out.dtype is node.inputs[0].dtype for out in node.outputs)
    # An op that addresses a storage can read outside its input, of which a graph may have only a copy.
    return not traits.has(node, Trait.ADDRESSES_STORAGE)


def attention_state(state: torch.Tensor) -> torch.Tensor:
    """Return the seed or the offset of efficient attention, on the device where the backward op will look for it.

    That is the GPU during a capture, and otherwise the host. The forward op stores them by the same rule, but one of
    the two ops may be running in a graph while the other is not.
    """
    return state if _torch.is_capturing() else state.cpu()


def _with_attention_state(node: Node, trace: Trace) -> list[Node]:
    """Return a node, preceded by calls of `attention_state` if it is the backward of attention with dropout."""
    if traits.name(node) not in _SEEDED_ON_HOST:
        return [node]
    args = dict(zip((parameter.name for parameter in _torch.schema(node.op.fn).arguments), node.args))
    if args["dropout_p"] == 0:
        return [node]
    moves, op = [], Op(trace.names.fresh("attention_state"), attention_state, Kind.LIBRARY)
    for name in ("philox_seed", "philox_offset"):
        state = args[name]
        args[name] = Proxy(trace.names.fresh(name), state.dtype, state.device, *state.layout)
        moves.append(Node(op, (state,), {}, args[name], (), node.location))
    return [*moves, replace(node, args=tuple(args.values()))]


def _without_reuse(node: Node, donors: Collection[Value]) -> Node:
    """Return the node with its kernel forbidden to store over these values, which enter or leave a graph."""
    if node.op.kind is not Kind.KERNEL or not any(donor in donors for donor in node.op.description.reuse.values()):
        return node
    return with_reuse(node, {out: donor for out, donor in node.op.description.reuse.items() if donor not in donors})


def _as_graph(run: list[Node], device: torch.device, trace: Trace, needed: Collection[Value]) -> Node | None:
    """Return the graph node for a run of nodes, whose results are those of its values that are `needed` later.

    Return None if the run is too short, or if it writes to a storage that two of its inputs share.
    """
    inputs, written = free_values(run), storages_of(proxy for node in run for proxy in node.writes)
    alias_counts = Counter(value.storage for value in inputs)
    launches = sum(bool(node.writes) or not is_view(node) for node in run)
    if launches < _LEAST_LAUNCHES or any(alias_counts[storage] > 1 for storage in written):
        return None
    results = tuple(out for node in run for out in node.outputs if out in needed)
    name, nodes = trace.names.fresh("cuda_graph"), [_without_reuse(node, set(inputs)) for node in run]
    body = free_dead_values(Trace(name, inputs, nodes, results, trace.names, symbols=symbols_in(run, inputs)))
    yielded = (value for node in trace.nodes if node.op is checks.PACK for value in node.inputs)
    graph = Graph(body, device, frozenset(storages_of((*trace.outputs, *yielded))))
    random = any(node.op.random for node in run)
    op = Op(name, unlinked, Kind.GRAPH, ordered=True, random=random, bodies=(body,), description=graph)
    writes = tuple(value for value in inputs if value.storage in written)
    return Node(op, (*inputs, *body.symbols), {}, results, writes, run[0].location)


def capture(trace: Trace) -> Trace:
    """Return the trace with one CUDA graph node for each run of nodes that can be captured on one device."""
    expanded = (step for node in trace.nodes for step in _with_attention_state(node, trace))
    runs = [(device, list(run)) for device, run in groupby(expanded, _capture_device)]
    needed: set[Value] = set(trace.results)
    nodes: list[Node] = []
    for device, run in reversed(runs):
        graph = _as_graph(run, device, trace, needed) if device else None
        nodes += [graph] if graph else reversed(run)
        needed.update(value for node in run for value in node.inputs)
    from_graphs = {out for node in nodes if node.op.kind is Kind.GRAPH for out in node.outputs}
    return trace.derive("capture", [_without_reuse(node, from_graphs) for node in reversed(nodes)])
