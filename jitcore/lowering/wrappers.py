"""Wrapper subclasses at the edges of a fragment. Inside it there are only the plain tensors that they wrap."""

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
    """The nodes that define all that a proxy wraps. With `checked`, it need not be the wrapper that was recorded."""
    if proxy.wrapping is None:
        return
    if checked and not proxy.wrapping.pending:
        yield Node(checks.CHECK_WRAPPING, (proxy, proxy.wrapping, proxy.name), location=location)
    for name, inner in zip(proxy.wrapping.names, proxy.inner):
        op, args = (checks.WAIT, (proxy,)) if proxy.wrapping.pending else (checks.UNWRAP, (proxy, name))
        yield Node(op, args, {}, inner, location=location)
        yield from unwrapping(inner, location, checked=checked)


def rewrapping(proxy: Proxy, renaming: Renaming, names: Names) -> Iterator[Node]:
    """The nodes that define a proxy from the plain tensors in it, which `renaming` leads to."""
    if proxy.wrapping is None:
        return
    for inner in proxy.inner:
        yield from rewrapping(inner, renaming, names)
    op = Op(names.fresh(f"wrap_{proxy.wrapping.cls.__name__}"), proxy.wrapping, Kind.OPAQUE)
    yield Node(op, (*proxy.layout, *renaming(proxy.inner)), {}, proxy)


def members(seen: Proxy, fake: Any) -> list[tuple[Proxy, Tensor]] | None:
    """Pairs a proxy and all that it wraps with a fake tensor's parts. None if they are wrapped differently."""
    if seen.wrapping is None:
        return None if wrapping.is_wrapper(fake) else [(seen, fake)]
    if seen.wrapping.pending:
        parts = [fake]
    elif wrapping.is_wrapper(fake) and Wrapping(fake) == seen.wrapping:
        parts = wrapping.inner_tensors(fake)
    else:
        return None
    found = [members(*pair) for pair in zip(seen.inner, parts)]
    return None if None in found else [(seen, fake), *(pair for pairs in found for pair in pairs or ())]


class Outline(NamedTuple):
    """What a backward is compiled for of a cotangent that is a wrapper, or of a tensor inside one."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    wrapping: Wrapping | None = None
    inner: tuple[Outline, ...] = ()

    def proxy(self, names: Names, hint: str) -> Proxy:
        inner = tuple(part.proxy(names, hint) for part in self.inner)
        return Proxy(names.fresh(hint), *self[:4], wrapping=self.wrapping, inner=inner)
