"""Compiles a source trace with the runtime's parts plugged in: its autograd node and its CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from jitcore.compiler import Linker
from jitcore.compiler.compilation import Compilation
from jitcore.executors.selection import Selection
from jitcore.ir.trace import Pass, Trace
from jitcore.runtime.backward.attaching import Bookkeeper
from jitcore.runtime.graphs import GraphRunner, Pools


def compile_trace(
    source: Trace,
    executors: Selection,
    passes: tuple[Pass, ...],
    *,
    hold_inputs: bool = True,
    on_overwritten_input: Callable[[], None] = lambda: None,
) -> Compilation:
    """Compile a source trace.

    With `hold_inputs`, a backward may recompute from inputs that eager would not keep. If the caller overwrites one
    before the backward, `on_overwritten_input` is called.
    """
    linker = Linker(executors, partial(GraphRunner, pools=Pools()))
    attach = Bookkeeper(source, on_overwritten_input).attach
    return Compilation(source, executors, passes, linker=linker, attach=attach, hold_inputs=hold_inputs)
