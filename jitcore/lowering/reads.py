"""Moves the nodes that read a tensor's value on the host out of the way of a backward, and of the updates after it.

Such a *read* is opaque, so it ends a fragment, and a backward is lowered only together with its whole forward. Typical
reads are a test of the attention mask, `loss.item()` before the backward, and an optimizer's `step.item()` for each
parameter. A read first moves down as far as it safely can. If it needs little work, it then moves up to the last opaque
node, with a copy of that work.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from jitcore.ir import checks, gradients, traits
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Kind, Mode, Node, Observed, Op, Renaming, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, Value, storages_of
from jitcore.lowering.opaque import must_stay_opaque

_READS = ("item", "tolist", "bool", "__bool__", "truth", "is_nonzero", "int", "__int__", "float", "__float__", "equal")
_MODULES_OF_ARITHMETIC = ("builtins", "math", "_operator", checks.__name__, "jitcore.frontend.builder")
_MAX_DEPTH, _MAX_COPIED = (
    16,
    1024,
)  # of the work for a read: its ops in a row, and the elements of an input that it writes
_CLONE = Op("torch.Tensor.clone", torch.Tensor.clone, Kind.SOURCE)


def _has_tensors(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, Proxy) for value in values)


def _is_read(node: Node) -> bool:
    is_plain = all(isinstance(value, Proxy) and not value.wrapping for value in node.inputs)
    is_named = getattr(node.op.fn, "__name__", "") in _READS
    return node.op.kind is Kind.OPAQUE and is_named and bool(node.inputs) and is_plain


def _is_arithmetic(node: Node) -> bool:
    """Return whether a node only computes with numbers or checks them."""
    is_known = node.op.kind is Kind.NUMBER or getattr(node.op.fn, "__module__", "") in _MODULES_OF_ARITHMETIC
    return is_known and node.op.fn is not setattr and not _has_tensors((*node.inputs, *node.outputs))


def _can_run_unchecked(node: Node) -> bool:
    """Return whether a node may run before a check that preceded it. A wrong index would be fatal on a GPU."""
    is_on_floats = all(value.dtype.is_floating_point for value in node.inputs if isinstance(value, Proxy))
    may_refuse = traits.has(node, Trait.CHECKS_VALUES | Trait.REJECTS_FLOATS_ON_CPU | Trait.CUSTOM | Trait.COLLECTIVE)
    return node.op.kind is Kind.NUMBER or (is_on_floats and not may_refuse and not node.op.bodies)


def _moved_down(nodes: list[Node]) -> list[Node]:
    """Return the nodes with each read, and what follows from it on the host, as late as possible.

    A check goes no further than past the next backward, since later writes would need copies.
    """
    result, waiting = list[Node](), list[Node]()
    numbers, read, has_check = set[Value](), set[Storage](), False
    for node in nodes:
        uses_them = not numbers.isdisjoint(node.inputs)
        if _is_read(node) or (uses_them and _is_arithmetic(node)):
            waiting.append(node)
            numbers.update(node.outputs)
            read |= storages_of(node.inputs)
            has_check |= node.op.fn in checks.TESTS
            continue
        is_blocked = uses_them or must_stay_opaque(node) or not read.isdisjoint(storages_of(node.writes))
        is_blocked |= has_check and (bool(node.writes) or not _can_run_unchecked(node))
        if is_blocked or (has_check and gradients.is_backward(node)):
            result += [*waiting, node] if is_blocked else [node, *waiting]
            waiting, numbers, read, has_check = [], set(), set(), False
        else:
            result.append(node)
    return result + waiting


class _Segment:
    """A run of nodes whose opaque ones can move to its start, or serve a real backward."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.nodes = trace, list[Node]()
        self.moving: set[Node] = set()
        self._older: dict[Storage, set[Proxy]] = {}  # the tensors from before the segment that it uses
        self._made: set[Any] = set()  # the values that its nodes define, and the storages that they allocate
        self._written: set[Storage] = set()
        self._is_past_engine = False  # whether a real backward has run, whose hooks and Functions may write anything
        # For each storage and number, how many ops in a row it takes, or None if those cannot be copied.
        self._depths: dict[Any, int | None] = {}

    def _depth(self, node: Node) -> int | None:
        keys = (value.storage if isinstance(value, Proxy) else value for value in node.inputs)
        depths = [self._depths.get(key, 0) for key in keys]
        return None if None in depths else max(filter(None, depths), default=0)

    def add(self, node: Node) -> bool:
        """Append a node and return True, or return False if it has to end the segment."""
        depth = self._depth(node)
        if _is_read(node) or _is_arithmetic(node):
            if depth is not None and depth <= _MAX_DEPTH and self._can_copy_inputs(node):
                self.moving.add(node)
                depth = 0
            elif node.op.kind is not Kind.NUMBER:
                return False
        elif gradients.serves_engine(node):
            self._is_past_engine, depth = True, None
        elif must_stay_opaque(node):
            return False
        elif node.op.kind is Kind.NUMBER:  # the work for a size is dead code
            depth = None if depth is None else 0
        elif depth is not None:
            depth = self._depth_after(node, depth)
        self.nodes.append(node)
        for value in node.inputs:
            if isinstance(value, Proxy) and value not in self._made:
                self._older.setdefault(value.storage, set()).add(value)
        new = {out.storage if isinstance(out, Proxy) else out for out in node.outputs} - storages_of(node.inputs)
        self._made.update(node.outputs, new)
        self._written |= storages_of(node.writes)
        self._depths.update(dict.fromkeys((*new, *storages_of(node.writes)), depth))
        return True

    def _depth_after(self, node: Node, depth: int) -> int | None:
        """Return the depth of what a tensor op makes and writes, given that of its arguments."""
        assert node.observed
        is_plain = not any(isinstance(value, Proxy) and value.wrapping for value in (*node.inputs, *node.outputs))
        has_effects = node.op.bodies or node.observed.communicates or traits.has(node, Trait.DRAWS | Trait.CUSTOM)
        copied = (proxy for proxy in node.writes if proxy.storage not in self._made)
        if not is_plain or has_effects or gradients.is_backward(node) or not all(map(self._can_copy, copied)):
            return None
        if not self._can_copy_inputs(node):
            return None
        return depth + (_MAX_DEPTH + 1 if node.observed.tracked or traits.has(node, Trait.LIBRARY_CALL) else 1)

    def _can_copy(self, proxy: Proxy) -> bool:
        """Return whether a clone can stand in for the memory of an older tensor that the work for a read writes."""
        is_alone = proxy not in self._made and self._older.get(proxy.storage, {proxy}) == {proxy}
        return is_alone and proxy.strides in ((), (1,)) and proxy.offset == 0 and hint(proxy.numel) <= _MAX_COPIED

    def _can_copy_inputs(self, node: Node) -> bool:
        """Return whether each older tensor that a node reads after a write is the one that was written.

        After a real backward, the only older tensors that it may take are counters that the segment itself writes.
        """
        older = [value for value in node.inputs if isinstance(value, Proxy) and value not in self._made]
        own = self._written | storages_of(node.writes) if self._is_past_engine else None
        if own is not None and not all(value.storage in own and not value.ndim for value in older):
            return False
        return all(self._older[value.storage] == {value} for value in older if value.storage in self._written)

    def _work(self) -> set[Node]:
        """Return the nodes whose results or writes the moving nodes need."""
        values, storages, work = set[Value](), set[Storage](), set[Node]()
        for node in reversed(self.nodes):
            is_needed = not values.isdisjoint(node.outputs) or not storages.isdisjoint(storages_of(node.writes))
            if node in self.moving or is_needed:
                work.add(node)
                values.update(node.inputs)
                storages |= storages_of(node.inputs)
        return work - self.moving

    def reordered(self) -> list[Node]:
        """Return copies of the work for the reads, then the reads and their arithmetic, and then all other nodes."""
        if all(node.op.kind is Kind.NUMBER for node in self.moving):
            return self.nodes
        work, renaming, storages = self._work(), Renaming(), dict[Storage, Storage]()
        first, waiting = list[Node](), list[Node]()  # the reads wait, so that the work forms few fragments
        numbers, read = set[Value](), set[Storage]()
        for node in self.nodes:
            if node in self.moving:
                waiting.append(replace(self._copy(node, renaming), mode=None))  # no mode matters to it
                numbers.update(node.outputs)
                read |= storages_of(node.inputs)
            elif node in work:
                is_blocked = not numbers.isdisjoint(node.inputs) or not read.isdisjoint(storages_of(node.writes))
                if is_blocked or not _can_run_unchecked(node):
                    first, waiting, numbers, read = first + waiting, [], set(), set()
                for proxy in node.writes:
                    if proxy.storage not in storages:
                        first.append(self._clone(proxy, node, renaming, storages))
                for out in node.outputs:
                    renaming.values[out] = self._fresh(out, storages)
                first.append(self._copy(node, renaming))
        return [*first, *waiting, *(node for node in self.nodes if node not in self.moving)]

    def _fresh(self, value: Any, storages: dict[Storage, Storage]) -> Any:
        fresh = Value(self.trace.names.fresh(value.name))
        if isinstance(value, Proxy):
            if value.storage in self._made:
                storages.setdefault(value.storage, Storage())
            fresh = replace(value, name=fresh.name, storage=storages.get(value.storage, value.storage))
        if value in self.trace.dynamic_values:
            self.trace.dynamic_values[fresh] = self.trace.dynamic_values[value]
        return fresh

    def _clone(self, proxy: Proxy, writer: Node, renaming: Renaming, storages: dict[Storage, Storage]) -> Node:
        storages[proxy.storage] = Storage()
        clone = renaming.values[proxy] = self._fresh(proxy, storages)
        return Node(_CLONE, (proxy,), {}, clone, (), writer.location, _without_grad(writer.mode), observed=Observed({}))

    def _copy(self, node: Node, renaming: Renaming) -> Node:
        """Return a node for the copied values, which leaves autograd and autocast's cache alone."""
        args, kwargs, result, writes = renaming((node.args, node.kwargs, node.result, node.writes))
        observed = node.observed and node.observed._replace(
            tracked={}, tracked_results=frozenset(), version_bumped=renaming(node.observed.version_bumped)
        )
        return Node(node.op, args, kwargs, result, writes, node.location, _without_grad(node.mode), observed=observed)


def _without_grad(mode: Mode | None) -> Mode | None:
    return mode and mode._replace(grad=False, casts=None)


def move_reads(trace: Trace) -> Trace:
    """Return a source trace with its reads moved, if it has a backward. This adds to the trace's dynamic values."""
    if not any(gradients.is_backward(node) or gradients.serves_engine(node) for node in trace.nodes):
        return trace
    nodes, segment = list[Node](), _Segment(trace)
    for node in _moved_down(trace.nodes):
        if not segment.add(node):
            nodes += (*segment.reordered(), node)
            segment = _Segment(trace)
    return replace(trace, nodes=nodes + segment.reordered())
