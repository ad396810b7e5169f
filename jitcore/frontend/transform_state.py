"""Follows the `torch.func` transforms and the levels of forward-mode AD that a recorded call enters and leaves."""

from __future__ import annotations

from dataclasses import dataclass, field

from jitcore import _torch
from jitcore._torch import transforms

# Leaving inference mode restores the thread's dispatch keys, among which are those of the levels.
SWITCHES_INFERENCE = "a torch.func transform in it enters or leaves inference mode, as grad does under that mode"


@dataclass
class TransformState:
    """Where a recording stands among transforms. While `is_open`, the program may hold wrappers in place of tensors."""

    at_start: transforms.Settings = field(default_factory=transforms.settings)  # those at the start of the call
    had_hooks: bool = field(default_factory=lambda: bool(_torch.saved_tensor_hooks()))  # at the start of the call
    before: transforms.Settings | None = None  # those just before the outermost transform, or None outside any
    inference: bool = False  # whether the outermost transform began in inference mode
    dual_levels: int = 0
    first_effect: int = 0  # the length of the log of effects when the outermost transform began

    @property
    def is_open(self) -> bool:
        return self.before is not None

    def has_ended(self) -> bool:
        """Return whether the outermost transform has left all its levels and restored all the settings."""
        return not (transforms.depth() or self.dual_levels) and transforms.settings() == self.before
