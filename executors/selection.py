"""Decides which executors are used on each device."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from jitcore.errors import KernelWarning
from jitcore.executors.protocol import Claim, Executor
from jitcore.executors.registry import EXECUTORS, resolve
from jitcore.ir.trace import Node
from jitcore.ir.values import Allocator, Proxy
from jitcore.kernel import eager_draws, machines
from jitcore.kernel.machines import Machine
from jitcore.kernel.product import Product
from jitcore.options import Options

_TORCH = EXECUTORS["torch"]


class Selection:
    """The executors that one jitted function's options ask for, in order, with the options that the passes need."""

    def __init__(self, options: Options, *, planned_for: Machine | None = None) -> None:
        """Resolve the executors in `options`. With `planned_for`, kernels are made for that GPU and never run."""
        self.by_default, self.planned_for = options.executors is None, planned_for
        self.planning = planned_for is not None
        named = [*(EXECUTORS if options.executors is None else options.executors), _TORCH]
        executors = [resolve(executor) for executor in named]
        self.executors = executors[: executors.index(_TORCH) + 1]
        self.fast_random, self.cuda_graphs = options.fast_random, options.cuda_graphs and not self.planning
        self.memory_budget = options.memory_budget
        self._chains: dict[torch.device, list[Executor]] = {}
        self.draw_rules: dict[tuple[Any, ...], eager_draws.Rule | None] = {}  # what the devices have told `draw_rule`

    def chain(self, device: torch.device) -> list[Executor]:
        """Return the executors to offer a fused region to on this device, in order. Torch ends the list."""
        if device not in self._chains:
            wanted = (e for e in self.executors if e.translates and (not self.by_default or e.is_default(device)))
            self._chains[device] = [executor for executor in wanted if self._usable(executor, device)]
        return self._chains[device]

    def _usable(self, executor: Executor, device: torch.device) -> bool:
        """Return whether an executor can run on a device, and warn if it cannot."""
        obstacle = executor.obstacle(device, planning=self.planning)
        # A program for a GPU often keeps a few tensors on the host, which is no cause for a warning.
        if obstacle and not (device.type == "cpu" and torch.cuda.is_initialized()):
            warnings.warn(f"the {executor.name} executor is left out: {obstacle}", KernelWarning, stacklevel=2)
        return obstacle is None

    def fuses(self, device: torch.device) -> bool:
        """Return whether any executor besides torch takes regions on this device."""
        return len(self.chain(device)) > 1

    def prefers_triton(self, device: torch.device) -> bool:
        return self.chain(device)[0] is EXECUTORS["triton"]

    def machine(self, device: torch.device) -> Machine:
        """Return the description of the machine that kernels on this device are made for."""
        return self.chain(device)[0].machine or self.planned_for or machines.of_device(device)

    def fused_for(self, device: torch.device) -> Machine | None:
        """Return the machine that ops on this device are fused for, or None if they are not fused."""
        return self.machine(device) if self.fuses(device) else None

    def draw_rule(self, draw: eager_draws.Draw, machine: Machine, device: torch.device) -> eager_draws.Rule | None:
        """Return the rule by which kernels draw eager's numbers on a device, or None if torch is to draw them."""
        if not self.prefers_triton(device):  # only its kernels share a call of Philox among elements
            return None
        if self.planning and device.type != "cpu":  # a plan is for a GPU that follows the rules
            return next(eager_draws.candidates(draw, machine))
        rule = self.draw_rules[draw, machine, device] = eager_draws.checked_rule(draw, machine, device)
        return rule

    def allocator(self, result: Proxy) -> Allocator | None:
        """Return the first executor's Allocator for this result of a library op, or None to let torch allocate."""
        return None if self.planning else self.chain(result.device)[0]._allocator(result)

    def fuses_product(self, node: Node, has_computed_weights: bool) -> bool:
        """Return whether a matrix product should be part of a kernel, provided that it has few rows."""
        return self.chain(node.inputs[0].device)[0]._fuses_product(node, has_computed_weights)

    def expect_product(self, product: Product, device: torch.device) -> None:
        if not self.planning:
            self.chain(device)[0]._expect_product(product)

    def multiplies(self, product: Product, device: torch.device) -> bool:
        """Return whether the first executor on a device computes this matrix product, in place of torch's library."""
        return not self.planning and self.chain(device)[0]._multiplies(product)

    @property
    def has_claims(self) -> bool:
        return any(executor.claims for executor in self.executors)

    def claims(self, fn: Any, *, lowered: bool) -> list[tuple[str, Claim]]:
        """Return the claims on an op in order, each with the name of its executor."""
        return [(e.name, c) for e in self.executors for c in e.claims if c.lowered is lowered and c.matches(fn)]
