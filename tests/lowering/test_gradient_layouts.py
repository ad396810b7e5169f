"""Gradients have eager's strides, even where the fake kernel of a backward op gives others."""

import random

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
    "fmin": lambda x: torch.fmin(x, x.cos()),
    "clamp": lambda x: x.clamp(x.cos() - 1, x.cos()),
    "irfft": lambda x: torch.fft.irfft(x, dim=1),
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


ELEMENTWISE = {
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "pow": lambda x, y: x.abs().pow(y),
    "where": lambda x, y: torch.where(y > 0, x, y),
    "nansum": lambda x, y: x.nansum((0, 2), keepdim=True) * y,
}


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_gradient_strides_of_elementwise_ops_that_cast(name, other):
    def random_layout(rng, dtype):
        """Return a tensor of shape [3, 2, 4], with its dimensions in any order and some of them broadcast."""
        order, shape = rng.sample(range(3), 3), [size if rng.random() < 0.7 else 1 for size in (3, 2, 4)]
        memory = (torch.rand([shape[dim] for dim in order], device=DEVICE) + 0.5).to(dtype)
        return memory.permute([order.index(dim) for dim in range(3)]).expand(3, 2, 4)

    def program(jit):
        for seed in range(8):
            f = jit(ELEMENTWISE[name])
            for rng in (random.Random(seed), random.Random(seed)):
                x, y = (random_layout(rng, dtype).requires_grad_() for dtype in (torch.bfloat16, other))
                out = f(x, y)
                yield torch.autograd.grad(out, (x, y), random_layout(rng, out.dtype))

    oracle.check(program, "triton")


def test_a_quantile_among_equal_elements_gives_its_gradient_to_the_same_ones():
    def arguments():
        return (torch.randint(3, (20,), device=DEVICE).float().requires_grad_(),)

    oracle.check(oracle.calling(lambda x: x.quantile(0.4), arguments))
