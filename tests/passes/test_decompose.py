"""Ops that move, repeat or look up elements run inside kernels, forward and backward, and give eager's results."""

import math
from contextlib import nullcontext
from dataclasses import replace

import oracle
import pytest
import torch
import torch.nn.functional as F
from processes import in_a_process

from jitcore import KernelWarning, jit, plan
from jitcore.ir import prims
from jitcore.passes.decompose import activations

EXECUTORS = [("triton", oracle.DEVICE), ("cpp", "cpu")]
on_the_cpu = pytest.mark.skipif(oracle.DEVICE == "cuda", reason="a bad index would end the use of the GPU")
LAYOUTS = [torch.contiguous_format, torch.channels_last]


def rotated(x, angles):
    turns = torch.polar(torch.ones_like(angles), angles) * 0.5
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns[None]).flatten(-2).sin()


def spread(i):
    """Return 12 distinct indices below 144."""
    return i.flatten()[:12] + torch.arange(0, 144, 12, device=i.device)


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
    "overlapping windows": lambda x, i: F.avg_pool2d(x, 3, (2, 1)),
    "padded windows": lambda x, i: F.avg_pool2d(x, 3, 1, 1) + F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "partial windows": lambda x, i: (F.avg_pool2d(x, 4, 3, 1, ceil_mode=True), F.avg_pool2d(x, 2, 3)),
    "adaptive pool": lambda x, i: F.adaptive_avg_pool2d(x, (2, 4)),
    "max pool": lambda x, i: F.max_pool2d(x.relu(), 3, 2, 1, return_indices=True),
    "max pool with gaps": lambda x, i: (F.max_pool2d(x[0], 2, 3, ceil_mode=True), F.max_pool2d(x, (1, 3))),
    "padding and cropping": lambda x, i: F.pad(x.sin(), (2, -1, -2, 3), value=0.5),
    "an empty slice": lambda x, i: torch.cat([x[..., :8].sin(), x[..., 8:]], -1),
    "shrinks": lambda x, i: F.softshrink(x, 0.25) * F.hardshrink(x) + F.logsigmoid(x * 9) + x.sigmoid().logit(),
    "shifts": lambda x, i: x.sum() * ((i - 3 << 2) + (i.to(torch.uint8) * 31 >> 4) + (-99 >> i * 11 - 5)),
    "a weighted loss": lambda x, i: F.cross_entropy(x[0, 0], i[0, 0, :, 0], x[1, 0, 0].detach().abs(), ignore_index=3),
    "a loss for each pixel": lambda x, i: (
        F.cross_entropy(x.transpose(1, 3).contiguous(), i[..., 0].mT, reduction="none"),
        F.nll_loss(x.transpose(1, 3).contiguous(), i[..., 1].mT, x[1, 0, 0].detach().abs(), ignore_index=1),
    ),
    "soft margin": lambda x, i: F.soft_margin_loss(x, x.detach().sign()),
    "a few rows": lambda x, i: x.index_fill(-1, i[0, 0, 0] - 8, 3).index_add(3, i[1, 0, 0], x[..., :2], alpha=2),
    "complex rotation": lambda x, i: rotated(x.contiguous(), x.detach()[0, 0, :, :4]),
}
# These need a primitive that only Triton has, or would be slow on a CPU.
FUSED_BY_TRITON = {
    "two indices": lambda x, i: x.contiguous()[:, :, i[0, 0] - 6, i[1, 0, :, :1]],
    "many rows": lambda x, i: x.sin().index_select(2, i.flatten() % 6),
    "a long gather": lambda x, i: x.gather(-1, i.repeat(1, 1, 1, 6)),
    "cumsum": lambda x, i: (x.sin().cumsum(-1) * 2, x.cumsum(1).cumsum(2), (i > 3).cumsum(-2) - 1),
    "index_copy": lambda x, i: x.flatten(1).index_copy(1, spread(i), x.flatten(1)[:, 5:17] * 2),
    "index_put_": lambda x, i: (x * 2).flatten().index_put_((spread(i).view(3, 4) - 144,), x[0, 0, 0, :4]),
    "scatter_ of a number": lambda x, i: (x * 2).flatten(1).scatter_(1, spread(i).expand(len(x), 12), -1.5),
    "histc": lambda x, i: x.sum() * torch.histc(i.float() * 1.5 - 2, 5, 0, 6),
}
# Their backward accumulates at indices.
FUSED_FORWARD = {
    "two indices": lambda x, i: x.contiguous()[:, :, i[0, 0] - 6, i[1, 0, :, :1]],
    "leading indices": lambda x, i: x.contiguous().sin()[i[0, 0] % 2, i[1, 1] % 3 - 3],
    "a larger source": lambda x, i: x.detach().scatter_add(-1, i, x.detach().cos()),
    "bilinear": lambda x, i: F.interpolate(x, size=(11, 5), mode="bilinear"),
    "bilinear to the corners": lambda x, i: F.interpolate(x, size=(12, 16), mode="bilinear", align_corners=True),
    "padding from inside": lambda x, i: F.pad(F.pad(x, (3, 1, 0, 2), "reflect"), (0, 2, 4, 1), "replicate"),
}
EVERY = FUSED | FUSED_FORWARD | FUSED_BY_TRITON
LEFT_TO_TORCH = {
    "indices apart": lambda x, i: x[i[0, 0] % 2, :, :, i[1, 0]],
    "a factor of 3": lambda x, i: F.interpolate(x, scale_factor=3.0),
    "a scale that is rounded": lambda x, i: F.interpolate(x, scale_factor=2.1),
    "dilated windows": lambda x, i: F.max_pool2d(x, 2, dilation=2),
    "windows that differ": lambda x, i: F.adaptive_avg_pool2d(x, 5),
    "a complex result": lambda x, i: torch.polar(x, x),
    "some rows": lambda x, i: x.scatter_add(-1, i[:1], x),
}


