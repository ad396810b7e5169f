"""What is particular to nvFuser: layouts, views, writes, scalars, random numbers and its failures."""

import random

import harness
import kernel_cases
import oracle
import pytest
import torch
import torch.nn.functional as F
from harness import UnderTest, fused, randn
from oracle import DEVICE
from reproducers import reproduce

from benchmarks.workloads import relu_layernorm_dropout
from jitcore import Executor, KernelWarning, cache_info, jit, last_traces, plan
from jitcore.executors.nvfuser import NvFuserExecutor, arithmetic
from jitcore.executors.selection import Selection
from jitcore.executors.triton import operations
from jitcore.ir import prims
from jitcore.options import Options

without_a_gpu = pytest.mark.skipif(DEVICE != "cpu", reason="with a GPU, a launch succeeds and is checked itself")


def definition(fn, *args):
    (step,) = plan(jit(fn, executors=["nvfuser"]), *args).forward
    assert step.executor == "nvfuser" and "def define(fd)" in step.source
    return step.build()


def test_it_is_second_on_cuda_and_absent_elsewhere():
    chain = Selection(Options()).chain
    assert [executor.name for executor in chain(torch.device("cuda", 0))] == ["triton", "nvfuser", "torch"]
    assert [executor.name for executor in chain(torch.device("cpu"))] == ["torch"]
    asked = Selection(Options(executors=("nvfuser", "triton"))).chain(torch.device("cuda", 0))
    assert [executor.name for executor in asked] == ["nvfuser", "triton", "torch"]


def executors_that_ran(f):
    kernels = [node.op.description for node in last_traces(f)[-1].nodes if node.op.description]
    return [f._cache.last.linker.launcher(kernel).executors[0].name for kernel in kernels]


def test_it_takes_what_triton_fails_at_or_another_declines(monkeypatch):
    class Declining(Executor):
        def translate(self, kernel):
            return None

    monkeypatch.setitem(operations._FLOAT32, "sin", "(")
    f = jit(lambda x: x.sin() * 2, executors=[Declining(), "triton", UnderTest()], strict=True)
    with pytest.warns(KernelWarning, match="so nvfuser runs it") as caught:
        for _ in range(3):
            torch.testing.assert_close(f(x := randn(7)), x.sin() * 2)
    assert len(caught) == 1 and executors_that_ran(f) == ["nvfuser"]


def test_what_it_cannot_express_goes_on_without_a_warning():
    f = jit(lambda x: x * 3, executors=[UnderTest(), "triton"], strict=True)
    for _ in range(2):
        x = torch.randint(256, (9,), dtype=torch.uint8, device=DEVICE)
        assert torch.equal(f(x), x * 3)
    assert executors_that_ran(f) == ["triton"]


@pytest.mark.parametrize(
    ("view", "declared"),
    [
        (lambda x: x, "contiguity=[True, True, True], dtype=DataType.Float, is_cpu=False)"),
        (
            lambda x: x.permute(2, 0, 1),
            "[True, True, True], dtype=DataType.Float, is_cpu=False, stride_order=[0, 2, 1]",
        ),
        (lambda x: x[:, :3], "contiguity=[False, True, True]"),
        (lambda x: x[..., ::2], "contiguity=[True, True, False]"),
        (lambda x: x[:1].expand(3, 4, 6), "shape=[3, 4, 6], contiguity=[None, True, True]"),
    ],
)
def test_inputs_carry_their_layouts(view, declared):
    assert declared in repr(definition(torch.sin, view(randn(2, 4, 6))))
    fused(lambda x: (x.sin(), x.sum(1)), lambda: (view(randn(2, 4, 6, requires_grad=True)),))


@without_a_gpu
def test_the_validation_that_these_tests_rely_on_can_fail():
    built = definition(torch.cos, randn(4, 6).t())
    harness.validate(built, [randn(4, 6).t()])
    with pytest.raises(RuntimeError, match="stride mismatch"):
        harness.validate(built, [randn(6, 4)])
    with pytest.raises(RuntimeError):
        harness.validate(built, [randn(4, 7).t()])


