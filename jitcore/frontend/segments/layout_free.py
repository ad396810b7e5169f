"""Recognises a short segment whose trace is right for tensors of any layout.

Where nothing fuses, such a segment runs its source trace, which makes the very calls that eager makes. It then needs
neither lowering nor guards on its tensors, so sizes of 0 and 1 and `requires_grad` cost no further recordings.
"""

from __future__ import annotations

import operator
from types import MethodType
from typing import Any

from jitcore.frontend import iterators, kinds
from jitcore.ir import traits
from jitcore.ir.trace import Kind, Mode, Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves

# Up to this many ops, torch's own autograd nodes cost less than one node in Python.
MAX_OPS = 64
_ASK_ONLY_THE_TYPE = frozenset(map(id, (isinstance, type, hasattr, callable)))
_HOLD_NO_TENSORS = kinds.ATOMS | iterators.LEAVES


def reveals_metadata(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """Return whether the result of a lookaside may have told the program something about a tensor argument."""
    if not kwargs and _HOLD_NO_TENSORS.issuperset(map(type, args)):
        return False
    if kinds.is_tensor(result) or type(result) in kinds.C_BOUND or id(fn) in _ASK_ONLY_THE_TYPE:
        return False
    if type(result) is MethodType or (result is None and (fn is operator.setitem or fn is list.append)):
        return False
    if fn is operator.is_:
        return all(map(kinds.is_tensor, args))
    # Only torch's functions look into containers without further calls.
    is_torchs = str(getattr(fn, "__module__", None)).startswith("torch")
    return any(map(kinds.is_tensor, leaves((args, kwargs)) if is_torchs else (*args, *kwargs.values())))


def compares_dicts(fn: Any, args: tuple[Any, ...]) -> bool:
    """Return whether the result of a lookaside may tell the program that two dicts are the same object."""
    return (fn is id or fn is operator.is_ or fn is operator.is_not) and all(kinds.is_a(arg, dict) for arg in args)


def is_plain_call(node: Node, ambient: Mode) -> bool:
    """Return whether a node is a call of one of torch's own ops on CPU tensors, whose results have a fixed form."""
    if node.op.kind is Kind.NUMBER:
        return bool(node.outputs) and not any(isinstance(v, Proxy) for v in node.inputs)
    if node.op.kind is not Kind.SOURCE or node.op.bodies or node.checkpointed or node.mode != ambient:
        return False
    if not node.observed or node.observed.caught or node.observed.communicates or traits.has(node, Trait.CUSTOM):
        return False
    proxies = [value for value in (*node.inputs, *node.outputs) if isinstance(value, Proxy)]
    # A call that returned its argument, as `contiguous` may, would return another tensor for another layout.
    has_fixed_result = isinstance(node.result, Proxy) or (node.result is None and bool(node.writes))
    return has_fixed_result and all(proxy.device.type == "cpu" and not proxy.wrapping for proxy in proxies)