def planned(fn, executor, device, layout):
    def arguments():
        x = torch.randn(2, 3, 6, 8, device=device).contiguous(memory_format=layout)
        return x.requires_grad_(), torch.randint(8, (2, 3, 6, 2), device=device)

    (f,) = oracle.check(oracle.calling(fn, arguments, calls=2), executor)
    return plan(f, *arguments())


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", FUSED)
def test_an_op_and_its_backward_are_fused(name, executor, device, layout):
    steps = planned(FUSED[name], executor, device, layout)
    left = {step.name for step in (*steps.forward, *steps.backward) if step.executor != executor}
    # Eager's own kernel gives another gradient for these, and so has to run.
    is_eagers = name in ("padded windows", "partial windows") and (device, layout) == ("cuda", torch.channels_last)
    assert left == ({"aten.avg_pool2d_backward.default"} if is_eagers else set())


@pytest.mark.long
@pytest.mark.skipif(torch.version.cuda is not None, reason="the fake H100 needs the CPU build of torch")
def test_torch_runs_the_backwards_whose_cuda_kernels_give_results_of_their_own():
    in_a_process("cuda_rule_plans", "check()")


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", FUSED_BY_TRITON)
def test_triton_fuses_an_op_and_its_backward(name, layout):
    steps = planned(FUSED_BY_TRITON[name], "triton", oracle.DEVICE, layout)
    assert [step.name for step in (*steps.forward, *steps.backward) if step.executor != "triton"] == []


@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", FUSED_FORWARD)
def test_an_op_is_fused(name, executor, device):
    steps = planned(FUSED_FORWARD[name], executor, device, torch.channels_last)
    assert {step.executor for step in steps.forward} == {executor}


@pytest.mark.long
@pytest.mark.parametrize(("executor", "device"), EXECUTORS)
@pytest.mark.parametrize("name", [name for name in EVERY if "nearest" not in name and "bilinear" not in name])
def test_an_op_follows_sizes_that_change(name, executor, device):
    """`F.interpolate` is left out because it takes no symbolic size."""

    def program(jit):
        f = jit(EVERY[name])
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


def test_max_pool_picks_eagers_element_among_ties_infinities_and_nans():
    def arguments():
        choices = torch.tensor([-math.inf] * 6 + [-0.0, 0.0, 1.0, math.inf, math.nan], device=oracle.DEVICE)
        return (choices[torch.randint(len(choices), (4, 2, 7, 9))].requires_grad_(),)

    for executor in ("triton", "cpp")[: 1 + (oracle.DEVICE == "cpu")]:
        oracle.check(oracle.calling(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), arguments), executor)


def test_max_pool_saves_a_byte_for_each_result():
    x = torch.randn(8, 16, 32, 32, device="meta", requires_grad=True)
    assert plan(jit(lambda x: F.max_pool2d(x * 2, 3, 2, 1), executors=["triton"]), x).saved_bytes == x.numel() // 4


