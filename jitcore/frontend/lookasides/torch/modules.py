"""The lookaside that reads a module's parameters, buffers and children.

Interpreting torch's method would give the same guards, but a model calls it more often than it calls ops.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore._torch.guards import MODULE_CHILDREN, MODULE_STATE
from jitcore.frontend import kinds
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.interpreter import MISSING

_GET_MEMBER = torch.nn.Module.__getattr__


def _plain_namespace(rec: PythonContext, module: Any) -> Any:
    """Return and guard `module.__dict__`, or return None if reading that may run the program's code."""
    if rec.class_attribute(type(module), "__getattribute__") is not object.__getattribute__:
        return None
    descriptor = rec.class_attribute(type(module), "__dict__")
    return rec.sources.slot(module, descriptor) if type(descriptor) in kinds.C_SLOTS else None


# A library that was imported earlier may have put its own function in place of torch's.
@lookaside(*[_GET_MEMBER] if getattr(_GET_MEMBER, "__globals__", None) is vars(torch.nn.modules.module) else [])
def _get_member(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Look a name up in a module's tables. Leave a name that none has, and any unusual call, to the interpreter."""
    module, name = args if len(args) == 2 and not kwargs else (None, None)
    # A checkpoint goes by the frame that reads a variable to tell torch's from the user's.
    is_plain = type(name) is str and not rec.builder.known(name) and not rec.sources.on_variable
    if is_plain and type(namespace := _plain_namespace(rec, module)) is dict:
        for key in (*MODULE_STATE, MODULE_CHILDREN):
            if type(table := rec.sources.entry(namespace, key)) is not dict:
                break
            if (member := rec.sources.entry(table, name)) is not MISSING:
                return member
    return rec.enter(fn, *args, **kwargs)
