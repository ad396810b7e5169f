"""Runs a kernel with the first executor that gets it right."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cached_property

import torch

from jitcore.errors import KernelWarning
from jitcore.executors import first_launch
from jitcore.executors.kernel import Kernel
from jitcore.executors.protocol import Executor, Program
from jitcore.executors.torch_eager import evaluate


class Launcher:
    """What the trace calls for a fused region."""

    def __init__(self, kernel: Kernel, executors: Sequence[Executor]) -> None:
        self.kernel = kernel
        self.executors = tuple(executors)  # the last is torch

    @cached_property
    def program(self) -> Program:
        return self.executors[0].translate(self.kernel)

    @property
    def source(self) -> str:
        return self.program.source

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        executors = self.executors
        try:
            program = self.program
            if not program.verified:
                first_launch.check(program, self.kernel.region, inputs)
                program.tune(inputs)
                program.verified = True
            return program(*inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if len(executors) == 1:
                raise
            if self.kernel.validates:
                evaluate(self.kernel.region, inputs)  # raises if the fault is a bad index and not the kernel
            self.executors = executors[1:]
            vars(self).pop("program", None)
            where = self.kernel.region.nodes[-1].location
            problem = f"the {executors[0].name} kernel {self.kernel.region.name} (from {where}) failed"
            warnings.warn(
                f"{problem}, so {executors[1].name} runs it: {type(error).__name__}: {error}",
                KernelWarning,
                stacklevel=2,
            )
        return self(*inputs)
