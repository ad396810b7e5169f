"""What executors and passes that users write need to know about an op, and what their checks get to see."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir.values import Proxy, map_leaves

_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def is_lowered_away(op: Any) -> bool:
    """Whether one of `torch.ops` is made of other ops, so that no lowered trace shows it."""
    if isinstance(op, _torch.OpOverloadPacket):
        overloads = (getattr(op, name) for name in op.overloads())
        return all(is_lowered_away(each) for each in overloads if not _torch.schema(each).is_mutable)
    try:
        return not any(op.has_kernel_for_dispatch_key(getattr(_torch.C.DispatchKey, key)) for key in _OWN_KERNELS) and (
            op.has_kernel_for_dispatch_key(_torch.C.DispatchKey.CompositeImplicitAutograd)
        )
    except RuntimeError:  # an overload that only TorchScript has
        return True


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a dispatcher op's call, defaults included, in the schema's order."""
    parameters = _torch.schema(op).arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of a dispatcher op takes random numbers. Attention is tagged so even without dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and named_arguments(op, args, kwargs).get("dropout_p") != 0


def ask(check: Callable[..., Any], args: Any, kwargs: dict[str, Any], tracked: Container[Proxy] = ()) -> bool:
    """Call a user's check, with a fake tensor for each proxy. Nothing else shows sizes to such code."""
    mode = _torch.FakeTensorMode()

    def stand_in(leaf: Any) -> Any:
        return (
            _torch.fake_like(mode, leaf, *leaf.layout, leaf.offset).requires_grad_(leaf in tracked)
            if isinstance(leaf, Proxy)
            else leaf
        )

    args, kwargs = map_leaves(stand_in, (args, kwargs))
    return bool(check(*args, **kwargs))
