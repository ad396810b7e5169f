"""`explain`: why calls were recorded or ran in eager, what fused, and what stopped a fusion."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from jitcore.compiler import Linker
from jitcore.executors.custom.claimed import Claimed
from jitcore.ir import checks, prims, traits
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.runtime.cache import Cache, is_disabled

_MOST_ROWS = 30
_CHECKS = {
    checks.check: "Python takes a value, so the trace checks it",
    checks.assume: "a size that depends on values is checked",
    checks.check_raises: "an op is expected to raise",
}


class Text(str):
    """Shows as itself at a prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self


def steps(trace: Trace) -> Iterator[Node]:
    """The nodes that run, with those of CUDA graphs and of sibling traces."""
    for node in (node for each in (trace, *trace.siblings) for node in each.nodes):
        yield from node.op.bodies[0].nodes if node.op.kind is Kind.GRAPH else [node]


def _fused(node: Node, linker: Linker) -> str | None:
    if isinstance(node.op.fn, Claimed):
        return f"{node.op.fn.site.label} runs in {node.op.fn.executor}"
    if node.op.kind is not Kind.KERNEL:
        return None
    launcher = linker.launcher(node.op.description)
    inner = [step for step in launcher.kernel.region.nodes if step.op.kind is not Kind.VIEW]
    ops = ", ".join(dict.fromkeys(step.origin or prims.short_name(step.op) for step in inner))
    return f"{launcher.kernel.name} ({launcher.executors[0].name}): {ops}"


def _obstacle(node: Node) -> str | None:
    name = node.op.name
    if node.op.kind is Kind.KERNEL:
        return node.note and f"{re.sub(r'_[0-9]+$', '', name)} {node.note}"
    if node.op.kind is Kind.OPAQUE:
        if node.observed and any(hasattr(value, "shape") for value in (*node.inputs, *node.outputs)):
            return f"{name} runs as in eager: {node.note or 'it takes or gives Python objects'}"
        return _CHECKS.get(node.op.fn)
    if not traits.has(node, Trait.ATEN | Trait.CUSTOM) or is_view(node) or traits.has(node, Trait.ALLOCATES_ONLY):
        return None
    if traits.has(node, Trait.CUSTOM):
        return f"{name} is a custom op or a collective"
    if node.op.random and not traits.has(node, Trait.LIBRARY_CALL):
        return f"{name} draws eager's random numbers (see fast_random)"
    if traits.has(node, Trait.LIBRARY_CALL):
        return f"{name} is a library call"
    return f"{name} has no fused form for these arguments"


def _section(title: str, rows: Iterable[tuple[str | None, Node]]) -> Iterator[str]:
    """Repeated layers give the same rows, which are counted."""
    counts = Counter(f"{text} (at {node.location})" if node.location else text for text, node in rows if text)
    if counts:
        yield f"{title}:"
        yield from (f"  {text}" + f" x{count}" * (count > 1) for text, count in list(counts.items())[:_MOST_ROWS])
        yield from [f"  and {len(counts) - _MOST_ROWS} more"] * (len(counts) > _MOST_ROWS)


def _fusion(cache: Cache) -> Iterator[str]:
    if (last := cache.last) is None:
        return
    for side, traces in (("forward", [last.executed]), ("backward", last.backward_traces()[-1:])):
        nodes = [node for trace in traces for node in steps(trace)]
        yield from _section(f"fused in the last call's {side}", ((_fused(node, last.linker), node) for node in nodes))
        if last.fusing:
            yield from _section(f"what stopped a fusion in the {side}", ((_obstacle(node), node) for node in nodes))
    if last.captured_unfused:
        yield "it was captured in a CUDA graph with eager's ops: its kernels were not yet checked, or had fast_random"
    if not last.fusing:
        yield "nothing is fused: none of its executors makes kernels for its devices"


def explanation(caches: list[Cache]) -> Text:
    lines = ["JITCORE_DISABLE is set, so calls run in eager"] * is_disabled()
    for cache in caches:
        lines.append(f"{cache.name}: {cache.hits} hits, {cache.misses} misses, {cache.fallbacks} fallbacks")
        lines += (*(f"  {event}" for event in cache.history), *_fusion(cache))
    return Text("\n".join(lines) or "no graph has reached the jitcore backend")
