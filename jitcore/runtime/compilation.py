"""A source trace compiled: its regions through the pipeline, then spliced with the opaque nodes into one trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from jitcore import _torch
from jitcore.compiler import Linker
from jitcore.executors.selection import Selection
from jitcore.ir import checks
from jitcore.ir.sizes import symbols_of
from jitcore.ir.trace import Kind, Mode, Node, Op, Renaming, Trace
from jitcore.ir.values import Proxy, Storage, Value, leaves, storages_of, values_in
from jitcore.lowering import Region
from jitcore.lowering.wrappers import rewrapping, unwrapping
from jitcore.options import Pass
from jitcore.passes.free_dead_values import free_dead_values
from jitcore.pipeline import Pipeline
from jitcore.runtime import rng
from jitcore.runtime.autograd import Attach
from jitcore.runtime.region import CompiledRegion
from jitcore.runtime.rerun import worth_copying

_FEW_OPS = 6
_COUNT_WRITES = Op("count_writes", _torch.bump_versions, Kind.OPAQUE)
_COPY_STATE = Op("copy_state", lambda *tensors: [tensor.clone() for tensor in tensors], Kind.OPAQUE)


def _names_used(nodes: list[Node]) -> set[str]:
    arguments = [leaf for node in nodes for leaf in leaves((node.args, node.kwargs))]
    return {item.name for item in (*symbols_of(arguments), *values_in(arguments))}


def _is_slight(region: Region, source: Trace) -> bool:
    """Whether autograd has nothing to do in a region, which is too short to gain by going below it."""
    plain = not region.mode.autocast and region.mode == source.ambient and not region.forward.written()
    untracked = not any(node.observed and node.observed.tracked for node in region.source.nodes)
    unwrapped = not any(proxy.wrapping for proxy in region.source.inputs)
    return plain and untracked and unwrapped and len(region.forward.nodes) <= _FEW_OPS


class Compilation:
    def __init__(
        self,
        source: Trace,
        executors: Selection,
        passes: tuple[Pass, ...] = (),
        *,
        hold_inputs: bool = True,
        on_overwritten_input: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `hold_inputs`, a backward relies on no input that eager's would not rely on."""
        self.source, self._on_overwritten_input = source, on_overwritten_input
        devices = rng.devices_of(source)
        self.fusing = any([executors.fuses(device) for device in devices])
        pipeline = Pipeline(executors, passes, self.fusing)
        self.linker = linker = Linker(executors)
        self.captured_unfused = False  # a caller's CUDA graph got its source trace in place of its kernels
        self.generators = rng.generators(devices)
        volatile: set[Storage] = set() if hold_inputs else storages_of(source.inputs)
        self.parts: list[CompiledRegion | Node] = []
        lowered = pipeline.lower(source)
        self._guards = [part for part in lowered if isinstance(part, Node) and part.op.kind is Kind.NUMBER]
        for part in reversed(lowered[len(self._guards) :]):
            self.parts.append(part if isinstance(part, Node) else CompiledRegion(part, pipeline, linker, volatile))
            volatile |= storages_of(part.writes) if isinstance(part, Node) else part.forward.written()
        self.parts.reverse()
        if self.guards:
            self.source = replace(source, prologue=f"{source.prologue}\n\n{self.guards}")
        self.regions = [part for part in self.parts if isinstance(part, CompiledRegion)]
        self._state = storages_of(source.inputs) & source.written()
        self.executed = free_dead_values(self._splice(-1, "attach", self._attached))

    def _splice(
        self, stage: int, name: str, surround: Callable[[CompiledRegion, list[Node]], list[Node]] | None = None
    ) -> Trace:
        """The whole call, with each region as it is at one stage."""
        renaming, nodes = Renaming(), []
        saved: list[Proxy] = []
        for part in self.parts:
            if isinstance(part, Node):
                nodes.append(renaming.node(part))
                continue
            region, trace = part.region, part.stages[stage]
            mode = region.mode if _is_slight(region, self.source) else Mode(False, region.mode.inference, raw=True)
            inner = [replace(node, mode=mode) for node in trace.nodes]
            local = Renaming(zip(region.forward.outputs, trace.outputs))
            inner += [node for output in region.outputs for node in rewrapping(output, local, self.source.names)]
            nodes += map(renaming.node, surround(part, inner) if surround else inner)
            saved += [] if surround else renaming(trace.saved)
            for old, new in zip(region.forward.outputs, trace.outputs):
                renaming.add(old, renaming(new))
            for view in region.views:
                nodes += map(
                    renaming.node, (view, *(n for out in view.outputs for n in unwrapping(out, view.location)))
                )
        return replace(self.source.derive(name, self._with_symbols(nodes), renaming), saved=tuple(saved))

    def _with_symbols(self, nodes: list[Node]) -> list[Node]:
        """Preceded by those of the guards' nodes that define a number which they use."""
        if not self._guards:
            return nodes
        needed, first = _names_used(nodes), []
        for node in reversed(self._guards):
            if any(out.name in needed for out in node.outputs):
                first.append(replace(node, op=replace(node.op, kind=Kind.OPAQUE)))
                needed |= _names_used([node])
        return [*reversed(first), *nodes]

    @cached_property
    def guards(self) -> Trace | None:
        """Raises unless the sizes and numbers among the inputs suit this compilation."""
        return (
            replace(self.source.derive("guards", self._guards), name="guard_sizes", outputs=())
            if any(node.op.fn in checks.TESTS for node in self._guards)
            else None
        )

    def _attached(self, compiled: CompiledRegion, nodes: list[Node]) -> list[Node]:
        """A region's nodes, with the bookkeeping that autograd would have done."""
        region, trace, names = compiled.region, compiled.stages[-1], self.source.names
        if region.counted:
            nodes.append(Node(_COUNT_WRITES, (region.counted,), mode=nodes[0].mode if nodes else None))
        if not compiled.tape:
            return nodes
        seeds: tuple[Value, ...] = ()
        if any(node.op.random for node in nodes) and (generators := rng.drawn_from(nodes, self.generators)):
            seeds = (Value(names.fresh("seeds")),)
            nodes.insert(
                0, Node(Op(names.fresh("rng_state"), partial(rng.save, generators), Kind.OPAQUE), (), {}, seeds[0])
            )
        options: dict[str, Any] = {"numbers": region.symbols} if region.symbols else {}
        if copied := worth_copying(region, self._state):
            options["copies"] = Value(names.fresh("copies"))
            originals = tuple(region.source.inputs[position] for position in copied)
            nodes.insert(0, Node(_COPY_STATE, originals, {}, options["copies"]))
        op = Op(names.fresh("attach_backward"), Attach(compiled, copied, self._on_overwritten_input), Kind.OPAQUE)
        assert self.source.ambient
        mode = self.source.ambient._replace(grad=True, inference=False)
        args = (region.source.inputs, compiled.renaming(region.outputs), list(trace.saved), *seeds)
        return [*nodes, Node(op, args, options, mode=mode)]

    @cached_property
    def unlowered(self) -> Trace:
        """The source trace with its checks, to run under eager autograd."""
        nodes = [
            node for part in self.parts for node in ([part] if isinstance(part, Node) else part.region.source.nodes)
        ]
        return free_dead_values(self.source.derive("record", self._with_symbols(nodes)))

    @cached_property
    def forward_traces(self) -> list[Trace]:
        backwards = {function: trace for r in self.regions for function, trace in r.region.backward_sources.items()}

        def with_backward(node: Node) -> Node:
            bodies = (*node.op.bodies, backwards[node.op.fn]) if node.op.bodies and node.op.fn in backwards else None
            return replace(node, op=replace(node.op, bodies=bodies)) if bodies else node

        stages = [trace.stage for trace in self.regions[0].stages] if self.regions else []
        source = self.source.derive("record", [*map(with_backward, self.source.nodes)])
        traces = [source, *(self._splice(index, name) for index, name in enumerate(stages)), self.executed]
        return [replace(trace, source_of=self.linker.source) for trace in traces]

    def backward_traces(self) -> list[Trace]:
        """For each stage, the last region's backward, with those of the others as its siblings."""
        backwards = [region.last_backward.stages for region in reversed(self.regions) if region.last_backward]
        merged = []
        for first, *rest in zip(*backwards):
            siblings = tuple(replace(trace, name=f"backward_{number}") for number, trace in enumerate(rest, 1))
            merged.append(replace(first, siblings=siblings, source_of=self.linker.source))
        return merged
