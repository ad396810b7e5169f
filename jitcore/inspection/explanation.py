"""Writes the text of `explain`: why calls were recorded or ran in eager, what fused, and what stopped a fusion."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from jitcore.compiler import Linker
from jitcore.executors.custom.claimed import Claimed
from jitcore.frontend.segments.survey import is_tensor_op
from jitcore.inspection import segments
from jitcore.ir import checks, prims, traits
from jitcore.ir.attention.lowered import Step
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.runtime.cache import Cache
from jitcore.runtime.start_points import is_disabled

_MAX_ROWS = 30
# Why each kind of check ends a fusion.
_CHECKS = {
    checks.check: "Python takes a value, so the trace checks it",
    checks.assume: "a size that depends on values is checked",
    checks.check_raises: "an op is expected to raise",
}


class Text(str):
    """A string that an interactive prompt shows without quotes or escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self


def executed_nodes(trace: Trace) -> Iterator[Node]:
    """Yield the nodes of a trace and of its siblings, with each CUDA graph replaced by the nodes of its body."""
    for node in (node for each in (trace, *trace.siblings) for node in each.nodes):
        yield from node.op.bodies[0].nodes if node.op.kind is Kind.GRAPH else [node]


def describe_fusion(node: Node, linker: Linker) -> str | None:
    """Return which executor runs a kernel or a claimed op, and what it covers. Return None for any other node."""
    if isinstance(node.op.fn, Claimed):
        return f"{node.op.fn.site.label} runs in {node.op.fn.executor}"
    if node.op.kind is not Kind.KERNEL:
        return None
    launcher = linker.launcher(node.op.description)
    inner = [step for step in launcher.kernel.region.nodes if step.op.kind is not Kind.VIEW]
    ops = ", ".join(dict.fromkeys(step.origin or prims.short_name(step.op) for step in inner))
    timed = "; torch's library was faster, and computes its products" if launcher.library else ""
    return f"{launcher.kernel.name} ({launcher.executors[0].name}): {ops}{timed}"


def _describe_barrier(node: Node) -> str | None:
    """Return why a node was not fused with its neighbours, or None if that is of no interest."""
    name = node.op.name
    if node.op.kind is Kind.KERNEL:
        return node.note and f"{re.sub(r'_[0-9]+$', '', name)} {node.note}"
    if node.op.kind is Kind.OPAQUE:
        if node.observed and any(hasattr(value, "shape") for value in (*node.inputs, *node.outputs)):
            return f"{name} runs as in eager: {node.note or 'it takes or gives Python objects'}"
        return _CHECKS.get(node.op.fn)
    if isinstance(node.op.fn, Step):
        return f"{re.sub(r'_[0-9]+$', '', name)} runs as in eager: {node.note or 'only Triton makes kernels of it'}"
    if not traits.has(node, Trait.ATEN | Trait.CUSTOM) or is_view(node) or traits.has(node, Trait.ALLOCATES_ONLY):
        return None
    if traits.has(node, Trait.CUSTOM):
        return f"{name} is a custom op or a collective"
    if traits.has(node, Trait.LIBRARY_CALL):
        return f"{name} is a library call"
    if node.op.random:
        return f"{name} is drawn by torch (see fast_random)"
    return f"{name} has no fused form for these arguments"


def _section(title: str, rows: Iterable[tuple[str | None, Node]]) -> Iterator[str]:
    """Yield a title and the rows that have a text. Equal rows, as repeated layers give, are shown once with a count."""
    counts = Counter(f"{text} (at {node.location})" if node.location else text for text, node in rows if text)
    if not counts:
        return
    yield f"{title}:"
    for text, count in list(counts.items())[:_MAX_ROWS]:
        yield f"  {text} x{count}" if count > 1 else f"  {text}"
    if len(counts) > _MAX_ROWS:
        yield f"  and {len(counts) - _MAX_ROWS} more"


def _segment_lines(cache: Cache) -> Iterator[str]:
    """Yield the lines on where the segments of a cache's last call end, if it had a boundary."""
    if entries := cache.last_segments:
        yield "the segments of the last call:"
    for entry in entries:
        ops = sum(map(is_tensor_op, entry.compilation.source.nodes if entry.compilation else ()))
        end = f"a boundary: {entry.boundary}" if entry.boundary else "the end of the call"
        yield f"  {ops} {'op' if ops == 1 else 'ops'}, and then {end}"


def _fusion_lines(cache: Cache) -> Iterator[str]:
    """Yield the lines on what was and was not fused in a cache's last call."""
    if not (compilations := segments.compilations(cache)):
        return
    is_fusing = any(each.fusing for each in compilations)
    for side in ("forward", "backward"):
        traces = [
            (t, each)
            for each in compilations
            for t in ([each.executed] if side == "forward" else each.backward_traces()[-1:])
        ]
        nodes = [(node, each.linker) for trace, each in traces for node in executed_nodes(trace)]
        fusions = ((describe_fusion(node, linker), node) for node, linker in nodes)
        yield from _section(f"fused in the last call's {side}", fusions)
        if is_fusing:
            barriers = ((_describe_barrier(node), node) for node, _ in nodes)
            yield from _section(f"what stopped a fusion in the {side}", barriers)
    draws = any(node.op.random for each in compilations for node in each.executed.nodes)
    if is_fusing and draws and (obstacle := cache.compiler.reserving_obstacle):
        yield f"its kernels do not draw eager's random numbers themselves: {obstacle}"
    if any(each.captured_unfused for each in compilations):
        yield "it was captured in a CUDA graph with eager's ops: its kernels were not yet checked, or had fast_random"
    if not is_fusing:
        yield "nothing is fused: none of its executors makes kernels for its devices"


def explanation(caches: list[Cache]) -> Text:
    """Return the text of `explain` for the caches of one jitted or compiled object."""
    lines = ["JITCORE_DISABLE is set, so calls run in eager"] if is_disabled() else []
    names: dict[tuple[str, ...], list[str]] = {}  # caches of which all is the same, as repeated blocks, are shown once
    for cache in caches:
        counts = f"{cache.hits} hits, {cache.misses} misses, {cache.fallbacks} fallbacks"
        details = (*(f"  {event}" for event in cache.events), *_segment_lines(cache), *_fusion_lines(cache))
        names.setdefault((counts, *details), []).append(cache.name)
    for (counts, *rest), alike in names.items():
        title = ", ".join(f"{name} x{count}" if count > 1 else name for name, count in Counter(alike).items())
        lines += (f"{title}: {counts}", *rest)
    return Text("\n".join(lines) or "no graph has reached the jitcore backend")
