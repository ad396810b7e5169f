"""Merges the loops of a trace into groups, each of which becomes one kernel.

The search is greedy. It takes the loops in the trace's order, and tries to merge each with the groups that produced or
recently read the same tensors. A merge is made if it leaves the graph of dependencies acyclic, all the loops fit one
iteration space, and the cost model does not find the result dearer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from jitcore.ir import prims, traits
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage
from jitcore.kernel.iteration_space import IterationSpace
from jitcore.kernel.loops import Loop, TraceLoops
from jitcore.kernel.machines import Machine
from jitcore.logs import Progress
from jitcore.passes.fuse.dependencies import Dependencies
from jitcore.passes.fuse.fitting import Fit, Fitter

Machines = Callable[[torch.device], Machine]

# These limits keep a kernel within its registers.
_MAX_LOOPS, _MAX_TENSORS = 64, 40
# These keep the search linear. A loop is offered only to the last few users of a tensor, and only within so many nodes.
_RECENT_USERS, _WINDOW = 8, 2048


@dataclass(eq=False, repr=False)
class Group:
    """One node of the fused trace: either some loops that will be one launch, or a `node` that is not a loop."""

    position: int  # in the trace, of its last member
    node: Node | None = None
    loops: list[Loop] = field(default_factory=list)
    spaces: list[IterationSpace] = field(default_factory=list)  # more than one only after horizontal fusion
    merged_into: Group | None = None

    @property
    def device(self) -> torch.device:
        return self.loops[0].store.tensor.device

    @property
    def results(self) -> list[Proxy]:
        """Return the tensors that the group's loops define, whether or not they will be stored."""
        return [out for loop in self.loops for out in loop.node.outputs]

    def current(self) -> Group:
        """Return the group that this one is now a part of, after all the merges so far."""
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


class RejectedMerge(NamedTuple):
    """Two dependent groups that were not merged, and the reason that `explain` gives."""

    producer: Group
    consumer: Group
    reason: str


