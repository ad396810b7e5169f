"""Reads the attributes of a wrapper subclass that the call made, and whose sizes are dynamic.

Such an attribute may follow from the sizes. One that equals the wrapper's shape is taken always to do so, and any other
is taken to be constant. The wrapper's recipe vouches for that if its context holds the attribute. Otherwise a
check does.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.torch.tensors import call_opaque
from jitcore.interpreter import MISSING
from jitcore.ir import checks, wrapping
from jitcore.ir.values import leaves


def check_attribute(tensor: torch.Tensor, name: str, expected: Any) -> None:
    """Raise `CheckFailed` unless an attribute of a wrapper is as expected. The trace calls this."""
    checks.check(vars(tensor).get(name, MISSING), expected)


def _is_in_context(tensor: Any, name: str, value: Any) -> bool:
    """Return whether flattening hands over an attribute. An equal number without its name might be a coincidence."""
    context = tensor.__tensor_flatten__()[1]
    if type(context) is dict and context.get(name, MISSING) is value:
        return True
    parts = context.values() if type(context) is dict else context if type(context) in (tuple, list) else ()
    return not kinds.is_a(value, kinds.SCALARS) and any(part is value for part in (context, *parts))


def read_attribute(rec: TensorContext, tensor: Any, name: str) -> Any:
    """Return an attribute that is the wrapper's shape, with run-time numbers. Return `MISSING` for any other."""
    value = vars(tensor).get(name, MISSING)
    is_vouched_for = value is not MISSING and _is_in_context(tensor, name, value)
    if value is MISSING or not (is_vouched_for or all(map(kinds.is_atom, leaves(value)))):
        rec.dynamic.frozen = True
        return MISSING
    shape = rec.call(torch.Tensor.size, tensor)
    sizes: Any = MISSING
    if wrapping.is_shape(value, shape):
        sizes = shape if type(value) is torch.Size else type(value)(shape)
    elif any(wrapping.is_shape(part, shape) for part in _nested(value)):
        rec.dynamic.frozen = True
    if not is_vouched_for:
        call_opaque(rec, check_attribute, tensor, name, value if sizes is MISSING else sizes)
    if type(sizes) is list:  # the program must get the wrapper's own list
        value[:] = sizes
        return value
    return sizes


def _nested(value: Any) -> list[Any]:
    """Return all the objects inside nested tuples, lists and dicts."""
    parts = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
    return [each for part in parts for each in (part, *_nested(part))]
