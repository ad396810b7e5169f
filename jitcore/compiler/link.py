"""The link step: binds a trace's kernels and CUDA graphs to the objects that run them, and makes its function."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jitcore.compiler.calls import LinkedPrinter, Target
from jitcore.executors.launcher import Launcher
from jitcore.executors.protocol import Executor
from jitcore.executors.registry import EXECUTORS
from jitcore.executors.selection import Selection
from jitcore.ir import codegen
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.kernel.attention import AttentionKernel
from jitcore.kernel.description import Kernel
from jitcore.kernel.graph import Graph
from jitcore.kernel.product import Product
from jitcore.logs import Progress
from jitcore.passes.free_dead_values import free_dead_values
from jitcore.passes.fuse import fuse
from jitcore.passes.library_products import library_products

# Takes the description of a CUDA graph and the linked function for its body, and returns the callable that runs it.
GraphFactory = Callable[[Graph, Callable[..., Any]], Callable[..., Any]]


class Linked(NamedTuple):
    """The function that runs a trace."""

    function: Callable[..., Any]
    nodes_by_line: dict[int, Node]  # for each line of the function's source, to tell which op raised


class Linker:
    """Links the forward and backward traces of one compilation, so that they share their launchers."""

    def __init__(self, executors: Selection, run_graph: GraphFactory) -> None:
        self._executors, self._run_graph = executors, run_graph
        self._launchers: dict[Any, Launcher] = {}

    def _only_built_in(self, kernel: Kernel) -> bool:
        """Return whether no executor of the user's would be offered this kernel."""
        return all(executor in EXECUTORS.values() for executor in self._chain(kernel))

    def _chain(self, kernel: Kernel) -> list[Executor]:
        """Return the executors to offer a kernel to. Attention is no region of primitives, and only Triton's."""
        chain = self._executors.chain(kernel.device)
        return [chain[0], chain[-1]] if isinstance(kernel, AttentionKernel) else chain

    def launcher(self, kernel: Kernel) -> Launcher:
        """Return a kernel's launcher. Equal kernels share one, unless a user's executor has to be offered each."""
        region = kernel.region
        key = (kernel.signature, *map(id, region.symbols)) if self._only_built_in(kernel) else region.name
        if key not in self._launchers:
            with_library = partial(self._with_library, region) if kernel.has_products else None
            self._launchers.setdefault(key, Launcher(kernel, self._chain(kernel), with_library))
        return self._launchers[key]

    def _with_library(self, region: Trace) -> Callable[..., Any]:
        """Return a function that runs a kernel's region with torch's library for its products, and kernels between."""
        return self.link(free_dead_values(fuse(library_products(region), self._executors.machine))).function

    def source(self, kernel: Kernel) -> str:
        """Return the source code that a kernel's current executor has generated for it."""
        return self.launcher(kernel).program.source

    def _target(self, node: Node) -> Target:
        """Return what linked code calls for a kernel, a small product or a CUDA graph."""
        op = node.op
        if isinstance(op.description, Product):
            return Target(*self._executors.chain(node.result.device)[0]._multiplier(op.description))
        if op.kind is Kind.GRAPH:
            return Target(self._run_graph(op.description, self.link(op.description.body).function))
        launcher = self.launcher(op.description)
        # Linking a launcher translates its kernel, and a user's `translate` must not run before the first launch.
        return Target(launcher, launcher.link() if launcher.executors[0] in EXECUTORS.values() else None)

    def start_building(self, trace: Trace) -> None:
        """Start building the kernels of a trace that is going to be linked."""
        for node in trace.nodes:
            if node.op.kind is Kind.KERNEL:
                self._target(node)

    def link(self, trace: Trace, *, recoverable: int = 0) -> Linked:
        """Return the function for a trace. It wraps errors of the first `recoverable` nodes in a RecoverableError."""
        targets, progress = {}, Progress("generating code", len(trace.nodes))
        for done, node in enumerate(trace.nodes):
            if node.op.description:
                progress(done)
                targets[node.op] = self._target(node)
        printer = LinkedPrinter(targets, recoverable)
        return Linked(codegen.to_function(trace, printer), printer.nodes_by_line)
