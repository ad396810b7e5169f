"""A Triton kernel with its launch, as source that needs no jitcore."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from jitcore import _process
from jitcore.executors.triton.program import TritonProgram
from jitcore.ir.sizes import operand
from jitcore.kernel.description import Kernel

_LAUNCH = """

def run(*inputs):
    outputs = [{outputs}]
    with {surroundings}:
        {name}[({programs}, 1, 1)]({arguments}*outputs, {numbers}**{options})
    return outputs
"""


def _interpreter_support() -> str:
    from jitcore.executors.triton import interpreter

    lines = (line for module in (_process, interpreter) for line in inspect.getsource(module).splitlines(keepends=True))
    support = "".join(line for line in lines if not line.startswith(("from __future__", "from jitcore")))
    return f'import os\n\nos.environ["TRITON_INTERPRET"] = "1"\n\n{support}\n\n'


class ReproducibleProgram(TritonProgram):
    reuses = True

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        # A GPU refuses a launch before it starts, but the interpreter can stop between two programs.
        self.atomic = not self.interpreted

    def standalone(self, inputs: Sequence[Any] = ()) -> str:
        variant = self.variant_for(inputs[self._count :])
        programs, numbers, layouts = variant.measure(*inputs[self._count :])
        outputs = (
            f"torch.empty_strided({shape}, {strides}, dtype={p.dtype}, device={str(p.device)!r})"
            for p, (shape, strides) in zip(self.kernel.region.outputs, layouts)
        )
        launch = _LAUNCH.format(
            outputs=", ".join(outputs),
            surroundings="like_a_gpu()" if self.interpreted else f"torch.cuda.device({self.device.index})",
            name=variant.name,
            programs=programs,
            numbers="".join(f"{operand(number)}, " for number in numbers),
            arguments="".join(f"int(inputs[{n}]), " if by_value else f"inputs[{n}], " for n, by_value in variant.taken),
            options=variant.options,
        )
        if self.interpreted:
            return f"{_interpreter_support()}{variant.source}\n\nlibdevice = Libdevice()\n{launch}"
        return f"import torch\n{variant.source}{launch}"