class FusionGraph:
    """The groups of a trace, with an edge from each to those that must run after it. Loops merge as they are added."""

    def __init__(self, trace: Trace, machines: Machines) -> None:
        self.machines = machines
        self.trace_loops = TraceLoops(trace)
        self.rejected: list[RejectedMerge] = []
        self._graph = Dependencies[Group]()
        self._fitter = Fitter()
        self._fits: dict[Group, Fit] = {}
        self._producer: dict[Proxy, Group] = {}
        self._users: dict[Proxy, list[Group]] = defaultdict(list)
        self._last_write: dict[Storage, Group] = {}
        self._readers: dict[Storage, list[Group]] = defaultdict(list)  # since the last write
        self._last_ordered: Group | None = None
        self._last_collective: Group | None = None
        self._input_writes: list[Group] = []  # since the last ordered op
        self._input_storages = {value.storage for value in trace.inputs}
        progress = Progress("fusing", len(trace.nodes))
        for position, node in enumerate(trace.nodes):
            progress(position)
            if loop := self.trace_loops.loops.get(node):
                self._add_loop(loop)
            elif node.op.kind is Kind.VIEW or node.op.kind not in prims.KINDS:  # other primitives have been inlined
                self._add(Group(position, node), node, node.inputs)

    @property
    def groups(self) -> Iterable[Group]:
        return self._graph.before

    def order(self) -> list[Group]:
        """Return the groups in an order that they can run in, as near to the trace's order as possible."""
        return list(self._graph.in_order(lambda group: group.position))

    def outputs_of(self, group: Group) -> tuple[Proxy, ...]:
        """Return the results of a group that have to be stored, because something outside the group reads them."""

        def read_outside(proxy: Proxy) -> bool:
            by_other_kernel = (user.loops and user.current() is not group for user in self._users[proxy])
            return proxy in self.trace_loops.escaping or any(by_other_kernel)

        return tuple(filter(read_outside, group.results))

    def waits_for(self, later: Group, earlier: Group) -> bool:
        """Return whether one group has to run after another."""
        return later in self._graph.after[earlier] or self._graph.has_indirect_path(earlier, later)

    def contract(self, a: Group, b: Group, loops: list[Loop], spaces: list[IterationSpace]) -> None:
        """Merge `b` into `a`, which gets these loops and spaces and takes over the edges of `b`."""
        a.loops, a.spaces, a.position, b.merged_into = loops, spaces, max(a.position, b.position), a
        self._graph.contract(a, b)

    def _add(self, group: Group, node: Node, reads: tuple[Proxy, ...]) -> None:
        """Add a new group, with an edge from each group that its reads, writes and effects have to follow."""
        before: list[Group | None] = [self._producer.get(value) for value in reads]
        for value in reads:
            self._users[value].append(group)
            if node.op.kind is not Kind.VIEW:
                before.append(self._last_write.get(value.storage))
                self._readers[value.storage].append(group)
        for proxy in node.writes:
            before += self._readers.pop(proxy.storage, [])
            self._last_write[proxy.storage] = group
        # If an op raises, the caller's tensors must hold the writes before it and no others.
        if node.op.ordered:
            before += [self._last_ordered, *self._input_writes]
            self._last_ordered, self._input_writes = group, []
        elif any(proxy.storage in self._input_storages for proxy in node.writes):
            before.append(self._last_ordered)
            self._input_writes.append(group)
        # Later work may not join the kernels that feed a collective, since it would then not overlap with it.
        before.append(self._last_collective)
        if traits.has(node, Trait.COLLECTIVE):
            self._last_collective = group
        self._producer.update(dict.fromkeys(node.outputs, group))
        self._graph.add(group, {other.current() for other in before if other and other is not group})

    def _add_loop(self, loop: Loop) -> None:
        """Add a loop as a group of its own, and then merge that group with each candidate that accepts it."""
        fit = self._fitter.fit([loop], self.machines(loop.store.tensor.device))
        assert fit is not None
        self._fits[group := Group(loop.position, loops=[loop], spaces=[fit.space])] = fit
        accessed = dict.fromkeys(access.tensor for access in loop.accesses if access.tensor not in loop.node.outputs)
        self._add(group, loop.node, tuple(dict.fromkeys((*accessed, *self.trace_loops.inputs_of(loop)))))
        for candidate in self._candidates(group, accessed):
            if self._try_merge(candidate, group):
                group = candidate

    def _candidates(self, group: Group, tensors: Iterable[Proxy]) -> list[Group]:
        """Return the groups of loops that also touch these tensors: most shared bytes first, and then the nearest."""
        shared_bytes: dict[Group, int] = defaultdict(int)
        for tensor in tensors:
            neighbours = self._users[tensor][-_RECENT_USERS:]
            if producer := self._producer.get(tensor):
                neighbours.append(producer)
            for other in {neighbour.current() for neighbour in neighbours}:
                if other.loops and other is not group and group.position - other.position < _WINDOW:
                    shared_bytes[other] += tensor.nbytes
        return sorted(shared_bytes, key=lambda other: (-shared_bytes[other], -other.position))

    def _try_merge(self, a: Group, b: Group) -> bool:
        """Merge `b` into `a` if that is legal and costs no more, and return whether they were merged."""
        loops = sorted([*a.loops, *b.loops], key=lambda loop: loop.position)
        fit_a, fit_b = self._fits[a], self._fits[b]
        tensors = {access.tensor for loop in loops for access in loop.accesses}
        if len(loops) > _MAX_LOOPS or len(tensors) > _MAX_TENSORS:
            reason = "together they would run out of registers"
        elif self._graph.has_indirect_path(a, b) or self._graph.has_indirect_path(b, a):
            reason = "another step has to run between them"
        elif (fit := self._fitter.fit(loops, self.machines(loops[0].store.tensor.device), fit_a)) is None:
            reason = "one program cannot compute all that it reads of that result"
        elif fit.cost > fit_a.cost + fit_b.cost:
            reason = "together they would move more bytes or leave the chip idle"
        else:
            self.contract(a, b, loops, [fit.space])
            self._fits[a] = fit
            return True
        if b in self._graph.after[a]:
            self.rejected.append(RejectedMerge(a, b, reason))
        return False
