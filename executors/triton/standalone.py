"""A Triton kernel with its launch, as source that needs no jitcore."""

from __future__ import annotations

import inspect

from jitcore import quiet
from jitcore.executors.kernel import Kernel
from jitcore.executors.triton.program import TritonProgram

_LAUNCH = """

def run(*inputs):
    outputs = [{outputs}]
    with {surroundings}:
        {name}[({programs}, 1, 1)]({arguments}*outputs, **{options})
    return outputs
"""


def _interpreter_support() -> str:
    from jitcore.executors.triton import interpreter

    lines = (line for module in (quiet, interpreter) for line in inspect.getsource(module).splitlines(keepends=True))
    support = "".join(line for line in lines if not line.startswith(("from __future__", "from jitcore")))
    return f'import os\n\nos.environ["TRITON_INTERPRET"] = "1"\n\n{support}\n\n'


class ReproducibleProgram(TritonProgram):
    reuses = True

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        # A GPU refuses a launch before it starts, but the interpreter can stop between two programs.
        self.atomic = not self.interpreted

    def standalone(self) -> str:
        outputs = (
            f"torch.empty_strided({p.shape}, {p.strides}, dtype={p.dtype}, device={str(p.device)!r})"
            for p in self.kernel.region.outputs
        )
        launch = _LAUNCH.format(
            outputs=", ".join(outputs),
            surroundings="like_a_gpu()" if self.interpreted else f"torch.cuda.device({self.device.index})",
            name=self.variant.name,
            programs=self.programs,
            arguments="".join(f"int(inputs[{n}]), " if by_value else f"inputs[{n}], " for n, by_value in self._taken),
            options=self.variant.options,
        )
        if self.interpreted:
            return f"{_interpreter_support()}{self.source}\n\nlibdevice = Libdevice()\n{launch}"
        return f"import torch\n{self.source}{launch}"
