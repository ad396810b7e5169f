"""Makes the check by which eager refuses a number that overflows a tensor's dtype, as in `half.fill_(1e9)`.

A constant has passed that check in the recording. A number that changes has to pass it in every call, although a kernel
takes the place of the op. Which ops check, and against which dtype, depends on the device and on the version of torch,
so the real kernel is asked.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from jitcore import _torch
from jitcore.fake_tracing.zeros import run_on_zeros
from jitcore.ir import checks, prims, traits
from jitcore.ir.sizes import Expression
from jitcore.ir.trace import Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, map_leaves

# These parameters decide the size of a range, so they cannot be tried with a large value.
_BOUNDS = ("start", "end", "step")


def overflow_checks(trace: Trace) -> list[Node]:
    """Return the nodes that raise if an op of an ATen trace would refuse one of the changing numbers that it takes."""
    checked: dict[float, dict[Expression, Node]] = defaultdict(dict)  # by limit, each number and an op that takes it
    for node in trace.nodes:
        if not traits.has(node, Trait.ATEN) or traits.has(node, Trait.DRAWS | Trait.LIBRARY_CALL):
            continue
        for parameter, numbers in traits.changing_scalars(node.op.fn, node.args, node.kwargs):
            if parameter not in _BOUNDS and (limit := _limit(node, parameter)):
                checked[limit].update(dict.fromkeys(numbers, node))
    return [
        Node(checks.REFUSE_OVERFLOW, (limit, *users), location=next(iter(users.values())).location)
        for limit, users in checked.items()
    ]


def _limit(node: Node, parameter: str) -> float | None:
    """Return the magnitude above which an op refuses a finite number for a parameter, or None if it refuses none.

    Only floating-point dtypes matter, since no kernel takes a changing number for a narrow integer dtype.
    """
    dtypes = {tensor.dtype for tensor in (*node.inputs, *node.outputs)} & {*prims.HALVES, torch.float32}
    limits = sorted({torch.finfo(each).max for dtype in dtypes for each in (dtype, torch.float32)})
    return next((limit for limit in limits if _refuses(node, parameter, math.nextafter(limit, math.inf))), None)


def _refuses(node: Node, parameter: str, number: float) -> bool:
    """Return whether an op reports an overflow when it is given `number`, and tensors of one element."""

    def shrunk(leaf: Any) -> Any:
        return replace(leaf, shape=(1,) * leaf.ndim, strides=(1,) * leaf.ndim) if isinstance(leaf, Proxy) else leaf

    names = (argument.name for argument in _torch.schema(node.op.fn).arguments)
    arguments = map_leaves(shrunk, dict(zip(names, node.args)) | node.kwargs)
    arguments[parameter] = map_leaves(lambda _: number, arguments[parameter])
    return "overflow" in run_on_zeros(node.op.fn, ((), arguments)).error
