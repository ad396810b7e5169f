"""Groups primitives into kernels."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import networkx as nx
import torch

from jitcore.ir import prims
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values, symbols_in, unlinked
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel.cost import cost
from jitcore.kernel.description import build_kernel
from jitcore.kernel.iteration_space import IterationSpace, place
from jitcore.kernel.loops import Loop, LoopNest
from jitcore.kernel.machines import Machine
from jitcore.logs import Progress
from jitcore.passes.dead_code import dead_code

# Limits that keep a kernel within its registers and the search linear.
_MAX_LOOPS, _MAX_TENSORS, _WINDOW = 64, 40, 2048
_MAX_SUBKERNELS, _MAX_ARGUMENTS, _WAITING = 32, 160, 4
_SMALL = 1 << 22  # points of an iteration space
Machines = Callable[[torch.device], Machine]


@dataclass(eq=False)
class Group:
    """One future launch: some loops, or a single node that is not a loop."""

    position: int
    node: Node | None = None
    loops: list[Loop] = field(default_factory=list)
    space: IterationSpace | None = None
    merged_into: Group | None = None
    subkernels: list[IterationSpace] = field(
        default_factory=list
    )  # once it shares its launch, those of all its kernels

    @property
    def large(self) -> list[IterationSpace]:
        return [space for space in self.subkernels if hint(space.x.size * space.r.size) > _SMALL]

    def current(self) -> Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def _made(group: Group) -> list[Proxy]:
    return [out for loop in group.loops for out in loop.node.outputs]


def _device(loop: Loop) -> torch.device:
    return loop.accesses[-1].tensor.device


class _Planner:
    def __init__(self, trace: Trace, machines: Machines) -> None:
        self.trace, self.machines = trace, machines
        self.nest = LoopNest(trace)
        self.graph = nx.DiGraph()
        self.maker: dict[Proxy, Group] = {}
        self.users: dict[Proxy, list[Group]] = defaultdict(list)
        self.apart: list[tuple[Group, Group, str]] = []  # a maker, its user, and why they did not merge
        self._last_write: dict[Storage, Group] = {}
        self._readers: dict[Storage, list[Group]] = defaultdict(list)
        self._last_effect: Group | None = None
        self._visible_writes: list[Group] = []
        self._arguments = {value.storage for value in trace.inputs}
        progress = Progress("fusing", len(trace.nodes))
        for position, node in enumerate(trace.nodes):
            progress(position)
            if loop := self.nest.loops.get(node):
                self._add_loop(Group(position, loops=[loop], space=place([loop])), loop)
            elif node.op.kind is not Kind.POINTWISE:
                self._add(Group(position, node), node, node.inputs)

    def _add(self, group: Group, node: Node, reads: tuple[Proxy, ...]) -> None:
        before: list[Group | None] = [self.maker.get(value) for value in reads]
        for value in reads:
            self.users[value].append(group)
            if node.op.kind is not Kind.VIEW:
                before.append(self._last_write.get(value.storage))
                self._readers[value.storage].append(group)
        for proxy in node.writes:
            before += self._readers.pop(proxy.storage, [])
            self._last_write[proxy.storage] = group
        # If an op raises, the caller's tensors must hold the writes before it and no others.
        if node.op.ordered:
            before += [self._last_effect, *self._visible_writes]
            self._last_effect, self._visible_writes = group, []
        elif any(proxy.storage in self._arguments for proxy in node.writes):
            before.append(self._last_effect)
            self._visible_writes.append(group)
        self.maker.update(dict.fromkeys(node.outputs, group))
        self.graph.add_node(group)
        self.graph.add_edges_from((other.current(), group) for other in before if other and other is not group)

    def _add_loop(self, group: Group, loop: Loop) -> None:
        reads = tuple(
            dict.fromkeys(access.tensor for access in loop.accesses if access.tensor not in loop.node.outputs)
        )
        self._add(group, loop.node, tuple(dict.fromkeys((*reads, *self.nest.inputs_of(loop)))))
        shared: dict[Group, int] = defaultdict(int)
        for tensor in reads:
            neighbours = [*self.users[tensor][-8:], *filter(None, [self.maker.get(tensor)])]
            for other in {other.current() for other in neighbours}:
                if other.loops and other is not group and group.position - other.position < _WINDOW:
                    shared[other] += tensor.nbytes
        # Bytes saved first; among equals, the nearest.
        for other in sorted(shared, key=lambda g: (-shared[g], -g.position)):
            group = self._merge(other, group) or group

    def _merge(self, a: Group, b: Group) -> Group | None:
        loops = sorted([*a.loops, *b.loops], key=lambda loop: loop.position)
        assert a.space and b.space
        price = partial(cost, machine=self.machines(_device(loops[0])))
        if len(loops) > _MAX_LOOPS or len({x.tensor for loop in loops for x in loop.accesses}) > _MAX_TENSORS:
            reason = "together they would run out of registers"
        elif self._detour(a, b) or self._detour(b, a):
            reason = "another step has to run between them"
        elif (space := place(loops, a.space)) is None:
            reason = "one program cannot compute all that it reads of that result"
        elif price(space) > price(a.space) + price(b.space):
            reason = "together they would move more bytes or leave the chip idle"
        else:
            a.loops, a.space = loops, space
            return self._absorb(a, b)
        if self.graph.has_edge(a, b):
            self.apart.append((a, b, reason))
        return None

    def _absorb(self, a: Group, b: Group) -> Group:
        a.position, b.merged_into = max(a.position, b.position), a
        self.graph.add_edges_from([(other, a) for other in self.graph.predecessors(b) if other is not a])
        self.graph.add_edges_from([(a, other) for other in self.graph.successors(b) if other is not a])
        self.graph.remove_node(b)
        return a

    def _detour(self, start: Group, end: Group) -> bool:
        """Whether `end` waits for a third group that waits for `start`, so that merging would make a cycle."""
        direct = self.graph.has_edge(start, end)
        if direct:
            self.graph.remove_edge(start, end)
        found = nx.has_path(self.graph, start, end)
        if direct:
            self.graph.add_edge(start, end)
        return found

    def fuse_horizontally(self) -> None:
        """Put independent kernels side by side in one launch: neighbours, and small ones that can wait."""
        waiting: list[Group] = []
        for group in self.order():
            if group.node:
                if group.node.op.kind is not Kind.VIEW:  # a large kernel does not keep its operands alive past this
                    waiting = [other for other in waiting if not other.large]
                continue
            assert group.space
            group.subkernels = [group.space]
            if group.space.group:
                continue
            host = next((other for other in reversed(waiting) if self._can_share(other, group)), None)
            if host:
                host.loops, host.subkernels = [*host.loops, *group.loops], [*host.subkernels, *group.subkernels]
                self._absorb(host, group)
            else:
                waiting = [*waiting[-_WAITING:], group]

    def _can_share(self, a: Group, b: Group) -> bool:
        tensors = {access.tensor for loop in (*a.loops, *b.loops) for access in loop.accesses}
        devices = {_device(a.loops[0]), _device(b.loops[0])}
        # They get one number of warps, which large kernels agree on only if their rows do.
        alike = len({space.r.size for space in (*a.large, *b.large)}) < 2
        stored = len(self.stored(a)) + len(self.stored(b)) + len(tensors - {t for g in (a, b) for t in _made(g)})
        if not alike or len(devices) > 1 or stored > _MAX_ARGUMENTS or len(a.subkernels) >= _MAX_SUBKERNELS:
            return False
        return not nx.has_path(self.graph, a, b) and not nx.has_path(self.graph, b, a)

    def order(self) -> list[Group]:
        return list(nx.lexicographical_topological_sort(self.graph, key=lambda group: group.position))

    def stored(self, group: Group) -> tuple[Proxy, ...]:
        """The group's results that something outside it reads."""

        def read_outside(proxy: Proxy) -> bool:
            return proxy in self.nest.escaping or any(u.loops and u.current() is not group for u in self.users[proxy])

        return tuple(filter(read_outside, _made(group)))