@pytest.mark.parametrize("shape", [(3, 20_001), (2, 700, 40)])
def test_cumsum_carries_its_total_through_a_long_row(shape):
    def fn(x):
        totals = (x > 0).cumsum(1)
        return totals - totals.amax(1, keepdim=True), x.double().cumsum(1)

    (f,) = oracle.check(oracle.calling(fn, lambda: (torch.randn(shape, device=oracle.DEVICE),), calls=2), "triton")
    assert all("carried" in source for source in oracle.kernels(f)[0].values()) and oracle.kernels(f)[0]


def test_a_write_to_a_cache_touches_only_its_rows():
    def step(cache, position, key):
        cache.index_copy_(2, position, key.sin())
        return cache

    cache, key = torch.empty(2, 8, 4096, 64, device="meta"), torch.empty(2, 8, 1, 64, device="meta")
    (only,) = plan(jit(step, executors=["triton"]), cache, torch.empty(1, dtype=torch.long, device="meta"), key).forward
    assert (only.executor, only.bytes_read, only.bytes_written) == ("triton", key.nbytes + 8, key.nbytes)


def test_a_store_at_repeated_indices_reads_first_and_keeps_one_of_the_values():
    def fn(x, index):
        x = x * 2
        x[index] = x[index] + 1
        return x, torch.zeros_like(x).index_put_((index,), index.cumsum(0)[:, None].float())

    f = jit(fn, executors=["triton"], strict=True)
    for _ in range(2):
        x, index = torch.randn(40, 3, device=oracle.DEVICE), torch.randint(30, (900,), device=oracle.DEVICE)
        updated, winners = f(x, index)
    assert torch.equal(updated, fn(x, index)[0])
    assert all(torch.isin(winners[n], index.cumsum(0)[index == n].float()).all() for n in index.unique())
    assert {step.executor for step in plan(f, x, index).forward} == {"triton"}


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_first_launch_may_keep_any_value_at_a_repeated_index_and_no_other(monkeypatch, is_wrong):
    """The reference is made to keep the first value, where the interpreter keeps the last."""

    def put(destination, source, index, dim):
        return destination.scatter_(dim, index.flip(dim), source.flip(dim) + is_wrong * (index.flip(dim) == 19))

    monkeypatch.setitem(prims.OPS, "put_", replace(prims.OPS["put_"], fn=put))
    f = jit(lambda x, index: x.index_copy(0, index, index.cumsum(0).to(x.dtype)), executors=["triton"], strict=True)
    x, index = torch.zeros(21 + is_wrong, device=oracle.DEVICE), torch.tensor([*range(20), 3, 3], device=oracle.DEVICE)
    f(x, index)
    with pytest.warns(KernelWarning, match="1 elements differ") if is_wrong else nullcontext():
        f(x, index)


def test_stores_at_indices_are_torchs_under_deterministic_algorithms():
    f = jit(lambda x, index: x.index_copy(0, index, x[:12] * 2), executors=["triton"])
    x, index = torch.empty(20, device="meta"), torch.empty(12, dtype=torch.long, device="meta")
    torch.use_deterministic_algorithms(True)
    try:
        assert "aten.index_copy.default" in [step.name for step in plan(f, x, index).forward]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("shift", "is_checked"), [(0, False), (2, False), (3, True), (-1, True)])
def test_an_index_that_is_a_range_is_checked_only_if_it_may_be_invalid(shift, is_checked):
    def fn(table):
        return F.embedding(torch.arange(6, device=table.device)[None] + shift, table)

    (step,) = plan(jit(fn, executors=["triton"]), torch.empty(8, 4, device="meta")).forward
    assert ("device_assert" in step.source) == is_checked


@on_the_cpu
@pytest.mark.parametrize("change", [torch.Tensor.add_, lambda index, more: index.scatter(0, index.flip(0), more)])
def test_a_range_that_is_overwritten_is_checked(change):
    def program(jit):
        f = jit(lambda table, more: table[change(torch.arange(12), more)])
        for more in (0, 1, 99):
            yield oracle.raised(lambda: f(torch.randn(16), torch.full((12,), more)))

    oracle.check(program, "triton")


def test_a_constant_from_the_host_is_made_in_the_kernel():
    def fn(x):
        x = x * 2
        x[:, 0] = 3
        return x + torch.tensor(5).to(x.device)

    steps = plan(jit(fn, executors=["triton"]), torch.empty(8, 4, device="meta")).forward
    assert {step.executor for step in steps} == {"triton"}
