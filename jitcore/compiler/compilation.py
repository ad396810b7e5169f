"""A source trace compiled: its fragments through the pipeline, then spliced with the opaque nodes into one trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from jitcore.compiler import Linker
from jitcore.compiler.fragment import CompiledFragment
from jitcore.compiler.pipeline import Pipeline
from jitcore.executors.selection import Selection
from jitcore.ir import checks
from jitcore.ir.sizes import symbols_of
from jitcore.ir.trace import Kind, Mode, Node, Pass, Renaming, Trace
from jitcore.ir.values import Proxy, Storage, leaves, storages_of, values_in
from jitcore.lowering import Fragment
from jitcore.lowering.wrappers import rewrapping, unwrapping
from jitcore.passes.free_dead_values import free_dead_values

_FEW_OPS = 6
# Takes a compiled fragment and its nodes, and returns the nodes with those added that give its results their history.
Attacher = Callable[[CompiledFragment, list[Node]], list[Node]]


def _names_used(nodes: list[Node]) -> set[str]:
    arguments = [leaf for node in nodes for leaf in leaves((node.args, node.kwargs))]
    return {item.name for item in (*symbols_of(arguments), *values_in(arguments))}


def _is_slight(fragment: Fragment, source: Trace) -> bool:
    """Whether autograd has nothing to do in a fragment, which is too short to gain by going below it."""
    plain = not fragment.mode.autocast and fragment.mode == source.ambient and not fragment.forward.written()
    untracked = not any(node.observed and node.observed.tracked for node in fragment.source.nodes)
    unwrapped = not any(proxy.wrapping for proxy in fragment.source.inputs)
    return plain and untracked and unwrapped and len(fragment.forward.nodes) <= _FEW_OPS


class Compilation:
    def __init__(
        self,
        source: Trace,
        executors: Selection,
        passes: tuple[Pass, ...],
        *,
        linker: Linker,
        attach: Attacher,
        hold_inputs: bool,
    ) -> None:
        """Without `hold_inputs`, a backward relies on no input that eager's would not rely on."""
        self.source, self.linker = source, linker
        self.fusing = any([executors.fuses(device) for device in source.devices()])
        pipeline = Pipeline(executors, passes, self.fusing)
        self.captured_unfused = False  # a caller's CUDA graph got its source trace in place of its kernels
        volatile: set[Storage] = set() if hold_inputs else storages_of(source.inputs)
        self.parts: list[CompiledFragment | Node] = []
        lowered = pipeline.lower(source)
        self._guards = [part for part in lowered if isinstance(part, Node) and part.op.kind is Kind.NUMBER]
        for part in reversed(lowered[len(self._guards) :]):
            self.parts.append(part if isinstance(part, Node) else CompiledFragment(part, pipeline, linker, volatile))
            volatile |= storages_of(part.writes) if isinstance(part, Node) else part.forward.written()
        self.parts.reverse()
        if self.guards:
            self.source = replace(source, prologue=f"{source.prologue}\n\n{self.guards}")
        self.fragments = [part for part in self.parts if isinstance(part, CompiledFragment)]
        self.executed = free_dead_values(self._splice(-1, "attach", attach))

    def _splice(self, stage: int, name: str, surround: Attacher | None = None) -> Trace:
        """The whole call, with each fragment as it is at one stage."""
        renaming, nodes = Renaming(), []
        saved: list[Proxy] = []
        for part in self.parts:
            if isinstance(part, Node):
                nodes.append(renaming.node(part))
                continue
            fragment, trace = part.fragment, part.stages[stage]
            mode = (
                fragment.mode
                if _is_slight(fragment, self.source)
                else Mode(False, fragment.mode.inference, below_autograd=True)
            )
            inner = [replace(node, mode=mode) for node in trace.nodes]
            local = Renaming(zip(fragment.forward.outputs, trace.outputs))
            inner += [node for output in fragment.outputs for node in rewrapping(output, local, self.source.names)]
            nodes += map(renaming.node, surround(part, inner) if surround else inner)
            saved += [] if surround else renaming(trace.saved)
            for old, new in zip(fragment.forward.outputs, trace.outputs):
                renaming.add(old, renaming(new))
            for view in fragment.views:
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

    @cached_property
    def unlowered(self) -> Trace:
        """The source trace with its checks, to run under eager autograd."""
        nodes = [
            node for part in self.parts for node in ([part] if isinstance(part, Node) else part.fragment.source.nodes)
        ]
        return free_dead_values(self.source.derive("record", self._with_symbols(nodes)))

    @cached_property
    def forward_traces(self) -> list[Trace]:
        backwards = {function: trace for r in self.fragments for function, trace in r.fragment.backward_sources.items()}

        def with_backward(node: Node) -> Node:
            bodies = (*node.op.bodies, backwards[node.op.fn]) if node.op.bodies and node.op.fn in backwards else None
            return replace(node, op=replace(node.op, bodies=bodies)) if bodies else node

        stages = [trace.stage for trace in self.fragments[0].stages] if self.fragments else []
        source = self.source.derive("record", [*map(with_backward, self.source.nodes)])
        traces = [source, *(self._splice(index, name) for index, name in enumerate(stages)), self.executed]
        return [replace(trace, source_of=self.linker.source) for trace in traces]

    def backward_traces(self) -> list[Trace]:
        """For each stage, the last fragment's backward, with those of the others as its siblings."""
        backwards = [fragment.last_backward.stages for fragment in reversed(self.fragments) if fragment.last_backward]
        merged = []
        for first, *rest in zip(*backwards):
            siblings = tuple(replace(trace, name=f"backward_{number}") for number, trace in enumerate(rest, 1))
            merged.append(replace(first, siblings=siblings, source_of=self.linker.source))
        return merged
