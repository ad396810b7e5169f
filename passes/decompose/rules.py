"""The table of decomposition rules, and the means by which a rule registers itself or declines a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

# A rule is called with a `PrimBuilder` and then the op's own arguments, in which each tensor is a `TensorExpr`.
# It returns a `TensorExpr` for each result of the op.
Rule = Callable[..., Any]

# It is keyed by the name of an ATen op, without its overload.
RULES: dict[str, Rule] = {}


class Decline(Exception):
    """Raised by a rule that cannot decompose a call. The op is then left to torch."""


def require(condition: Any) -> None:
    """Decline the call that is being decomposed, unless the condition holds."""
    if not condition:
        raise Decline


def rule(*names: str, table: dict[str, Rule] = RULES, **parameters: Any) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a function as the rule for the named ops.

    The rule gets `parameters` as extra keyword arguments. To serve ops that differ, stack one decorator for each.
    """

    def register(fn: Rule) -> Rule:
        table.update(dict.fromkeys(names, partial(fn, **parameters)))
        return fn

    return register


_signature = cache(inspect.signature)


def require_signature(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Decline the call unless `fn` takes these arguments. This excludes overloads that `fn` was not written for."""
    try:
        _signature(fn).bind(*args, **kwargs)
    except TypeError:
        raise Decline from None
