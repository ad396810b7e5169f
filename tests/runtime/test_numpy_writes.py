"""A backward that runs a call again notices that NumPy has overwritten an input which eager would not have kept."""

import oracle
import pytest
import torch
import torch.nn.functional as F

import jitcore


def loss(x, weight):
    return (F.dropout(x + 1, 0.25) * weight).sin().sum()


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_a_double_backward_raises_after_a_write(executor):
    f, weight = jitcore.jit(loss, executors=[executor], strict=True), torch.randn(8, requires_grad=True)
    for rows in (4, 4, 5, 6):
        y = f(x := torch.randn(rows, 8), weight)
        x.numpy()[:] = 0
        if rows == 6:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                torch.autograd.grad(y, weight, create_graph=True)


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_an_array_that_is_only_read_changes_nothing(executor):
    def program(jit):
        f, weight = jit(loss), torch.randn(8, requires_grad=True)
        for rows in (4, 4, 5, 6):
            y = f(torch.from_numpy(torch.randn(rows, 8).numpy()), weight)
            (gradient,) = torch.autograd.grad(y, weight, create_graph=True)
            yield gradient, torch.autograd.grad(gradient.square().sum(), weight), torch.rand(1)

    oracle.check(program, executor)
