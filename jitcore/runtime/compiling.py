"""Calls the compiler, and passes it the two parts of the runtime that it needs but may not import.

These are the function that attaches an autograd node, and the runner of CUDA graphs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from jitcore.compiler import Linker
from jitcore.compiler.compilation import Compilation
from jitcore.executors.selection import Selection
from jitcore.ir.trace import Pass, Trace
from jitcore.runtime.backward.attaching import AutogradAttacher
from jitcore.runtime.graphs import GraphRunner, Pools


def compile_trace(
    source: Trace,
    executors: Selection,
    passes: tuple[Pass, ...],
    *,
    hold_inputs: bool = True,
    may_reserve: bool = True,
    on_overwritten_input: Callable[[], None] = lambda: None,
) -> Compilation:
    """Return the `Compilation` of a source trace, under these executors and the user's `passes`.

    With `hold_inputs`, a backward may recompute values from inputs that eager would not have saved. If the caller
    overwrites such an input first, the backward calls `on_overwritten_input` and then raises. For `may_reserve`, see
    `reserving.py`.
    """
    linker = Linker(executors, partial(GraphRunner, pools=Pools()))
    attach = AutogradAttacher(source, on_overwritten_input).attach
    return Compilation(
        source, executors, passes, linker=linker, attach=attach, hold_inputs=hold_inputs, may_reserve=may_reserve
    )