def materialised(trace: Trace, machines: Machines) -> set[Storage]:
    """The storages that the trace fills however it is fused."""
    planner = _Planner(dead_code(trace), machines)
    groups = planner.graph.nodes
    library = {out.storage for node in trace.nodes if node.op.kind not in prims.KINDS for out in node.outputs}
    return library | {proxy.storage for group in groups for proxy in planner.stored(group)}


def fuse(trace: Trace, machines: Machines) -> Trace:
    planner = _Planner(trace, machines)
    planner.fuse_horizontally()
    nodes = []
    apart = {user.current(): (maker.current(), why) for maker, user, why in planner.apart}
    labels: dict[Group, str] = {}
    for group in planner.order():
        if group.node:
            nodes.append(group.node)
            continue
        body, outputs = planner.nest.nodes_of(group.loops), planner.stored(group)
        inputs = free_values(body)
        label = labels[group] = _label(body)
        region = Trace(trace.names.fresh(f"fused_{label}"), inputs, body, outputs, trace.names, "fuse")
        region.symbols = symbols_in(body, inputs)
        kernel = build_kernel(f"fused_{label}", region, group.subkernels, machines(_device(group.loops[0])))
        op = Op(region.name, unlinked, Kind.KERNEL, bodies=(region,), description=kernel)
        writes = tuple(
            store.tensor for part in kernel.subkernels for store in part.stores if store.tensor not in outputs
        )
        arguments, location = (*inputs, *region.symbols), group.loops[-1].node.location
        nodes.append(Node(op, arguments, {}, outputs, tuple(dict.fromkeys(writes)), location))
        if group in apart and (maker := apart[group][0]) is not group and maker in labels:
            nodes[-1].note = f"is apart from fused_{labels[maker]}: {apart[group][1]}"
    return replace(dead_code(trace.derive("fuse", nodes)), stage="fuse")


def _label(nodes: list[Node]) -> str:
    names = [node.origin or prims.short_name(node.op) for node in nodes if node.op.kind is not Kind.VIEW]
    distinct = dict.fromkeys(name.strip("_").removeprefix("native_") for name in names)
    return textwrap.shorten(" ".join(distinct), 48, placeholder="").replace(" ", "_")
