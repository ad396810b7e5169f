"""Wraps each run of launches in a CUDA graph. Ops that involve the host stay outside, between the graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby

import torch

from jitcore import _torch
from jitcore.ir import prims, traits
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values, is_view, symbols_in, unlinked
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, leaves, storages_of
from jitcore.kernel import graph as graph_description
from jitcore.kernel.graph import Graph
from jitcore.passes.free_dead_values import free_dead_values

_LEAST_LAUNCHES = 2  # a replay costs as much as one
_SEEDED_ON_HOST = ("_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward")


def _device(node: Node) -> torch.device | None:
    """Return the device on which a graph can replay a node, or None if it has to run by itself."""
    values = (*node.inputs, *node.outputs)
    # A custom op may run Python, and an op without results reads values to check them.
    on_host = node.op is prims.SEED or traits.has(node, Trait.CUSTOM) or not (node.outputs or node.writes)
    if on_host or traits.synchronises(node) or not all(isinstance(value, Proxy) and not value.lazy for value in values):
        return None
    # A result is made again from its storage by sizes and strides alone. A constant would be copied from the host.
    reinterprets = is_view(node) and any(out.dtype is not node.inputs[0].dtype for out in node.outputs)
    # Such an op can read outside its input, of which a graph may have only a copy.
    reads_storage = traits.has(node, Trait.ADDRESSES_STORAGE) and not is_view(node)
    if (
        reinterprets
        or reads_storage
        or any(isinstance(leaf, torch.Tensor) for leaf in leaves((node.args, node.kwargs)))
    ):
        return None
    device, *others = {value.device for value in values}
    return device if not others and graph_description.is_supported(device) else None


def attention_state(state: torch.Tensor) -> torch.Tensor:
    """Return a seed or an offset of efficient attention where its backward will look for it.

    That is on the device during a capture, and else on the host. The forward goes by the same rule, but only one of the
    two may be running in a graph.
    """
    return state if _torch.is_capturing() else state.cpu()


def _with_attention_state(node: Node, trace: Trace) -> list[Node]:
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
    """Keep a kernel from storing over these values, which cross the edge of a graph."""
    if node.op.kind is not Kind.KERNEL or not any(donor in donors for donor in node.op.description.reuse.values()):
        return node
    kernel = node.op.description
    reuse = {out: donor for out, donor in kernel.reuse.items() if donor not in donors}
    return replace(node, op=replace(node.op, description=replace(kernel, reuse=reuse)))


def _as_graph(run: list[Node], device: torch.device, trace: Trace, needed: Collection[Value]) -> Node | None:
    """Return one node for a run, unless it is too short, or writes to memory that reaches it through two inputs."""
    inputs, written = free_values(run), storages_of(proxy for node in run for proxy in node.writes)
    sharing = Counter(value.storage for value in inputs)
    if sum(bool(n.writes) or not is_view(n) for n in run) < _LEAST_LAUNCHES or any(sharing[s] > 1 for s in written):
        return None
    results = tuple(out for node in run for out in node.outputs if out in needed)
    name, nodes = trace.names.fresh("cuda_graph"), [_without_reuse(node, set(inputs)) for node in run]
    body = free_dead_values(Trace(name, inputs, nodes, results, trace.names, symbols=symbols_in(run, inputs)))
    graph = Graph(body, device, frozenset(storages_of(trace.outputs)))
    random = any(node.op.random for node in run)
    op = Op(name, unlinked, Kind.GRAPH, ordered=True, random=random, bodies=(body,), description=graph)
    writes = tuple(value for value in inputs if value.storage in written)
    return Node(op, (*inputs, *body.symbols), {}, results, writes, run[0].location)


def capture(trace: Trace) -> Trace:
    expanded = (step for node in trace.nodes for step in _with_attention_state(node, trace))
    runs = [(device, list(run)) for device, run in groupby(expanded, _device)]
    needed: set[Value] = set(trace.results)
    nodes: list[Node] = []
    for device, run in reversed(runs):
        graph = _as_graph(run, device, trace, needed) if device else None
        nodes += [graph] if graph else reversed(run)
        needed.update(value for node in run for value in node.inputs)
    from_graphs = {out for node in nodes if node.op.kind is Kind.GRAPH for out in node.outputs}
    return trace.derive("capture", [_without_reuse(node, from_graphs) for node in reversed(nodes)])
