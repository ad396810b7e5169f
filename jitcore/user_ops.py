"""What executors and passes that users write need to know about an op, and what their checks get to see."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir.sizes import hint
from jitcore.ir.values import Proxy, map_leaves


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a dispatcher op's call, defaults included, in the schema's order."""
    parameters = _torch.schema(op).arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of a dispatcher op takes random numbers. Attention is tagged so even without dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and named_arguments(op, args, kwargs).get("dropout_p") != 0


def ask(check: Callable[..., Any], args: Any, kwargs: dict[str, Any], tracked: Container[Proxy] = ()) -> bool:
    """Call a claim's check, with a fake tensor for each proxy and the recorded value of each symbol."""
    mode = _torch.FakeTensorMode()

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return hint(leaf)
        geometry = map_leaves(hint, (*leaf.layout, leaf.offset))
        return _torch.fake_like(mode, leaf, *geometry).requires_grad_(leaf in tracked)

    args, kwargs = map_leaves(stand_in, (args, kwargs))
    return bool(check(*args, **kwargs))
