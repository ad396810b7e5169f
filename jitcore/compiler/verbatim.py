"""A compilation that runs its source trace as it is."""

from __future__ import annotations

from jitcore.compiler.compilation import Compilation
from jitcore.compiler.link import Linker
from jitcore.ir.trace import Trace
from jitcore.passes.free_dead_values import free_dead_values


class VerbatimCompilation(Compilation):
    """A source trace in which every node is opaque and no layout is checked, because the trace relies on none."""

    def __init__(self, source: Trace, linker: Linker) -> None:
        self.linker, self.source = linker, source
        self.fusing = self.captured_unfused = False
        self.parts, self.fragments, self._guards = [*source.nodes], [], []
        self.executed = free_dead_values(source)
