"""Handles the lookup of namespaces, operators and overloads under `torch.ops`.

Each of these is made when it is first asked for, and is an ordinary attribute from then on.
"""

from __future__ import annotations

from typing import Any

from jitcore._torch import callables
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside, methods


def preload(obj: Any, name: str) -> None:
    """Make an attribute that `torch.ops` loads lazily, so that the guards on reading it also hold in later calls."""
    if type(obj) in callables.OP_CONTAINERS:
        hasattr(obj, name)


@lookaside(*methods(callables.OP_CONTAINERS, "__getattr__"))
def _look_up(rec: PythonContext, fn: Any, container: Any, name: str, /) -> Any:
    """Look up a name that is not an attribute yet, and guard whether it exists, since a library may still define it."""
    if not rec.sources.read_call(hasattr, container, name):
        return fn(container, name)  # raises
    return rec.sources.read_call(getattr, container, name)
