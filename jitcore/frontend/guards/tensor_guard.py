"""Guards an input tensor by its fingerprint, with a test in C++ as a fast path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch.guards import batch_matcher
from jitcore.frontend import kinds, subclasses
from jitcore.frontend.guards.facts import TensorTest
from jitcore.frontend.guards.tracker import GuardSource, SourceTracker
from jitcore.ir.values import Proxy


def guard_tensor(sources: SourceTracker, source: GuardSource, proxy: Proxy, *, sized: bool) -> None:
    """Guard that `source` gives a tensor like the input `proxy`. Its sizes and strides are guarded only if `sized`."""
    tensor, variable = source.value, source.variable
    fingerprint: Callable[[Any], Any]
    if proxy.wrapping:
        fingerprint = subclasses.fingerprint if sized else subclasses.unsized_fingerprint
    else:
        fingerprint = _torch.fingerprint if sized else _torch.unsized_fingerprint
    description = proxy.describe().removeprefix(f"{proxy.name}: ")
    if not sized:
        description = f"{description.partition('[')[0]} with {proxy.ndim} dimensions"
    if tensor.requires_grad:
        description += ", requiring grad"
    guard = sources.script.constant(TensorGuard(fingerprint, tensor), f"{proxy.name}_is")
    fact = TensorTest(variable, guard) if type(tensor) in kinds.PLAIN_TENSORS else None
    failure = f"not ({guard}.quick({variable}) or {guard}.exact({variable}))"
    sources.guard(failure, f"{source.path} is {description}", variable, fact)


def guard_attributes(sources: SourceTracker, source: GuardSource, proxy: Proxy) -> None:
    """Guard the non-tensor attributes of the input `proxy`, if it is a wrapper that unflattening can make again."""
    if proxy.wrapping and all(member.wrapping.complete for member in proxy.family if member.wrapping):
        expected = sources.script.constant(subclasses.attributes(source.value), f"{proxy.name}_attributes")
        failure = f"{sources.script.constant(subclasses.attributes)}({source.variable}) != {expected}"
        sources.guard(failure, f"the attributes of {source.path} are the same")


def _never(*args: Any) -> bool:
    return False


class TensorGuard:
    """The guard on one tensor. A tensor `t` has the recorded fingerprint if `quick(t) or exact(t)` is true.

    `quick` is the fast path. It never accepts a wrong tensor, but it may reject a right one.
    """

    __slots__ = ("expected", "fingerprint", "quick")

    def __init__(self, fingerprint: Callable[[Any], Any], tensor: torch.Tensor) -> None:
        self.fingerprint, self.expected = fingerprint, fingerprint(tensor)
        self.quick: Callable[[Any], bool] = _never

    def exact(self, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` has the recorded fingerprint. If a plain tensor has, make the fast path from it."""
        if self.fingerprint(tensor) != self.expected:
            return False
        # The fast path also tests the thread's state. It is made here and not during the recording, because the
        # program may have changed that state before it first used the tensor.
        if self.fingerprint in (_torch.fingerprint, _torch.unsized_fingerprint):
            self.quick = _torch.matcher(tensor, sized=self.fingerprint is _torch.fingerprint)
        return True


class TensorBatch:
    """One fast path for the guards on several plain tensors. If `quick(*tensors)` is false, each guard must be run."""

    __slots__ = ("guards", "quick")

    def __init__(self, guards: list[TensorGuard]) -> None:
        self.guards = guards
        self.quick: Callable[..., bool] = _never

    def learn(self, *tensors: torch.Tensor) -> None:
        """Make the fast path from tensors that have just passed their guards."""
        quick = batch_matcher(tensors, [guard.fingerprint is _torch.fingerprint for guard in self.guards])
        # Another thread may have changed a tensor since it passed.
        if all(guard.fingerprint(tensor) == guard.expected for guard, tensor in zip(self.guards, tensors)):
            self.quick = quick
