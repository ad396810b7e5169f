"""Ops that move, repeat or look up elements run inside kernels, forward and backward, and give eager's results."""

import math

import oracle
import pytest
import torch
import torch.nn.functional as F

from jitcore import jit, plan
from jitcore.passes.decompose import activations

EXECUTORS = [("triton", oracle.DEVICE), ("cpp", "cpu")]
LAYOUTS = [torch.contiguous_format, torch.channels_last]


# Each takes an image of shape [2, 3, 6, 8], and indices below 8 of shape [2, 3, 6, 2].
FUSED = {
    "cat with an empty cache": lambda x, i: torch.cat([x.new_empty(0), x.sin(), x.detach()[:, :, :0]], -2),
    "flip": lambda x, i: x.sin().flip(1, -1) + x.flip(0).flip([]),
    "prelu": lambda x, i: F.prelu(x, x[0, :, 0, 0]) + F.prelu(x.relu(), x[1, 0, 0, :1]),
    "nearest": lambda x, i: F.interpolate(x.sin(), scale_factor=2.0) * 2,
    "nearest to a size": lambda x, i: F.interpolate(x, size=(6, 32), mode="nearest-exact"),
    "nearest in 1-D and 3-D": lambda x, i: (
        F.interpolate(x[0], scale_factor=4),
        F.interpolate(x[None], scale_factor=2),
    ),
    "average pool": lambda x, i: F.avg_pool2d(x.sin(), 2) + 1,
    "average pool with a divisor": lambda x, i: F.avg_pool2d(x[0], (3, 2), divisor_override=5),
    "gather from log-probabilities": lambda x, i: x.log_softmax(-1).gather(-1, i[..., :1]),
    "gather twice": lambda x, i: x.sin().gather(-1, i),
    "scatter_add": lambda x, i: x.scatter_add(3, i, x.cos()[..., :2]),
    "scatter": lambda x, i: x.scatter(-1, (i[..., :1] + torch.arange(2, device=x.device)) % 8, x[..., 1:3] * 2),
}
# Their backward accumulates at indices, or has windows that overlap.
FUSED_FORWARD = {
    "two indices": lambda x, i: x.contiguous()[:, :, i[0, 0] - 6, i[1, 0, :, :1]],
    "leading indices": lambda x, i: x.contiguous().sin()[i[0, 0] % 2, i[1, 1] % 3 - 3],
    "a larger source": lambda x, i: x.detach().scatter_add(-1, i, x.detach().cos()),
    "overlapping windows": lambda x, i: F.avg_pool2d(x, 3, (2, 1)),
}
LEFT_TO_TORCH = {
    "indices apart": lambda x, i: x[i[0, 0] % 2, :, :, i[1, 0]],
    "a factor of 3": lambda x, i: F.interpolate(x, scale_factor=3.0),
    "a scale that is rounded": lambda x, i: F.interpolate(x, scale_factor=2.1),
    "padded windows": lambda x, i: F.avg_pool2d(x, 3, 1, 1),
    "a partial window": lambda x, i: F.avg_pool2d(x, 4, ceil_mode=True),
    "some rows": lambda x, i: x.scatter_add(-1, i[:1], x),
}


def planned(fn, executor, device, layout):
    def arguments():
        x = torch.randn(2, 3, 6, 8, device=device).contiguous(memory_format=layout)
        return x.requires_grad_(), torch.randint(8, (2, 3, 6, 2), device=device)

    (f,) = oracle.check(oracle.calling(fn, arguments, calls=2), executor)
    return plan(f, *arguments())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", FUSED)
def test_an_op_and_its_backward_are_fused(name, executor, device, layout):
    steps = planned(FUSED[name], executor, device, layout)
    assert [step.name for step in (*steps.forward, *steps.backward) if step.executor != executor] == []


@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", FUSED_FORWARD)
def test_an_op_is_fused(name, executor, device):
    steps = planned(FUSED_FORWARD[name], executor, device, torch.channels_last)
    assert {step.executor for step in steps.forward} == {executor}


@pytest.mark.long
@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", [name for name in (*FUSED, *FUSED_FORWARD) if "nearest" not in name])
def test_an_op_follows_sizes_that_change(name, executor, device):
    """`F.interpolate` is left out because it takes no symbolic size."""

    def program(jit):
        f = jit(FUSED.get(name) or FUSED_FORWARD[name])
        for batch, height in ((2, 6), (4, 12), (5, 18), (3, 6)):
            x = torch.randn(batch, 3, height, 8, device=device, requires_grad=True)
            outputs = oracle.tensors_in(f(x, torch.randint(8, (batch, 3, height, 2), device=device)))
            tracked = [out for out in outputs if out.requires_grad]
            torch.autograd.backward(tracked, [torch.randn_like(out) for out in tracked])
            yield outputs, x.grad

    oracle.check(program, executor)


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_an_op_that_no_rule_takes_is_torchs(name):
    fn = LEFT_TO_TORCH[name]
    steps = planned(lambda x, i: fn(x.detach(), i), "triton", oracle.DEVICE, torch.contiguous_format)
    assert "torch" in {step.executor for step in steps.forward}


@pytest.mark.parametrize("bad", [(3, 0), (0, 4), (-4, 0), (1, -5)])
@pytest.mark.parametrize(
    "lookup", [lambda x, i, j: x[i, j], lambda x, i, j: x.scatter(1, torch.stack([i + 1, j], 1), 2)]
)
def test_each_of_several_indices_is_checked(lookup, bad):
    def program(jit):
        f = jit(lookup)
        for last in ((1, 1), (2, 3), bad, (0, 0)):
            i, j = torch.tensor([(0, 1), (1, 0), last]).t().contiguous()
            yield oracle.raised(lambda: f(torch.randn(3, 4), i, j))

    oracle.check(program, "cpp")


def test_hardswishs_backward_is_that_of_cuda(monkeypatch):
    """The CPU runs CUDA's formula for elements outside its vectors, so single elements are the oracle."""
    monkeypatch.setattr(activations, "is_on_cpu", lambda x: False)
    backward = torch.ops.aten.hardswish_backward
    f = jit(lambda grad, x: backward(grad, x), executors=["triton"], strict=True)
    x = torch.tensor([-math.inf, -4, -3, -2.9, -1.5, 0, 2.9, 3, 4, math.inf, math.nan], device=oracle.DEVICE)
    f(x, x)
    grad = torch.randn_like(x)
    torch.testing.assert_close(f(grad, x), torch.stack([*map(backward, grad, x)]), rtol=0, atol=0)
    assert oracle.kernels(f)[0]
