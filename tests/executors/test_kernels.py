"""Generated kernels, on the GPU if there is one and else in Triton's interpreter."""

import runpy
import tempfile
from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from kernel_cases import BINARY, FLOATS, INTEGERS, SPECIAL, UNARY, fused, randn
from oracle import DEVICE
from reproducers import reproduce, script_of

from benchmarks.workloads import WORKLOADS
from jitcore import KernelWarning, cache_info, jit, last_traces, plan
from jitcore.executors.triton import launching, operations, variant


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name):
    workload = WORKLOADS[name]
    (f,) = oracle.check(oracle.calling(workload.fn, lambda: workload.make_inputs(DEVICE, "tiny")), "triton")
    assert any(oracle.kernels(f))


DECOMPOSED = {
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x * 30, y, y[0].detach(), pos_weight=y[0, 0].detach()),
    "smooth l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.7),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none", delta=0.7),
    "glu": lambda x, y: F.glu(x, 1) + F.glu(y, 1),
    "pixels": lambda x, y: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(y, 2)),
    "channels last": lambda x, y: F.pixel_shuffle((x * y).contiguous(memory_format=torch.channels_last), 2),
    "roll": lambda x, y: x.roll((1, -8, 4), (0, -1, 1)) * y,
    "repeat": lambda x, y: x.repeat(2, 1, 3, 1, 1) * y[0, 0],
    "steps": lambda x, y: x[..., 1::3] * y[..., :4:2],
}


@pytest.mark.parametrize("name", DECOMPOSED)
def test_an_op_fuses_in_both_directions(name):
    def arguments():
        return [randn(2, 4, 2, 6, requires_grad=True) for _ in range(2)]

    fused(DECOMPOSED[name], arguments)
    backward = plan(jit(DECOMPOSED[name], executors=["triton"]), *arguments()).backward
    # The gradient of a target is made of other ops.
    assert {step.name for step in backward if step.executor != "triton"} <= {"aten.log_sigmoid_forward.default"}


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(dtype):
    def everything(a, b):
        unary = [getattr(torch, name)(a) for name in UNARY] + [F.silu(a), F.softplus(a), F.elu(a), 1 / -a]
        return unary + [getattr(torch, name)(a, b) for name in BINARY]

    values = torch.tensor(SPECIAL, dtype=dtype, device=DEVICE)
    fused(everything, lambda: (values[torch.randperm(len(SPECIAL)), None], values.clone()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_division_rounds_as_in_eager(dtype):
    values = torch.tensor(SPECIAL, dtype=dtype, device=DEVICE)
    fused(
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")), lambda: (values[:, None], values + 0)
    )


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_divide_as_in_eager(dtype):
    def everything(a, b):
        divided = a // 7, a % 7, a.fmod(3), a.div(5, rounding_mode="trunc")
        return a + b, a * b, -a, ~a, a ^ b, a.abs(), a**2, a > b, a.maximum(b), a.sum(), b.amax(), *divided

    limits = torch.iinfo(dtype)
    edges = torch.tensor(
        [limits.min, limits.min + 1, 0, 1, 100, limits.max - 1, limits.max], dtype=dtype, device=DEVICE
    )
    fused(everything, lambda: (edges[torch.randperm(7), None], edges.clone()))


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool])
def test_casts_are_exactly_eagers(source):
    f = jit(lambda x: [x.to(t).double() for t in (*FLOATS, *INTEGERS, torch.bool)], executors=["triton"], strict=True)
    for _ in range(2):
        x = (torch.rand(300, device=DEVICE, dtype=torch.float64) * 120).to(source)
        torch.testing.assert_close(f(x), f.__wrapped__(x), rtol=0, atol=0)


def test_float64_constants_keep_their_precision():
    f = jit(lambda x: x * 0.1 + 1e-200, executors=["triton"], strict=True)
    for _ in range(2):
        x = randn(5, dtype=torch.float64) * 1e-199
        assert torch.equal(f(x), x * 0.1 + 1e-200)