def test_every_elementwise_primitive_is_one_of_its_ops():
    from nvfuser_direct import ops

    elementwise = {*prims._EXACT, *prims.TRANSCENDENTAL, *prims.PREDICATES, "where"}
    assert [name for name in elementwise if name not in arithmetic._SPECIAL and not hasattr(ops, name)] == []


@pytest.mark.parametrize("dtype", kernel_cases.FLOATS)
def test_special_values(dtype):
    def everything(a, b):
        unary = [getattr(torch, name)(a) for name in kernel_cases.UNARY] + [1 / a.abs(), a.copysign(-1.0)]
        return unary + [getattr(torch, name)(a, b) for name in kernel_cases.BINARY if name != "hypot"]

    values = torch.tensor(kernel_cases.SPECIAL, dtype=dtype, device=DEVICE)
    fused(everything, lambda: (values[torch.randperm(len(values)), None], values.clone()))


DTYPES = [*kernel_cases.FLOATS, torch.int32, torch.int64, torch.bool]


@pytest.mark.parametrize("source", DTYPES)
def test_casts_are_exactly_eagers(source):
    f = jit(lambda x: [x.to(t).double() for t in DTYPES], executors=[UnderTest()], strict=True)
    for _ in range(2):
        x = (torch.rand(300, device=DEVICE, dtype=torch.float64) * 120).to(source)
        torch.testing.assert_close(f(x), f.__wrapped__(x), rtol=0, atol=0)
    assert executors_that_ran(f) == ["nvfuser"]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_divide_as_in_eager(dtype):
    def everything(a):
        return a // 7, a % 7, a.fmod(3), a.div(5, rounding_mode="trunc"), a / 4, a.abs(), ~a, a.sum(), a.amin()

    fused(everything, lambda: (torch.randint(-99, 99, (40,), dtype=dtype, device=DEVICE),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_constants_are_run_time_scalars_and_keep_their_precision(dtype):
    f = jit(lambda x: x * 0.1234567890123 + 2, executors=[executor := UnderTest()], strict=True)
    for _ in range(2):
        assert torch.equal(f(x := randn(50, dtype=dtype)), x * 0.1234567890123 + 2)
    assert executor.source.count("define_scalar(None") == 1


MOVES = {
    "reshape": lambda x: x.neg().reshape(4, 30) + 1,
    "permute": lambda x: x.neg().permute(1, 0, 2) * 2,
    "slice": lambda x: x.neg()[1:, 1:4, ::2] * 2,
    "index_select": lambda x: x.neg().flatten().unfold(0, 7, 3) * 2,
    "cat": lambda x: torch.cat([x.exp(), x[:, :2], -x[:, 3:]], 1),
    "pad": lambda x: F.pad(x.exp(), (1, 2, 0, 3), value=1.5),
    "take_along_axis": lambda x: x.gather(1, (x > 0).long() * 3).exp(),
    "var_mean": lambda x: torch.var_mean(x, (0, 2)),
    "broadcast_in_dim": lambda x: (x.sum(1, keepdim=True).expand(4, 5, 6).clone(), x - x.amax(0)),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", MOVES)
def test_data_movement(name, transposed):
    def arguments():
        return ((randn(6, 4, 5).permute(1, 2, 0) if transposed else randn(4, 5, 6)).requires_grad_(),)

    assert f"fd.ops.{name}(" in fused(MOVES[name], arguments).source


@pytest.mark.parametrize("seed", range(40))
def test_any_view_of_an_intermediate(seed):
    draw = random.Random(seed)
    shape = [draw.choice((1, 2, 3, 4)) for _ in range(draw.randrange(4))]
    strides = [draw.choice((0, 1, 2, 3, 4, 6, 12, 24)) for _ in shape]
    room = 360 - sum((size - 1) * stride for size, stride in zip(shape, strides))
    offset = draw.randrange(room) // draw.choice((1, 12)) if seed % 2 else 0
    fused(lambda x: x.neg().as_strided(shape, strides, offset) * 2, lambda: (randn(5, 1, 6, 12).permute(3, 0, 1, 2),))


OF_A_BROADCAST = {
    "repeat": lambda x: torch.cat([x, x]),
    "cat along it": lambda x: torch.cat([x, -x[:1], x]),
    "cat across it": lambda x: torch.cat([x, -x], 1),
    "pad": lambda x: F.pad(x, (0, 0, 1, 0, 2, 1)),
    "slice": lambda x: x.neg()[1:, :2],
    "reshape": lambda x: x.neg().reshape(6, 6),
    "gather": lambda x: x.gather(0, (x > 0).long()),
    "lookup": lambda x: x[:, (x[0, 0] > 0).long()],
    "reduce": lambda x: x.amax(0) + x.sum((0, 1)),
    "variance": lambda x: x.var(0) + x.var((0, 1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OF_A_BROADCAST)
def test_moving_a_broadcast(name, dtype):
    fn = OF_A_BROADCAST[name]
    fused(lambda x: (fn(x.sin().expand(3, 3, 4)) * 2, fn(x.expand(3, 3, 4)) * 2), lambda: (randn(3, 4, dtype=dtype),))


def test_lookups_wrap_and_check_their_indices():
    table = randn(3, 9, 4)
    assert (
        "index_select"
        in fused(lambda i: table[:, i] * 2, lambda: (torch.randint(-9, 9, (2, 5), device=DEVICE),)).source
    )
    if DEVICE == "cpu":  # on a GPU a bad index ends the process, as it does in eager
        f = jit(lambda i: table[:, i] * 2, executors=[UnderTest()], strict=True)
        f(torch.tensor([1, 2])), f(torch.tensor([3, -9]))
        with pytest.raises(IndexError):
            f(torch.tensor([3, 9]))


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def keep_and_update(x, y):
    kept = x.clone()
    x.add_(y)
    return kept


WRITES = {
    "update": (lambda x, y: x.mul_(0.9).add_(y).sin(), True),
    "slice": (lambda x, y: x[1:3].add_(y[:2]) * 2, True),
    "two slices": (lambda x, y: (x[:, :3].add_(y[:, 3:]), x[:, 3:].mul_(y[:, 3:])), False),
    "fill": (lambda x, y: x.fill_(2.5), True),
    "broadcast": (lambda x, y: x.copy_(y[0] * 2), False),
    "swap": (swap, None),
    "keep and update": (keep_and_update, False),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes(name):
    fn, in_place = WRITES[name]
    source = fused(fn, lambda: (randn(6, 4).t(), randn(4, 6)), calls=3).source
    assert in_place in (None, "fd.add_output(fd.ops.set(" in source and ".copy_(results" not in source), source


def test_a_copy_has_memory_of_its_own():
    fused(lambda x: (x.clone(), x.t().clone(), x[0].expand(3, 6).clone(), x.clone()), lambda: (randn(4, 6),))


def test_fast_random_draws_tritons_numbers():
    x = randn(7, 50, requires_grad=True)
    seen = []
    for executor in (UnderTest(), "triton"):
        f = jit(lambda x: F.dropout(x, 0.25).sin(), executors=[executor], fast_random=True, strict=True)
        f(x)
        torch.manual_seed(1)
        seen.append((out := f(x), *torch.autograd.grad(out, x, torch.ones_like(x))))
        assert executors_that_ran(f) == [getattr(executor, "name", executor)]
    torch.testing.assert_close(*seen)
    assert torch.equal(out == 0, seen[0][1] == 0) and 0.15 < (out == 0).float().mean() < 0.35


@pytest.mark.filterwarnings("default::jitcore.KernelWarning" if DEVICE == "cuda" else "error::jitcore.KernelWarning")
def test_the_backward_that_is_known_to_trip_an_internal_assert():
    def program(jit):
        f = jit(relu_layernorm_dropout)
        for _ in range(3):
            args = [randn(*shape, requires_grad=True) for shape in ((2, 24000), (24000,), (24000,))]
            yield torch.autograd.grad(f(*args).sum(), args)  # a cotangent of stride 0

    oracle.check(program, executor := UnderTest())
    assert "sizes=[2, 24000], strides=[0, 0]" in executor.source


def fails_once(executor, mentions):
    """Assert eager's results with one warning, and return what the script that it names ends with."""
    f = jit(lambda x, total: total.add_(x * 3).sin(), executors=[executor], strict=True)
    total, expected = torch.zeros(5, device=DEVICE), torch.zeros(5, device=DEVICE)
    with pytest.warns(KernelWarning, match="nvfuser kernel .* so torch runs it") as caught:
        for _ in range(4):
            x = randn(5)
            torch.testing.assert_close((f(x, total), total), (expected.add_(x * 3).sin(), expected))
    assert len(caught) == 1 and mentions in str(caught[0].message) and cache_info(f) == (3, 1, 0)
    return reproduce(caught[0])


def test_a_definition_that_the_library_rejects(monkeypatch, capfd):
    def bad_permute(fd, x):
        return fd.call("permute", x, [3], dtype=x.dtype, shape=x.shape)

    monkeypatch.setitem(arithmetic._SPECIAL, "sin", bad_permute)
    assert "RuntimeError" in fails_once(UnderTest(), "RuntimeError") and not capfd.readouterr().out


@without_a_gpu
def test_a_launch_that_the_library_rejects():
    class OnTheHost(NvFuserExecutor):
        def obstacle(self, device, *, planning):
            return None

    assert "found: cpu" in fails_once(OnTheHost(), "found: cpu")


def test_a_later_launch_that_fails_after_it_has_written(monkeypatch):
    execute, count = harness.Checked.execute, iter(range(100))

    def flaky(self, arguments):
        results = execute(self, arguments)
        if next(count) == 3:
            raise RuntimeError("the second segment failed")
        return results

    monkeypatch.setattr(harness.Checked, "execute", flaky)
    fails_once(UnderTest(), "the second segment failed")


def test_each_size_gets_a_definition_from_one_recording():
    def fn(x, w):
        return F.layer_norm(torch.cat([x[1:], x * len(x)]), (6,), w).t().softmax(1)

    calls = [lambda n=n: (randn(n, 6, requires_grad=True), randn(6, requires_grad=True)) for n in (3, 4, 5, 9, 5)]
    (f,) = oracle.check(oracle.calling(fn, calls), executor := UnderTest())
    assert cache_info(f).misses == 2 and not executor.declined
    assert "sizes=[5, 6]" in executor.source and "sizes=[9, 6]" in executor.source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_numbers_that_change_are_run_time_scalars(dtype):
    def update(p, counts, inputs, step):
        filled = torch.full_like(p, inputs) + F.pad(p[1:], (1, 0), value=inputs)
        return p.add_(filled * step, alpha=-inputs * 0.5**step / len(p)), counts + step

    def make(size, step):
        return randn(size, dtype=dtype), torch.arange(size, device=DEVICE), 1 / step, step

    def translations(steps):
        calls = [lambda n=n, step=step: make(n, step) for n, step in ((3, 2), (4, 3), *((5, s) for s in steps))]
        (f,) = oracle.check(oracle.calling(update, calls), executor := UnderTest())
        assert cache_info(f).misses == 2 and not executor.declined and "define_scalar(None" in executor.source
        return len(executor.accepted)

    assert translations([4]) == translations(range(4, 9))


@without_a_gpu
def test_the_script_of_a_failure_has_the_sizes_and_numbers_of_its_launch():
    class OnTheHost(NvFuserExecutor):
        def obstacle(self, device, *, planning):
            return None

    f = jit(lambda x, c: (x * c).sin(), executors=[OnTheHost()], strict=True)
    with pytest.warns(KernelWarning) as caught:
        for n in (3, 4, 5, 6):
            torch.testing.assert_close(f(x := randn(n), n / 7), (x * (n / 7)).sin())
    assert len(caught) == 1 and "found: cpu" in reproduce(caught[0])
