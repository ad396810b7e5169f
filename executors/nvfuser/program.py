"""The Program of the nvFuser executor, which builds a FusionDefinition and runs it."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from jitcore._process import cached_property
from jitcore.executors.common.foreign import ResultChecker
from jitcore.executors.nvfuser.translation import translate
from jitcore.executors.protocol import Program
from jitcore.ir import codegen
from jitcore.ir.sizes import operand
from jitcore.kernel.description import Kernel

_HEADER = "import ctypes\nimport math\n\nimport torch\nfrom nvfuser_direct import DataType, FusionDefinition\n\n\n"
_STANDALONE = """

def run(*inputs):
    with FusionDefinition() as fd:
        define(fd)
    return launch(lambda arguments: fd.execute(arguments, **{options}), *inputs{numbers})
"""


@lru_cache(maxsize=4096)
def _built(source: str) -> Any:
    """Return the FusionDefinition that `source` defines. It is cached, so that repeated layers compile once."""
    from nvfuser_direct import FusionDefinition

    define, failure = codegen.define("define", _HEADER + source, {}), None
    with FusionDefinition() as fd:
        try:
            define(fd)
        except Exception as error:  # FusionDefinition prints any exception that passes through its `__exit__`
            failure = error
    if failure:
        raise failure
    return fd


class NvFuserProgram(Program):
    """A region as a FusionDefinition.

    It is not `atomic`, because nvFuser may split a definition into several kernels, and fail after the first has run.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._define, launch = translate(kernel.region)
        self._launch = codegen.define("launch", launch, {"ctypes": ctypes})
        self.source = f"{_HEADER}{self._define}\n\n{launch}"
        self.programs = 0  # nvFuser chooses the grid when it runs
        # nvFuser may return a view of an input, or leave a broadcast unwritten with stride 0.
        self._results, self._count = ResultChecker(kernel.region.outputs), len(kernel.region.inputs)
        # Eager does not contract a multiply and an add across ops.
        self._options = {"device": kernel.device.index, "_disable_options": ["fma"]}
        self._by_alignment: dict[tuple[int, ...], NvFuserProgram] = {}

    def binary_for(self, inputs: Sequence[Any]) -> Program:
        """Return a Program for the inputs' alignment, since nvFuser compiles a definition again for each alignment."""
        alignment = tuple(math.gcd(tensor.data_ptr(), 16) for tensor in inputs[: self._count])
        if self._by_alignment and alignment not in self._by_alignment:
            other = copy.copy(self)
            other.verified = False
            return self._by_alignment.setdefault(alignment, other)
        return self._by_alignment.setdefault(alignment, self)

    @cached_property
    def definition(self) -> Any:
        return _built(self._define)

    def execute(self, arguments: list[Any]) -> list[torch.Tensor]:
        return self.definition.execute(arguments, **self._options)

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return self._results(self._launch(self.execute, *inputs), inputs[: self._count])

    def build(self, capability: int) -> Any:
        return self.definition

    def standalone(self, inputs: Sequence[Any]) -> str:
        numbers = "".join(f", {operand(number)}" for number in inputs[self._count :])
        return self.source + _STANDALONE.format(options=self._options, numbers=numbers)
