"""The nvFuser executor as these tests use it. With a GPU it is the real thing; without, only its launch is not."""

import evaluator
import oracle
import torch
from oracle import DEVICE

from jitcore.executors.nvfuser import NvFuserExecutor
from jitcore.executors.nvfuser.program import NvFuserProgram
from jitcore.ir import layout


def validate(definition, arguments):
    """Let nvFuser check its arguments against the definition, which it does before it looks for a GPU."""
    metas = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x
        for x in arguments
    ]
    try:
        definition.execute(metas, device=0)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("CUDA driver", "NVIDIA driver", "no CUDA-capable device")):
            raise


class Checked(NvFuserProgram):
    def __init__(self, kernel):
        super().__init__(kernel)
        self.outputs, self.script = kernel.region.outputs, None

    def execute(self, arguments):
        if DEVICE == "cuda":
            results = super().execute(arguments)
        else:
            if self.script is None:
                self.script = SCRIPTS.setdefault(self.definition, None) or repr(self.definition)
                SCRIPTS[self.definition] = self.script  # a definition prints otherwise once it has been executed
                validate(self.definition, arguments)
            results = evaluator.evaluate(self.script, arguments)
        # jitcore would mend wrong strides with a copy, and so hide them.
        for result, proxy in zip(results, self.outputs):
            if layout.is_dense(*proxy.layout) and 0 not in result.stride():
                assert layout.equivalent(proxy.shape, result.stride(), proxy.strides), (result.stride(), proxy.strides)
        return results


class UnderTest(NvFuserExecutor):
    program = Checked

    def __init__(self):
        super().__init__()
        self.accepted, self.declined = [], []

    def obstacle(self, device, *, planning):
        return super().obstacle(torch.device("cuda") if device.type == DEVICE else device, planning=planning)

    def translate(self, kernel):
        program = super().translate(kernel)
        (self.accepted if program else self.declined).append((kernel, program))
        return program

    @property
    def source(self):
        return "\n".join(program.source for _, program in self.accepted)


SCRIPTS = {}


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def fused(fn, make_args, calls=2):
    """Check against eager, and that nvFuser took every region. Returns the executor."""
    executor = UnderTest()
    oracle.check(oracle.calling(fn, make_args, calls), executor)
    assert executor.accepted and not executor.declined, [str(kernel.region) for kernel, _ in executor.declined]
    assert all(program.verified for _, program in executor.accepted)
    return executor
