"""The guard on a tensor, with a short cut for the usual case."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch.guards import batch_matcher


def _never(*args: Any) -> bool:
    return False


class TensorGuard:
    """`quick(t) or exact(t)` says whether a tensor has the recorded summary."""

    __slots__ = ("expected", "quick", "summary")

    def __init__(self, summary: Callable[[Any], Any], tensor: torch.Tensor) -> None:
        self.summary, self.expected = summary, summary(tensor)
        self.quick: Callable[[Any], bool] = _never

    def exact(self, tensor: torch.Tensor) -> bool:
        if self.summary(tensor) != self.expected:
            return False
        # Made here, since it also holds the thread's state, which the recording may have changed by then.
        if self.summary in (_torch.fingerprint, _torch.unsized_fingerprint):
            self.quick = _torch.matcher(tensor, sized=self.summary is _torch.fingerprint)
        return True


class TensorBatch:
    """The short cut for several guards on plain tensors. If `quick(*tensors)` is false, each guard must be asked."""

    __slots__ = ("guards", "quick")

    def __init__(self, guards: list[TensorGuard]) -> None:
        self.guards = guards
        self.quick: Callable[..., bool] = _never

    def learn(self, *tensors: torch.Tensor) -> None:
        """Make the short cut from tensors that have passed their guards."""
        quick = batch_matcher(tensors, [guard.summary is _torch.fingerprint for guard in self.guards])
        # Another thread may have changed a tensor since it passed.
        if all(guard.summary(tensor) == guard.expected for guard, tensor in zip(self.guards, tensors)):
            self.quick = quick
