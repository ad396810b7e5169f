"""Checks the invariants that every trace must keep, whichever pass made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jitcore.errors import InvalidTrace
from jitcore.ir import layout, prims
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy, Storage, Value


def _computation_fault(node: Node) -> str | None:
    """Return what is wrong with the node of a primitive that computes a tensor, or None."""
    out = node.result
    dtype, device, shape, _ = prims.infer(prims.short_name(node.op), node.args)
    if (out.dtype, out.device, out.shape) != (dtype, device, shape):
        return f"should give {device} {dtype}{list(shape)}"
    if layout.may_overlap(*out.layout) or any(out.storage is value.storage for value in node.inputs):
        return "must give a result with memory of its own"
    operands = node.args[1:] if prims.short_name(node.op) in ("where", "take") else node.args
    return "mixes dtypes" if len({arg.dtype for arg in operands if isinstance(arg, Proxy)}) > 1 else None


def _view_fault(node: Node) -> str | None:
    """Return what is wrong with the node of a view, or None."""
    (base, shape, strides, shift), out = node.args, node.result
    expected = (base.storage, base.dtype, shape, strides, base.offset + shift)
    return None if (out.storage, out.dtype, *out.layout, out.offset) == expected else "does not describe its result"


def _write_fault(node: Node) -> str | None:
    """Return what is wrong with the node of a write, or None."""
    destination, source, *lookup = node.args
    shape = prims.taken_shape(destination, *lookup) if lookup else destination.shape
    fits = layout.broadcast_shape(shape, source.shape) == shape
    return None if fits and source.dtype is destination.dtype and node.writes == (destination,) else "is a bad write"


_RULES: dict[Kind, Callable[[Node], str | None]] = {
    Kind.POINTWISE: _computation_fault,
    Kind.REDUCTION: _computation_fault,
    Kind.PRODUCT: _computation_fault,
    Kind.VIEW: _view_fault,
    Kind.WRITE: _write_fault,
}


def _faults(trace: Trace) -> Iterator[str]:
    """Yield a message for each breach of SSA form or of a primitive's rule, in a trace and its nested traces."""
    live: set[Value] = set()
    names: set[str] = set()

    def define(values: tuple[Value, ...]) -> Iterator[str]:
        for value in values:
            if value.name in names:
                yield f"{value.name} is defined twice"
            if isinstance(value, Proxy) and len(value.shape) != len(value.strides):
                yield f"{value.name} has {len(value.shape)} sizes and {len(value.strides)} strides"
            names.add(value.name)
            live.add(value)

    yield from define(trace.inputs)
    for node in trace.nodes:
        yield from (f"{node} uses {v}, which is undefined or freed" for v in node.inputs if v not in live)
        yield from (f"{node} writes {v}, which is not an argument" for v in node.writes if v not in node.inputs)
        if node.op.kind in _RULES and (fault := _RULES[node.op.kind](node)):
            yield f"{node} {fault}"
        yield from define(node.outputs)
        live.difference_update(node.frees)
        for body in node.op.bodies:
            yield from _faults(body)
    yield from (f"the result {value} is undefined or freed" for value in trace.results if value not in live)


def _versions_read(trace: Trace) -> dict[tuple[str, Storage], set[int]]:
    """Return which version of each input's storage each value is computed from.

    A version is the number of earlier writes to the storage. A key is a value's name and a storage that its node reads.
    The name "the caller" stands for the end of the trace.
    """
    external = {value.storage for value in trace.inputs if isinstance(value, Proxy)}
    counts: dict[Storage, int] = dict.fromkeys(external, 0)
    seen: dict[tuple[str, Storage], set[int]] = {}

    def walk(nodes: list[Node]) -> None:
        for node in nodes:
            if node.op.kind in (Kind.KERNEL, Kind.GRAPH):
                walk(node.op.bodies[0].nodes)
                continue
            read = {v.storage for v in node.inputs if isinstance(v, Proxy)} & external
            for out in node.outputs:
                for storage in read - {getattr(out, "storage", None)}:
                    seen.setdefault((out.name, storage), set()).add(counts[storage])
            for proxy in node.writes:
                if proxy.storage in external:
                    counts[proxy.storage] += 1

    walk(trace.nodes)
    return seen | {("the caller", storage): {count} for storage, count in counts.items()}


def _changes(before: Trace, after: Trace) -> Iterator[str]:
    """Yield a message for each change that a pass made to the results' layouts or to the order of reads and writes."""
    for old, new in zip(before.outputs, after.outputs):
        if (
            (new is not None or not after.boxed)
            and isinstance(old, Proxy)
            and (not isinstance(new, Proxy) or (old.dtype, old.layout) != (new.dtype, new.layout))
        ):
            yield f"the result {old} changed its dtype or layout"
    if len(before.outputs) != len(after.outputs):
        yield "the number of results changed"
    versions_after = _versions_read(after)
    for (reader, storage), versions in _versions_read(before).items():
        if versions_after.get((reader, storage), versions) != versions:
            yield f"{reader} sees other writes than before"


def verify(trace: Trace, before: Trace | None = None) -> None:
    """Raise `InvalidTrace` unless a trace is in SSA form and its layouts are consistent.

    Given `before`, the input of the pass that made the trace, also check that the pass kept the dtypes and layouts of
    the results and the order of reads and writes.
    """
    faults = list(_faults(trace))
    if before is not None:
        faults += _changes(before, trace)
    if faults:
        raise InvalidTrace(f"after pass {trace.stage!r}: {faults[0]}")
