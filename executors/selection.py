"""Which executors serve which device."""

from __future__ import annotations

import warnings

import torch

from jitcore.errors import KernelWarning
from jitcore.executors import EXECUTORS
from jitcore.executors.kernel import Kernel
from jitcore.executors.launcher import Launcher
from jitcore.executors.protocol import Executor
from jitcore.options import Options


class Selection:
    def __init__(self, options: Options, *, planning: bool = False) -> None:
        self.names, self.planning = options.executors, planning
        self.fast_random, self.cuda_graphs = options.fast_random, options.cuda_graphs and not planning
        self._chains: dict[torch.device, list[Executor]] = {}

    def chain(self, device: torch.device) -> list[Executor]:
        """The executors to try, in order. Torch ends the list."""
        if device not in self._chains:
            names = self.names if self.names is not None else [n for n, e in EXECUTORS.items() if e.is_default(device)]
            names = [*names, "torch"]
            self._chains[device] = [EXECUTORS[n] for n in names[: names.index("torch") + 1] if self._usable(n, device)]
        return self._chains[device]

    def _usable(self, name: str, device: torch.device) -> bool:
        obstacle = EXECUTORS[name].obstacle(device, planning=self.planning)
        # A program for a GPU often keeps a few tensors on the host, which is no cause for a warning.
        if obstacle and not (device.type == "cpu" and torch.cuda.is_initialized()):
            warnings.warn(f"the {name} executor is left out: {obstacle}", KernelWarning, stacklevel=2)
        return obstacle is None

    def fuses(self, device: torch.device) -> bool:
        return len(self.chain(device)) > 1

    def launcher(self, kernel: Kernel) -> Launcher:
        return Launcher(kernel, self.chain(kernel.device))
