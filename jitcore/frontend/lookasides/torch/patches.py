"""Finds out whether the program has patched anything that one of torch's own Python functions reads."""

from __future__ import annotations

import types
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.guards.definitions import Definition
from jitcore.frontend.guards.facts import PlainTest
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.interpreter import MISSING


def is_patched(rec: TensorContext, fn: Any, receiver: Any = None) -> bool:
    """Return whether `fn` is a Python function that reaches a patch, and so has to be interpreted.

    For any other Python function, guard that it stays as it is. `receiver` is the first tensor that `fn` is given.
    """
    if type(fn) is not types.FunctionType:
        return False
    if rec.sources.get(fn):
        rec.sources.guard_identity(fn)
    # The methods of a wrapper subclass run with its other overrides, when the node is lowered.
    cls = torch.nn.Parameter if type(receiver) is torch.nn.Parameter else torch.Tensor
    if (definition := rec.flags.definitions.get((fn, cls))) is None:
        if (definition := Definition(fn, cls)).is_patched:
            return True
        definition.guard(rec.sources)
        rec.flags.definitions[fn, cls] = definition
    return not definition.is_current() or _shadows_method(rec, receiver, definition)


def _shadows_method(rec: TensorContext, tensor: Any, definition: Definition) -> bool:
    """Return whether a tensor has an attribute of its own in place of a method that the function may call."""
    if type(tensor) not in kinds.PLAIN_TENSORS or not definition.methods:
        return False
    if not (methods := definition.methods).isdisjoint(vars(tensor)):
        return True
    if source := rec.sources.get(tensor):
        failure = f"not {rec.sources.script.global_name(methods, 'methods')}.isdisjoint({source.variable}.__dict__)"
        rec.sources.guard(failure, f"{source.path} has no methods of its own", fact=PlainTest(failure))
    return False


def is_replaced(rec: TensorContext, tensor: Any, name: str) -> bool:
    """Return whether a tensor's special method `__name__` is the program's own, or reaches a patch."""
    method = rec.class_attribute(type(tensor), f"__{name}__")
    return method is not MISSING and (not _torch.is_operator(method) or is_patched(rec, method, tensor))
