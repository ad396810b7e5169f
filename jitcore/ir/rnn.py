"""Detects calls of cuDNN's recurrent ops that use dropout.

Their dropout draws from a state that torch keeps for each device and that cannot be restored, so such a call can be
neither rolled back nor repeated.
"""

from __future__ import annotations

from typing import Any

from jitcore.ir import traits
from jitcore.ir.nesting import walk
from jitcore.ir.trace import Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy


def runs_in_cudnn(argument: Any) -> bool:
    """Return whether a recurrent op may run in cuDNN when it gets this tensor or proxy."""
    return argument.device.type == "cuda"


def has_dropout(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call of a recurrent op with these arguments may draw random numbers."""
    # The options follow the list of weights, in the overloads for padded and for packed input alike.
    start = 1 + max((n for n, arg in enumerate(args) if isinstance(arg, (list, tuple))), default=len(args))
    options = dict(zip(("has_biases", "num_layers", "dropout", "train"), args[start:])) | kwargs
    return options.get("train") is not False and options.get("dropout") != 0


def draws_irreversibly(node: Node) -> bool:
    """Return whether a source node calls a cuDNN recurrent op with dropout, directly or in a nested trace."""
    return any(
        has_dropout(step.args, step.kwargs)
        for step in walk([node])
        if traits.has(step, Trait.RECURRENT)
        and any(runs_in_cudnn(value) for value in step.inputs if isinstance(value, Proxy))
    )
