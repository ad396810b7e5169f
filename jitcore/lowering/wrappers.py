"""Unwraps and rewraps tensor subclasses at the edges of a fragment.

Inside a fragment there are only the plain tensors that the subclasses wrap.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore.ir import checks, wrapping
from jitcore.ir.layout import Shape
from jitcore.ir.trace import Kind, Location, Node, Op, Renaming
from jitcore.ir.values import Names, Proxy
from jitcore.ir.wrapping import Wrapping


def unwrapping(proxy: Proxy, location: Location | None, *, checked: bool = False) -> Iterator[Node]:
    """Yield the nodes that define all the tensors that a proxy wraps.

    With `checked`, they first check that the tensor is the same kind of wrapper as the recorded one.
    """
    if proxy.wrapping is None:
        return
    if checked and not proxy.wrapping.pending:
        yield Node(checks.CHECK_WRAPPING, (proxy, proxy.wrapping, proxy.name), location=location)
    for name, inner in zip(proxy.wrapping.names, proxy.inner):
        op, args = (checks.WAIT, (proxy,)) if proxy.wrapping.pending else (checks.UNWRAP, (proxy, name))
        yield Node(op, args, {}, inner, location=location)
        yield from unwrapping(inner, location, checked=checked)


def rewrapping(proxy: Proxy, renaming: Renaming, names: Names) -> Iterator[Node]:
    """Yield the nodes that build a wrapper from its plain tensors, which `renaming` maps to their current proxies."""
    if proxy.wrapping is None:
        return
    for inner in proxy.inner:
        yield from rewrapping(inner, renaming, names)
    op = Op(names.fresh(f"wrap_{proxy.wrapping.cls.__name__}"), proxy.wrapping, Kind.OPAQUE)
    yield Node(op, (*proxy.layout, *renaming(proxy.inner)), {}, proxy)


def pair_members(recorded: Proxy, fake: Any) -> list[tuple[Proxy, Tensor]] | None:
    """Pair a proxy and all that it wraps with a fake tensor and its parts. Return None if they wrap differently."""
    if recorded.wrapping is None:
        return None if wrapping.is_wrapper(fake) else [(recorded, fake)]
    if recorded.wrapping.pending:
        parts = [fake]
    elif wrapping.is_wrapper(fake) and Wrapping(fake) == recorded.wrapping:
        parts = wrapping.inner_tensors(fake)
    else:
        return None
    found = [pair_members(*pair) for pair in zip(recorded.inner, parts)]
    return None if None in found else [(recorded, fake), *(pair for pairs in found for pair in pairs or ())]


class TensorSpec(NamedTuple):
    """A hashable description of a cotangent, and of the tensors inside it if it is a wrapper subclass."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    wrapping: Wrapping | None = None
    inner: tuple[TensorSpec, ...] = ()

    def proxy(self, names: Names, hint: str) -> Proxy:
        """Return a new proxy that fits this description, with a name made from `hint`."""
        inner = tuple(part.proxy(names, hint) for part in self.inner)
        name = names.fresh(hint)
        return Proxy(name, self.dtype, self.device, self.shape, self.strides, wrapping=self.wrapping, inner=inner)
