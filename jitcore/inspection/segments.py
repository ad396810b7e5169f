"""Presents the segments of a function's last call as one list of stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jitcore.compiler.compilation import Compilation
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.runtime.cache import Cache


def compilations(cache: Cache) -> list[Compilation]:
    """Return the compilation of each segment of the last call that has any nodes, in the order of their first runs."""
    found = [entry.compilation for entry in cache.last_segments if entry.compilation]
    return [each for each in found if each.source.nodes] or ([cache.last] if cache.last else [])


def forward_traces(cache: Cache) -> list[Trace]:
    if not cache.last_segments:
        return list(cache.last.forward_traces) if cache.last else []
    boundaries = {entry.compilation: entry.boundary for entry in cache.last_segments}
    segments = compilations(cache)
    notes = [f"up to a boundary: {reason}" if (reason := boundaries[each]) else "up to the end" for each in segments]
    return _merged([each.forward_traces for each in segments], "segment", notes)


def backward_traces(cache: Cache) -> list[Trace]:
    segments = [traces for each in reversed(compilations(cache)) if (traces := each.backward_traces())]
    if len(segments) < 2:
        return segments[0] if segments else []
    return _merged(segments, "backward_segment", [""] * len(segments))


def _merged(segments: Sequence[Sequence[Trace]], name: str, notes: Sequence[str]) -> list[Trace]:
    """Return, for each stage, the trace of the first segment with those of the others as its siblings."""
    stages = [trace.stage for trace in max(segments, key=len)]
    merged = []
    for position, stage in enumerate(stages):
        kernels = _Kernels()
        traces = []
        for number, (own, note) in enumerate(zip(segments, notes)):
            # A segment that has been through fewer passes is shown as the last one before this left it.
            reached = [trace for trace in own[:-1] if trace.stage in stages[: position + 1]]
            trace = own[-1] if position == len(stages) - 1 or not reached else reached[-1]
            for part, each in enumerate((trace, *trace.siblings)):
                label = f"{name}_{number}" + (f"_{part}" if part else "")
                nodes = [kernels.renamed(node, number, trace) for node in each.nodes]
                traces.append(replace(each, name=label, stage=stage, nodes=nodes, siblings=(), comment=note))
        scripts: Any = {
            field: "\n".join(f"# {trace.name}\n{getattr(trace, field)}" for trace in traces if getattr(trace, field))
            for field in ("prologue", "epilogue")
        }
        merged.append(replace(traces[0], siblings=tuple(traces[1:]), source_of=kernels.source, **scripts))
    return merged


class _Kernels:
    """The kernels of several segments, each of which has named its own without regard to the others."""

    def __init__(self) -> None:
        self._segment_of: dict[str, int] = {}
        self._traces: dict[int, Trace] = {}  # by the id of each kernel's description

    def renamed(self, node: Node, segment: int, trace: Trace) -> Node:
        """Return a node of a segment's `trace`, with another name for its kernel if an earlier segment has that one."""
        op = node.op
        if op.kind is Kind.GRAPH:
            body = replace(op.bodies[0], nodes=[self.renamed(inner, segment, trace) for inner in op.bodies[0].nodes])
            return replace(node, op=replace(op, bodies=(body,)))
        if op.kind is not Kind.KERNEL:
            return node
        self._traces[id(op.description)] = trace
        if self._segment_of.setdefault(op.name, segment) == segment:
            return node
        name = f"{op.name}_of_segment_{segment}"
        return replace(node, op=replace(op, name=name, bodies=tuple(replace(body, name=name) for body in op.bodies)))

    def source(self, description: Any) -> str:
        source_of = self._traces[id(description)].source_of
        return source_of(description) if source_of else ""
