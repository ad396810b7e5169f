"""Gradients have eager's strides, even where the fake kernel of a backward op gives others."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE

PROGRAMS = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "log_softmax": lambda x: x.log_softmax(1),
    "hardtanh": F.hardtanh,
    "logsigmoid": F.logsigmoid,
    "mse_loss": lambda x: F.mse_loss(x, x.detach().cos()),
    "max": lambda x: x.sin().max(),
    "reshape": lambda x: x.relu().reshape(6, -1).cos(),
}


def laid_out(shape, reverse):
    return (
        torch.randn(shape[::-1], device=DEVICE).permute(*range(len(shape))[::-1])
        if reverse and shape
        else torch.randn(shape, device=DEVICE)
    )


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradient_strides(name, executor):
    def program(jit):
        f = jit(PROGRAMS[name])
        for reverse_input, reverse_cotangent in ((False, False), (False, True), (True, False), (True, True)) * 2:
            out = f(x := laid_out((2, 3, 4, 5), reverse_input).requires_grad_())
            yield torch.autograd.grad(out, x, laid_out(out.shape, reverse_cotangent))

    oracle.check(program, executor)
