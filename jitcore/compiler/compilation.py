"""Compiles a source trace: lowers it, runs the pipeline on each fragment, and splices the results into one trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from jitcore._process import cached_property
from jitcore.compiler.claims import unmarked
from jitcore.compiler.fragment import CompiledFragment, Workshop
from jitcore.compiler.link import Linker
from jitcore.compiler.pipeline import Pipeline
from jitcore.compiler.stored import Retracer, Shelf
from jitcore.executors.selection import Selection
from jitcore.ir import checks, gradients
from jitcore.ir.nesting import calls
from jitcore.ir.sizes import symbols_of
from jitcore.ir.trace import Kind, Mode, Node, Pass, Renaming, Trace
from jitcore.ir.values import Proxy, Storage, leaves, storages_of, values_in
from jitcore.lowering import Fragment, Lowered
from jitcore.lowering.wrappers import rewrapping, unwrapping
from jitcore.passes.free_dead_values import free_dead_values

_FEW_OPS = 6
# Takes a compiled fragment and its nodes, and returns the nodes with those added that give its results their history.
# It also returns the values that stand for those results from then on.
Attacher = Callable[[CompiledFragment, list[Node]], tuple[list[Node], Renaming]]


class Compilation:
    """Everything that is compiled from one source trace. The trace that it is given is left unchanged.

    `executed` is the trace that runs, and `guards` tests the sizes before it does. `source` is a copy of the source
    trace with symbolic sizes. `parts` holds the compiled fragments and the opaque nodes, in order.

    With `hold_inputs`, a backward may recompute values from any input. Without it, a backward relies only on the inputs
    that eager's would rely on. With `may_reserve`, kernels may draw eager's random numbers themselves. With
    `uses_disk`, the parts are loaded from the cache of traces if they are there, and are otherwise stored in it.

    Making a compilation only lowers the trace. `finish` does the rest, and may be called in another thread.
    """

    def __init__(
        self,
        source: Trace,
        executors: Selection,
        passes: tuple[Pass, ...],
        *,
        linker: Linker,
        attach: Attacher,
        hold_inputs: bool,
        may_reserve: bool,
        uses_disk: bool,
    ) -> None:
        self.linker = linker
        self.fusing = any([executors.fuses(device) for device in source.devices()])
        self.captured_unfused = False  # a caller's CUDA graph captured the source trace in place of the kernels
        plain = (value for value in source.inputs if isinstance(value, Proxy) and not value.wrapping)
        pipeline = Pipeline(executors, passes, self.fusing, storages_of(plain) if may_reserve else None)
        retracer = Retracer(source)
        shelf = Shelf(source, pipeline, (linker, retracer), options=(hold_inputs, may_reserve), is_used=uses_disk)
        self._workshop = Workshop(pipeline, linker, shelf, retracer)
        self._attach, self._hold_inputs = attach, hold_inputs
        self.source, self._lowered = source, shelf.load_forward() or pipeline.lower(source)

    def finish(self, *, will_run: bool = False) -> Compilation:
        """Run the passes, unless their results have been loaded, and splice the parts. Return this compilation.

        With `will_run`, new kernels are built while the parts are stored and spliced.
        """
        source, lowered = self.source, self._lowered
        del self._lowered
        if isinstance(lowered, Lowered):
            self.source = replace(
                lowered.source, nodes=[*map(unmarked, lowered.source.nodes)], prologue="", epilogue=""
            )
            self._guards = [part for part in lowered.parts if isinstance(part, Node) and part.op.kind is Kind.NUMBER]
            parts = _dropping_gradients(lowered.parts[len(self._guards) :], self.source)
            self.parts = self._compile_parts(parts)
            for part in self.parts:
                if will_run and isinstance(part, CompiledFragment):
                    self.linker.start_building(part.stages[-1])
            self._workshop.shelf.store_forward((self.source, self._guards, self.parts))
        else:
            self.source, self._guards, self.parts = lowered
        prologue = f"{source.prologue}\n\n{self.guards}" if self.guards else source.prologue
        self.source = replace(self.source, prologue=prologue, epilogue=source.epilogue)
        self.fragments = [part for part in self.parts if isinstance(part, CompiledFragment)]
        self.executed = free_dead_values(self._splice(-1, "attach", self._attach))
        return self

    def _compile_parts(self, parts: list[Fragment | Node]) -> list[CompiledFragment | Node]:
        """Run the pipeline on each fragment, last first, since each must know which storages later parts write."""
        overwritable: set[Storage] = set() if self._hold_inputs else storages_of(self.source.inputs)
        compiled: list[CompiledFragment | Node] = []
        number = sum(isinstance(part, Fragment) for part in parts)
        for part in reversed(parts):
            if isinstance(part, Node):
                compiled.append(part)
                overwritable |= storages_of(part.writes)
            else:
                compiled.append(CompiledFragment(part, number := number - 1, self._workshop, overwritable))
                overwritable |= part.forward.written()
        return compiled[::-1]

    def _splice(self, index: int, stage: str, attach: Attacher | None = None) -> Trace:
        """Return a trace of the whole call, with each fragment as it is in `stages[index]`.

        With `attach`, the fragments' saved values go to their autograd nodes. Without it, they are the trace's `saved`.
        """
        renaming, nodes = Renaming(), list[Node]()
        saved: list[Proxy] = []
        for part in self.parts:
            if isinstance(part, Node):
                nodes.append(renaming.node(part))
                continue
            fragment, trace = part.fragment, part.stages[index]
            inner, attached = self._inlined(fragment, trace), Renaming()
            if attach:
                inner, attached = attach(part, inner)
            nodes += map(renaming.node, inner)
            saved += () if attach else renaming(trace.saved)
            for old, new in zip(fragment.forward.outputs, trace.outputs):
                renaming.add(old, renaming(attached(new)))
            for view in fragment.views:
                unwrapped = [node for out in view.outputs for node in unwrapping(out, view.location)]
                nodes += map(renaming.node, (view, *unwrapped))
        return replace(self.source.derive(stage, self._with_symbols(nodes), renaming), saved=tuple(saved))

    def _inlined(self, fragment: Fragment, trace: Trace) -> list[Node]:
        """Return the nodes of one stage of a fragment, with their mode set, and then nodes that wrap its outputs."""
        if _can_stay_above_autograd(fragment, self.source):
            mode = fragment.mode
        else:
            mode = Mode(False, fragment.mode.inference, below_autograd=True)
        nodes = [node.replace(mode=mode) for node in trace.nodes]
        renaming = Renaming(zip(fragment.forward.outputs, trace.outputs))
        return nodes + [node for output in fragment.outputs for node in rewrapping(output, renaming, self.source.names)]

    def _with_symbols(self, nodes: list[Node]) -> list[Node]:
        """Return `nodes`, preceded by the nodes from the guards that compute the symbols and values which they use.

        If there is no trace of guards, arithmetic that nothing uses comes too, since it may raise, as `1 / n` does.
        """
        if not self._guards:
            return nodes
        needed, first = _names_used(nodes), []
        for node in reversed(self._guards):
            reads_a_size = any(isinstance(value, Proxy) for value in node.inputs)
            if any(out.name in needed for out in node.outputs) or not (self.guards or reads_a_size):
                first.append(replace(node, op=replace(node.op, kind=Kind.OPAQUE)))
                needed |= _names_used([node])
        return [*reversed(first), *nodes]

    @cached_property
    def guards(self) -> Trace | None:
        """A trace that raises unless the sizes and numbers among the inputs suit this compilation, if any might not."""
        if not any(node.op.fn in checks.TESTS for node in self._guards):
            return None
        return replace(self.source.derive("guards", self._guards), name="guard_sizes", outputs=())

    @cached_property
    def unlowered(self) -> Trace:
        """The source trace with the checks that lowering added, to run under eager autograd."""
        nodes = [
            node for part in self.parts for node in ([part] if isinstance(part, Node) else part.fragment.source.nodes)
        ]
        return free_dead_values(self.source.derive("record", self._with_symbols(nodes)))

    @cached_property
    def forward_traces(self) -> list[Trace]:
        """The whole call at each stage, from the source trace to the one that runs, for `last_traces`."""
        backwards = {call: trace for part in self.fragments for call, trace in part.fragment.backward_sources.items()}

        def with_backward(node: Node) -> Node:
            """Show the backward of a lowered autograd.Function as a second body of its node."""
            if not node.op.bodies or node.op.fn not in backwards:
                return node
            return replace(node, op=replace(node.op, bodies=(*node.op.bodies, backwards[node.op.fn])))

        stages = [trace.stage for trace in self.fragments[0].stages] if self.fragments else []
        source = self.source.derive("record", [*map(with_backward, self.source.nodes)])
        traces = [source, *(self._splice(index, stage) for index, stage in enumerate(stages)), self.executed]
        return [replace(trace, source_of=self.linker.source) for trace in traces]

    def backward_traces(self) -> list[Trace]:
        """Return, for each stage, the last fragment's latest backward, with the other fragments' as its siblings."""
        latest = (fragment.last_backward or fragment.default_backward for fragment in reversed(self.fragments))
        backwards = [backward.stages for backward in latest if backward]
        merged = []
        for first, *rest in zip(*backwards):
            siblings = tuple(replace(trace, name=f"backward_{number}") for number, trace in enumerate(rest, 1))
            merged.append(replace(first, siblings=siblings, source_of=self.linker.source))
        return merged


def _dropping_gradients(parts: list[Fragment | Node], source: Trace) -> list[Fragment | Node]:
    """Return the parts of a trace with a backward, and a node that frees the older gradients that the call drops.

    The epilogue would free them only after their successors had been computed. The node cannot be undone, so it goes
    after the last check, and is left out if the program might catch an error.
    """
    nodes = source.nodes
    if not source.drops_gradients or not any(map(gradients.is_backward, nodes)):
        return parts
    if any(node.observed and node.observed.caught for node in nodes):
        return parts
    tests = (n + 1 for n, part in enumerate(parts) if isinstance(part, Node) and calls(part, *checks.TESTS))
    position = max(tests, default=0)
    drop = Node(gradients.DROP_GRADIENTS, tuple(source.inputs[n] for n in source.drops_gradients))
    return [*parts[:position], drop, *parts[position:]]


def _names_used(nodes: list[Node]) -> set[str]:
    """Return the names of the symbols and values in the arguments of some nodes."""
    arguments = [leaf for node in nodes for leaf in leaves((node.args, node.kwargs))]
    return {item.name for item in (*symbols_of(arguments), *values_in(arguments))}


def _can_stay_above_autograd(fragment: Fragment, source: Trace) -> bool:
    """Return whether a fragment gives autograd nothing to do, and is too short to gain from going below autograd."""
    plain = not fragment.mode.autocast and fragment.mode == source.ambient and not fragment.forward.written()
    untracked = not any(node.observed and node.observed.tracked for node in fragment.source.nodes)
    unwrapped = not any(proxy.wrapping for proxy in fragment.source.inputs)
    return plain and untracked and unwrapped and len(fragment.forward.nodes) <= _FEW_OPS
