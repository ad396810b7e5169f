"""Runs a kernel with the first executor that gets it right."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from functools import cached_property

import torch

from jitcore.errors import KernelWarning, summary
from jitcore.executors import first_launch, reproducer
from jitcore.executors.foreign import ForeignProgram
from jitcore.executors.kernel import Kernel
from jitcore.executors.protocol import Executor, Program
from jitcore.executors.torch_eager import evaluate
from jitcore.ir.values import Proxy


class Launcher:
    """What the trace calls for a fused region."""

    def __init__(self, kernel: Kernel, executors: Sequence[Executor]) -> None:
        self.kernel = kernel
        self.executors = tuple(executors)  # those that have not declined or failed; the last is torch
        self._program: Program | None = None
        self._lock = threading.RLock()

    @property
    def program(self) -> Program:
        while (program := self._program) is None:
            with self._lock:
                if self._program is None:
                    self._translate()
        return program

    @property
    def source(self) -> str:
        return self.program.source

    def _translate(self) -> None:
        executor = self.executors[0]
        try:
            found = executor.translate(self.kernel)
            if found is None:
                self.executors = self.executors[1:]
            else:
                self._program = found if isinstance(found, Program) else ForeignProgram(found, self.kernel.region)
        except Exception as error:
            if len(self.executors) == 1:
                raise
            self._move_on(error, reproducer.of_translation(executor, self.kernel, error))

    def _move_on(self, error: Exception, script: str | None) -> None:
        failed, self.executors, self._program = self.executors[0], self.executors[1:], None
        region = self.kernel.region
        message = (
            f"the {failed.name} kernel {region.name} (from {region.nodes[-1].location}) failed, "
            f"so {self.executors[0].name} runs it: {summary(error)}"
        )
        warnings.warn(message + (f"\nTo reproduce it: python {script}" if script else ""), KernelWarning, stacklevel=3)

    @cached_property
    def _destinations(self) -> list[tuple[int, Proxy]]:
        """The parts of the inputs that the region writes, each with the position of an input on that storage."""
        region = self.kernel.region
        positions = {proxy.storage: n for n, proxy in enumerate(region.inputs)}
        written = dict.fromkeys(proxy for node in region.nodes for proxy in node.writes)
        return [(positions[proxy.storage], proxy) for proxy in written if proxy.storage in positions]

    def _at_risk(self, program: Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What a launch could have overwritten by the time that it raises."""
        proxies = self.kernel.region.inputs
        windows = [
            inputs[n].as_strided(*part.layout, int(inputs[n].storage_offset()) + part.offset - proxies[n].offset)
            for n, part in self._destinations
        ]
        return windows + [inputs[proxies.index(donor)] for donor in self.kernel.reuse.values() if program.reuses]

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with self._lock:
            program, is_last = self.program, len(self.executors) == 1
        if is_last:
            return program(*inputs)
        kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            if not program.verified:
                first_launch.check(program, self.kernel.region, inputs)
                program.tune(inputs)
                program.verified = True
            if not program.atomic:
                kept = [(window, window.clone()) for window in self._at_risk(program, inputs)]
            return program(*inputs)
        except Exception as error:
            for window, copy in kept:
                window.copy_(copy)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            if self.kernel.validates:  # raises if the fault is a bad index and not the kernel
                evaluate(self.kernel.region, first_launch.scratch(self.kernel.region, inputs)[0])
            with self._lock:
                if self._program is program:  # and no other thread has reported it
                    self._move_on(error, reproducer.of_launch(program, self.kernel, inputs, error))
        return self(*inputs)
