"""What an executor has to provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from jitcore.executors.kernel import Kernel


class Program(ABC):
    """A kernel in an executor's own terms. Making one is cheap; it is compiled when it first runs."""

    source = ""
    programs = 1  # the size of its grid
    bytes_reread = 0
    verified = False  # its results have been compared with torch's; until then it may not reuse an input

    @abstractmethod
    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Make the region's writes, and return its outputs with their proxies' strides."""

    def tune(self, inputs: Sequence[torch.Tensor]) -> None:  # noqa: B027
        """Called once its results have proved right. It may time itself, but must leave the inputs as they are."""

    def build(self, capability: int) -> Any:
        """Compile for a GPU architecture, such as 90, without running."""
        raise TypeError("this step is not a generated kernel")


class Executor(ABC):
    name: str

    @abstractmethod
    def is_default(self, device: torch.device) -> bool:
        """Whether it is used on this device when the user names no executors."""

    def obstacle(self, device: torch.device, *, planning: bool) -> str | None:
        """Why it cannot be used on this device, if it cannot."""
        return None

    @abstractmethod
    def translate(self, kernel: Kernel) -> Program: ...
