"""The torch executor, which runs a kernel's primitives one by one. It is the last fallback, and the reference.

Library ops do not come here, because linked code calls them itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitcore.executors.protocol import Executor, Program
from jitcore.ir.checks import conform
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Node, Trace, specialize_trace
from jitcore.ir.values import Value, leaves, map_leaves
from jitcore.kernel.description import Kernel

# Takes a node, its arguments and its result, and returns the result that later nodes should see.
Adjust = Callable[[Node, list[Any], Any], Any]


def concrete(region: Trace, arguments: Any) -> tuple[Trace, Any]:
    """Return the region specialized to the numbers that follow the tensors in `arguments`, and those tensors."""
    if not region.symbols:
        return region, arguments
    count = len(region.inputs)
    return specialize_trace(region, dict(zip(region.symbols, arguments[count:]))), arguments[:count]


def evaluate(region: Trace, inputs: Any, adjust: Adjust | None = None) -> tuple[Any, ...]:
    """Run a region's primitives one by one, and return its outputs. `adjust` may change each primitive's result."""
    region, inputs = concrete(region, inputs)
    values = dict(zip(region.inputs, inputs))
    last_use = {value: node for node in region.nodes for value in node.inputs if value not in region.outputs}
    for node in region.nodes:
        args = map_leaves(lambda arg: values[arg] if isinstance(arg, Value) else arg, [*node.args])
        for out, result in zip(leaves(node.result), leaves(node.op.fn(*args))):
            if out is not None:
                values[out] = conform(adjust(node, args, result) if adjust else result, out.dtype, *out.layout)
        for value in node.inputs:
            if last_use.get(value) is node:
                del values[value]
    return tuple(values[out] for out in region.outputs)


class _Primitives(Program):
    """The Program that runs a region with torch. It is the reference, so it needs no check."""

    verified = True

    def __init__(self, region: Trace) -> None:
        self.region = region

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return evaluate(self.region, inputs)


class TorchExecutor(Executor):
    """The executor that accepts every region on every device."""

    name = "torch"

    def is_default(self, device: torch.device) -> bool:
        return True

    def run_time_symbols(self, region: Trace) -> tuple[Symbol, ...]:
        return region.symbols

    def translate(self, kernel: Kernel) -> Program:
        return _Primitives(kernel.region)
