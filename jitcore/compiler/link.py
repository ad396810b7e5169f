"""Binds the kernels and CUDA graphs of traces to what runs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jitcore.compiler.calls import LinkedPrinter, Target
from jitcore.executors.launcher import Launcher
from jitcore.executors.registry import EXECUTORS
from jitcore.executors.selection import Selection
from jitcore.ir import codegen
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.kernel.description import Kernel
from jitcore.kernel.graph import Graph

# Makes what runs a CUDA graph, from its description and the function for its body.
GraphFactory = Callable[[Graph, Callable[..., Any]], Callable[..., Any]]


class Linked(NamedTuple):
    function: Callable[..., Any]
    nodes_by_line: dict[int, Node]  # to say which op raised


class Linker:
    """Links the forward and the backwards of one compilation, which share its launchers."""

    def __init__(self, executors: Selection, run_graph: GraphFactory) -> None:
        self._executors, self._run_graph = executors, run_graph
        self._launchers: dict[Any, Launcher] = {}

    def _is_ours(self, kernel: Kernel) -> bool:
        return all(executor in EXECUTORS.values() for executor in self._executors.chain(kernel.device))

    def launcher(self, kernel: Kernel) -> Launcher:
        """Return a kernel's launcher. Equal kernels share one, unless a user's executor has to be offered each."""
        key = (kernel.signature, *map(id, kernel.region.symbols)) if self._is_ours(kernel) else kernel.region.name
        if key not in self._launchers:
            self._launchers.setdefault(key, Launcher(kernel, self._executors.chain(kernel.device)))
        return self._launchers[key]

    def source(self, kernel: Kernel) -> str:
        return self.launcher(kernel).program.source

    def _target(self, op: Op) -> Target:
        if op.kind is Kind.GRAPH:
            return Target(self._run_graph(op.description, self.link(op.description.body).function))
        launcher = self.launcher(op.description)
        # A user's `translate` is not called before the first launch.
        return Target(launcher, launcher.link() if launcher.executors[0] in EXECUTORS.values() else None)

    def link(self, trace: Trace, *, revocable: int = 0) -> Linked:
        """Return the function for a trace. An error in one of its first `revocable` nodes arrives as a Revocable."""
        targets = {node.op: self._target(node.op) for node in trace.nodes if node.op.description}
        printer = LinkedPrinter(targets, revocable)
        return Linked(codegen.to_function(trace, printer), printer.nodes_by_line)
