"""Writes a Triton kernel and its launch as source that needs no jitcore, for a reproducer."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from jitcore import _process
from jitcore.executors.triton.variant import Variant
from jitcore.ir.sizes import operand

_LAUNCH = """

def run(*inputs):
    outputs = [{outputs}]
    with {context}:
        {name}[({programs}, 1, 1)]({arguments}*outputs, {numbers}**{options})
    return outputs
"""


def _interpreter_support() -> str:
    """Return source that turns on Triton's interpreter and defines everything in our `interpreter` module."""
    from jitcore.executors.triton import interpreter

    lines = (line for module in (_process, interpreter) for line in inspect.getsource(module).splitlines(keepends=True))
    support = "".join(line for line in lines if not line.startswith(("from __future__", "from jitcore")))
    return f'import os\n\nos.environ["TRITON_INTERPRET"] = "1"\n\n{support}\n\n'


def script(variant: Variant, values: Sequence[Any]) -> str:
    """Return source that defines `run(*tensors)`, which launches a variant for these values of the kernel's symbols."""
    kernel = variant.kernel
    programs, numbers, layouts = variant.launch_sizes(*values)
    outputs = (
        f"torch.empty_strided({shape}, {strides}, dtype={proxy.dtype}, device={str(proxy.device)!r})"
        for proxy, (shape, strides) in zip(kernel.region.outputs, layouts)
    )
    launch = _LAUNCH.format(
        outputs=", ".join(outputs),
        context="like_a_gpu()" if variant.interpreted else f"torch.cuda.device({kernel.device.index})",
        name=variant.name,
        programs=programs,
        numbers="".join(f"{operand(number)}, " for number in numbers),
        arguments="".join(f"int(inputs[{n}]), " if by_value else f"inputs[{n}], " for n, by_value in variant.taken),
        options=variant.options,
    )
    if variant.interpreted:
        return f"{_interpreter_support()}{variant.source}\n\nprepare({variant.name})\n{launch}"
    return f"import torch\n{variant.source}{launch}"
