"""`torch.compile(fn, backend="jitcore")`: Dynamo's graph goes to the same recorder, on its first real call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitcore import options as option_parser
from jitcore.runtime.function import wrap


def backend(
    graph: torch.fx.GraphModule, example_inputs: Any, options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """The example inputs are ignored: their strides may be a fake kernel's guess."""
    if mode not in (None, "default"):
        raise ValueError(f"the jitcore backend has no mode {mode!r}; pass jit's keywords in options=")
    jitted = wrap(_materialise(graph), option_parser.parse(options or {}))
    return lambda *args: jitted(*args)


def _materialise(graph: Any) -> Any:
    for module in graph.modules():
        if hasattr(module, "real_recompile"):  # a lazy graph has no code yet
            module.real_recompile()
    return graph.forward