NORMS = {
    "softmax": lambda x, w: x.softmax(-1),
    "log_softmax": lambda x, w: (x * w).log_softmax(1),
    "layer_norm": lambda x, w: F.layer_norm(x, x.shape[-1:], w, w),
    "rms_norm": lambda x, w: F.rms_norm(x, x.shape[-1:], w),
    "group_norm": lambda x, w: F.group_norm(x.contiguous(), 2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_softmax_and_the_norms_are_one_kernel(name, dtype):
    def arguments():
        tracked = dtype is torch.float32
        return randn(6, 3, 37, dtype=dtype).transpose(0, 1).requires_grad_(tracked), randn(37, dtype=dtype)

    fused(NORMS[name], arguments, forward=1)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_fuses_with_its_activation(training):
    def arguments():
        x = randn(4, 5, 3, 6, dtype=torch.bfloat16).permute(0, 3, 1, 2)
        return x, randn(6), randn(6).abs() + 1, randn(6), randn(6)

    fused(lambda *args: F.batch_norm(*args, training=training).relu(), arguments, forward=1)


def test_views_are_read_in_place():
    def views(x, y):
        return (x.permute(2, 0, 1).reshape(10, 6)[1:9:3].exp() + y.unfold(0, 6, 2)).t().sum(0)

    fused(views, lambda: (randn(3, 4, 5, requires_grad=True), randn(10, requires_grad=True)), forward=1)


def test_an_update_in_place_is_one_kernel():
    def update(weight, mean, grad):
        mean.mul_(0.9).add_(grad, alpha=0.1)
        weight.sub_(mean / (mean.abs() + 1))

    (step,) = fused(update, lambda: (randn(70, 33).t(), randn(33, 70), randn(33, 70)), forward=1)
    assert (step.bytes_read, step.bytes_written) == (3 * 33 * 70 * 4, 2 * 33 * 70 * 4)


def test_offsets_past_two_to_the_31_use_64_bits():
    f = jit(lambda x: x + 1, executors=["triton"])
    for size, wide in ((1 << 20, False), ((1 << 31) + 5, True)):
        assert ("tl.int64" in plan(f, torch.empty(size, device="meta")).forward[0].source) == wide


def test_honest_rounding_never_trips_the_first_launch_check():
    def ill_conditioned(x):
        centred = x - x.mean(1, keepdim=True)
        return centred.sum(1), x.softmax(1).sum(1).floor(), (x.sum(1) / 7).sin(), x.log().exp() == x

    f = jit(ill_conditioned, executors=["triton"], strict=True)
    for _ in range(2):
        f(randn(40, 500).abs() * 1000)
    assert cache_info(f).hits == 1  # and a KernelWarning would have been an error


def break_build(monkeypatch):
    monkeypatch.setitem(operations._FLOAT32, "mul", "{0} ** ** {1}")


def break_values(monkeypatch):
    monkeypatch.setitem(operations._FLOAT32, "mul", "{0} * {1} * 1.001")


def break_the_generator(monkeypatch):
    monkeypatch.delitem(operations._FLOAT32, "mul")


def break_a_later_launch(monkeypatch):
    launch, bind, count = variant.Binary.launch, launching.Loaded.bind, iter(range(100))

    def flaky(run, *arguments):
        # A GPU refuses a launch before it starts, but the interpreter can fail when it has written.
        if (number := next(count)) < 3 or DEVICE == "cpu":
            run(*arguments)
        if number >= 3:
            raise RuntimeError("launch failed")

    if DEVICE == "cuda":  # linked code launches directly there
        monkeypatch.setattr(launching.Loaded, "bind", lambda *arguments: partial(flaky, bind(*arguments)))
    else:
        monkeypatch.setattr(variant.Binary, "launch", lambda *arguments: flaky(launch, *arguments))


def falls_to_torch():
    """Assert eager's results from a kernel that writes an input and reuses a buffer. Returns its one warning."""
    f = jit(lambda x, total: total.add_(x[1:] @ x * 3).sin(), executors=["triton"], strict=True)
    total, expected = torch.zeros(17, 18, device=DEVICE), torch.zeros(17, 18, device=DEVICE)
    with pytest.warns(KernelWarning, match="so torch runs it") as caught:
        for _ in range(5):
            x = randn(18, 18)
            torch.testing.assert_close((f(x, total), total), (f.__wrapped__(x, expected), expected))
    assert any(node.op.description and node.op.description.reuse for node in last_traces(f)[-1].nodes)
    assert len(caught) == 1 and cache_info(f) == (4, 1, 0)
    return caught[0]


@pytest.mark.parametrize(
    ("damage", "error"),
    [(break_build, "SyntaxError"), (break_values, "Tensor-likes are not close"), (break_a_later_launch, "")],
)
def test_a_failing_kernel_falls_to_torch_and_names_a_script(damage, error, monkeypatch):
    damage(monkeypatch)
    printed = reproduce(falls_to_torch())
    assert error in printed and bool(printed) == bool(error), printed  # the last fault is not in the kernel


def test_a_fault_in_the_generator_names_a_script_that_runs_it(monkeypatch):
    break_the_generator(monkeypatch)
    script = script_of(falls_to_torch())
    with pytest.raises(KeyError, match="mul"):
        runpy.run_path(str(script))
    monkeypatch.undo()
    runpy.run_path(str(script))


def test_a_cache_that_cannot_be_written_costs_nothing(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    break_build(monkeypatch)
    assert script_of(falls_to_torch()).exists()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    assert "reproduce" not in str(falls_to_torch().message)


UNIFORM_TABLES = {
    "constant": lambda x, i: torch.ones_like(x)[i] * 2,
    "expanded": lambda x, i: x[:1].expand_as(x).index_select(0, i) * 2,
    "boolean": lambda x, i: torch.ones_like(x, dtype=torch.bool).index_select(0, i),
}


@pytest.mark.parametrize("name", UNIFORM_TABLES)
def test_an_index_is_checked_even_if_all_rows_are_alike(name):
    f, x = jit(UNIFORM_TABLES[name], executors=["triton"], strict=True), randn(4, 3)
    for rows in ([0, 3], [2, 1]):
        assert torch.equal(f(x, i := torch.tensor(rows, device=DEVICE)), UNIFORM_TABLES[name](x, i))
    (step,) = plan(f, x, i).forward
    assert step.executor == "triton" and step.bytes_read >= i.nbytes
    if DEVICE == "cpu":  # on a GPU, eager's error ends the process
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            f(x, torch.tensor([0, 4]))


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, eager's error ends the process")
@pytest.mark.parametrize("ignoring", [torch.zeros_like, lambda t: t**0, lambda t: t.fill_(2), lambda t: t.new_ones(3)])
def test_an_index_is_checked_even_if_its_rows_do_not_matter(ignoring):
    f, x = jit(lambda x, i: ignoring(x[i]) + 1, executors=["triton"], strict=True), randn(4, 3)
    for rows in ([0, 3], [2, 1]):
        assert torch.equal(f(x, torch.tensor(rows)), ignoring(x[rows]) + 1)
    with pytest.raises(IndexError):
        f(x, torch.tensor([0, 4]))


def test_a_kernel_waits_for_a_piece_that_it_never_loads():
    def fn(x):
        y = x.floor()
        return y, torch.cat([y * 2, y.cumsum(0)])[:4] + 1, torch.cat([y, x.sum(0, keepdim=True)])[1:3] * 3

    oracle.check(oracle.calling(fn, lambda: [randn(4, 3)]), "triton")
