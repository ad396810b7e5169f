"""Handles the lookup of namespaces, operators and overloads under `torch.ops`.

Each of these is made when it is first asked for, and is an ordinary attribute from then on.
"""

from __future__ import annotations

from typing import Any

from jitcore._torch import OpOverloadPacket, callables
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside, methods


def preload(obj: Any, name: str) -> None:
    """Make an attribute that `torch.ops` loads lazily, so that the guards on reading it also hold in later calls."""
    if type(obj) in callables.OP_CONTAINERS:
        hasattr(obj, name)


@lookaside(*methods((callables.OpNamespace, OpOverloadPacket), "__getattr__"))
def _look_up(rec: PythonContext, fn: Any, container: Any, name: str, /) -> Any:
    """Look up a name that `preload` has not made an attribute, and guard the outcome, since a library may define it."""
    if name in vars(container):
        return rec.fall_back(f"it makes the op {name} anew", fn, container, name)
    if not rec.sources.read_call(hasattr, container, name):
        return fn(container, name)  # raises
    return rec.sources.read_call(getattr, container, name)
