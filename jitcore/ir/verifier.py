"""What must hold of every trace, whichever pass made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jitcore.errors import InvalidTrace
from jitcore.ir import layout, prims
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.values import Proxy, Storage, Value


def _fresh_result(node: Node) -> str | None:
    out = node.result
    dtype, device, shape, _ = prims.infer(prims.short_name(node.op), node.args)
    if (out.dtype, out.device, out.shape) != (dtype, device, shape):
        return f"should give {device} {dtype}{list(shape)}"
    if layout.may_overlap(*out.layout) or any(out.storage is value.storage for value in node.inputs):
        return "must give a result with memory of its own"
    operands = node.args[1:] if prims.short_name(node.op) in ("where", "take") else node.args
    return "mixes dtypes" if len({arg.dtype for arg in operands if isinstance(arg, Proxy)}) > 1 else None


def _view(node: Node) -> str | None:
    (base, shape, strides, shift), out = node.args, node.result
    expected = (base.storage, base.dtype, shape, strides, base.offset + shift)
    return None if (out.storage, out.dtype, *out.layout, out.offset) == expected else "does not describe its result"


def _write(node: Node) -> str | None:
    destination, source = node.args
    fits = layout.broadcast_shape(destination.shape, source.shape) == destination.shape
    return None if fits and source.dtype is destination.dtype and node.writes == (destination,) else "is a bad write"


_RULES: dict[Kind, Callable[[Node], str | None]] = {
    Kind.POINTWISE: _fresh_result,
    Kind.REDUCTION: _fresh_result,
    Kind.VIEW: _view,
    Kind.WRITE: _write,
}


def _faults(trace: Trace) -> Iterator[str]:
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
    """For each value, how many writes to each input's storage came before the node that computes it."""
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


def verify(trace: Trace, before: Trace | None = None) -> None:
    """Check SSA form and layouts. Given the pass's input, check too that it kept results and the order of writes."""
    faults = list(_faults(trace))
    if before is not None:
        for old, new in zip(before.outputs, trace.outputs):
            if isinstance(old, Proxy) and (
                not isinstance(new, Proxy) or (old.dtype, old.layout) != (new.dtype, new.layout)
            ):
                faults.append(f"the result {old} changed its dtype or layout")
        if len(before.outputs) != len(trace.outputs):
            faults.append("the number of results changed")
        was, now = _versions_read(before), _versions_read(trace)
        faults += [f"{key[0]} sees other writes than before" for key in was if now.get(key, was[key]) != was[key]]
    if faults:
        raise InvalidTrace(f"after pass {trace.stage!r}: {faults[0]}")
