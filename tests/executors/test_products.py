"""Matrix products with few rows, as kernels of Triton and of C++."""

import itertools
import re

import oracle
import pytest
import random_products
import torch
import torch.nn.functional as F
from kernel_cases import randn
from oracle import DEVICE
from processes import in_a_process
from random_products import operands, program

import jitcore
from jitcore import KernelWarning, jit, plan
from jitcore.executors.triton import products, tuning
from jitcore.kernel import machines

EXECUTORS = ["triton", "cpp"]


def launches(fn, make_args, executor="triton"):
    """Check against eager, and return the steps of the forward."""
    (f,) = oracle.check(oracle.calling(fn, make_args, calls=2), executor)
    with torch.no_grad():
        return plan(f, *make_args()).forward


def long_cache(tensors):
    """Return a cache that is stored to at its indices. A short one is rewritten whole, in a launch of its own."""
    return tensors["cache"].repeat(1, 1, 1024, 1)


def device_of(executor):
    return "cpu" if executor == "cpp" else DEVICE


@pytest.mark.parametrize(
    ("prologue", "weights", "epilogue", "rows", "executor"),
    [
        ("rms norm", "plain", "cached", 1, "triton"),
        ("layer norm", "by columns", "residual", 1, "triton"),
        ("rms norm", "int8", "gated", 4, "triton"),
        ("largest", "int4", "rotated pairs", 1, "triton"),
        ("none", "int2", "halves", 16, "triton"),
        ("rms norm", "looked up", "in place", 3, "triton"),
        ("rms norm", "int4", "rotated halves", 5, "cpp"),
        ("layer norm", "int8 by columns", "both", 1, "cpp"),
    ],
)
def test_a_product_is_one_launch_with_what_is_around_it(prologue, weights, epilogue, rows, executor):
    def arguments():
        x, tensors, sets = operands(rows, 64, 24, torch.bfloat16 if rows % 4 else torch.float32, device_of(executor))
        return x, tensors | {"cache": long_cache(tensors)}, sets

    fn = program(prologue, weights, epilogue, has_bias=True)
    if (weights, epilogue) == ("looked up", "in place") and DEVICE == "cpu":  # there torch looks up before a write
        fn = program(prologue, "plain", epilogue)
    steps = launches(fn, arguments, executor)
    # The same goes for a store at indices.
    expected = ["aten.index_copy_.default"] if epilogue == "cached" and DEVICE == "cpu" else []
    assert [step.name for step in steps if step.executor != executor] == expected
    assert len(steps) == 1 + len(expected)


def test_on_a_gpu_a_product_writes_to_its_cache():
    x, tensors, sets = operands(1, 64, 24, torch.bfloat16, "meta")
    f = jit(program("rms norm", "plain", "cached", has_bias=True), executors=["triton"])
    assert [step.executor for step in plan(f, x, tensors | {"cache": long_cache(tensors)}, sets).forward] == ["triton"]


@pytest.mark.parametrize("epilogue", ["rotated halves", "rotated pairs", "both", "broadcast", "softmax", "rolled"])
def test_each_weight_is_read_once(epilogue):
    x, tensors, sets = operands(1, 256, 64, torch.float32, "meta")
    steps = plan(jit(program("rms norm", "plain", epilogue), executors=["triton"]), x, tensors, sets).forward
    (source,) = (
        step.source
        for step in steps
        if "tl.fma" in step.source and "256" in step.source and step.bytes_read > 4 * 256 * 64
    )
    unrolled = 2 if "rotated" in epilogue else 1
    assert sum(step.bytes_read for step in steps) < 1.1 * 4 * 256 * 64
    assert len(re.findall(r"(total\d+) = tl.fma\(.*\1\)", source)) == unrolled


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 90))])
def test_random_products(seed):
    random_products.check(seed)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_batches_vectors_and_gradients(executor):
    def fn(x, experts, chosen, vector):
        mixed = torch.baddbmm(x[:, :, :1], x, experts[chosen].float().transpose(1, 2))
        return mixed.tanh(), torch.mv(experts[0].float(), vector)

    def arguments():
        device = device_of(executor)
        x, vector = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 2, 10), (10,)))
        return (
            x,
            torch.randint(-9, 9, (5, 7, 10), device=device).to(torch.int8),
            torch.randint(5, (3,), device=device),
            vector,
        )

    assert {step.executor for step in launches(fn, arguments, executor)} == {executor}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("rows", [1, 3])
def test_infinities_reach_only_their_own_rows_and_columns(executor, rows):
    def arguments():
        x, w = (torch.randn(count, 21, device=device_of(executor)) for count in (rows, 19))
        w[4, 20], w[7, 0], x[1:2, 3] = torch.inf, torch.nan, -torch.inf
        return x, w

    # The reciprocal of a lane past the end may be infinite, and must not reach the sum.
    assert len(launches(lambda x, w: F.linear(x.reciprocal().clamp(-2, 2) + x, w * 2), arguments, executor)) == 1


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_operand_that_is_overwritten_is_read_first(executor):
    def fn(x, w):
        x += F.linear(x * 2, w * 0.25)
        w.copy_(F.linear(x, w * 0.25)[:1])
        return x.mul_(F.linear(x, w * 0.25))

    launches(fn, lambda: tuple(torch.randn(count, 40, device=device_of(executor)) / 4 for count in (2, 40)), executor)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_bad_index_of_a_weight_raises(executor):
    f = jit(lambda x, w, i: F.linear(x, w[i])[:, :1] + 1, executors=[executor], strict=True)
    x, w = torch.randn(1, 8), torch.randn(4, 8)
    for _ in range(2):
        torch.testing.assert_close(f(x, w, torch.tensor([1, 2])), f.__wrapped__(x, w, torch.tensor([1, 2])))
    with pytest.raises(IndexError):
        f(x, w, torch.tensor([1, 4]))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("rows", "dtype"), [*itertools.product([1, 4], [torch.float32, torch.bfloat16])])
def test_a_long_sum_is_as_accurate_as_eagers(executor, rows, dtype):
    f = jit(lambda x, w: F.linear(x, w.to(x.dtype)), executors=[executor], strict=True)
    for _ in range(2):
        x = (torch.rand(rows, 4096, device=device_of(executor)) + 0.5).to(dtype)
        w = torch.randint(-50, 128, (16, 4096), dtype=torch.int8, device=x.device)
        exact, ours, eagers = F.linear(x.double(), w.double()), f(x, w), f.__wrapped__(x, w)
    unit = torch.finfo(dtype).eps * exact.abs().max()
    assert (ours - exact).abs().max() <= max(2 * (eagers - exact).abs().max(), unit)


def test_an_outer_product_is_elementwise():
    def fn(bias, column, row):
        return torch.addmm(bias, column, row).cos(), torch.bmm(column[None], row[None])

    (step,) = launches(fn, lambda: (randn(5), randn(40, 1), randn(1, 5)))
    assert step.executor == "triton"


@pytest.mark.parametrize("add", [torch.add, torch.Tensor.add_])
def test_the_launches_of_a_layer_do_not_depend_on_the_layers_before_it(add):
    def model(x, gain, layers):
        for up, gate, down in layers:
            h = random_products.rms_norm(x, gain)
            x = add(x, F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down))
        return x

    layers = [torch.empty(3, 64, 64, device="meta").unbind() for _ in range(12)]
    steps = plan(jit(model, executors=["triton"]), torch.empty(2, 64, device="meta"), layers[0][0][0], layers).forward
    assert len(steps) == 2 * len(layers)


def test_other_products_stay_with_the_library():
    def library_calls(*args, **options):
        return [
            s.name for s in plan(jit(torch.mm, executors=["triton"], **options), *args).forward if s.executor == "torch"
        ]

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    assert not library_calls(empty(16, 64), empty(64, 8))
    assert library_calls(empty(17, 64), empty(64, 8))
    assert library_calls(empty(2, 1 << 15), empty(1 << 15, 4))  # it would run on one processor
    assert library_calls(empty(2, 64, dtype=torch.float64), empty(64, 8, dtype=torch.float64))
    assert library_calls(empty(4, 64), empty(64, 8), dynamic=True)


def test_the_first_launch_notices_a_lost_term(monkeypatch):
    block = products.ProductEmitter._block

    def without_the_last_run(self, scalar, *rest):
        return f"tl.where(r < {self.subkernel.r.size - 1}, {block(self, scalar, *rest)}, 0.0)"

    monkeypatch.setattr(products.ProductEmitter, "_block", without_the_last_run)
    f, x, w = jit(F.linear, executors=["triton"]), randn(1, 1024).bfloat16(), randn(32, 1024).bfloat16()
    with pytest.warns(KernelWarning, match="Mismatch"):
        results = [f(x, w) for _ in range(2)]
    torch.testing.assert_close(results[1], F.linear(x, w))


@pytest.mark.parametrize("library_is_faster", [False, True])
def test_the_library_is_timed_once_against_the_kernel(monkeypatch, tmp_path, library_is_faster):
    timed = []

    def time(run, restore):
        restore()
        timed.append(run())
        return 2.0 if len(timed) == 1 else 1.0 if library_is_faster else 3.0

    def layer(x, w, total, factor):
        return total.add_(F.linear(random_products.rms_norm(x, factor), w.float(), total[0] * 2).relu())

    def arguments(factor):
        return lambda: (randn(2, 32), torch.randint(-3, 3, (8, 32), device=DEVICE).to(torch.int8), randn(2, 8), factor)

    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "has_timer", lambda _: True)
    monkeypatch.setattr(tuning, "_time", time)
    for _ in range(2):
        (f,) = oracle.check(oracle.calling(layer, [*map(arguments, (0.5, 0.25, 0.3, 0.7, 0.9))]), "triton")
        assert ("library was faster" in jitcore.explain(f)) == library_is_faster
    assert len(timed) == 2 and "number0" in "".join(oracle.kernels(f)[0].values())


def build_products(capability):
    from benchmarks import instructions

    cases = [
        ("rms norm", "plain", "rotated halves"),
        ("rms norm", "int4", "gated"),
        ("layer norm", "int8 by columns", "residual"),
    ]
    for parts, rows, dtype in itertools.product(cases, (1, 4, 16), (torch.bfloat16, torch.float32)):
        x, tensors, sets = operands(rows, 4096, 4096, dtype, "meta", head=128)
        (step,) = plan(jit(program(*parts), executors=["triton"]), x, tensors, sets).forward
        kernel = step.build(capability)
        assert ("mma" in kernel.asm["ptx"]) == (rows > 1 and dtype is torch.bfloat16), (parts, rows, dtype)
        assert not instructions.spills(kernel.kernel) and kernel.metadata.shared <= 99 << 10, (parts, rows, dtype)


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
def test_products_build_without_spills_and_use_tensor_cores_for_several_rows(capability):
    in_a_process(__name__, f"build_products({capability})")


def build_for_little_shared_memory():
    def linear(x, w):
        return F.linear(x.bfloat16(), w.bfloat16())

    programs = (
        lambda x, w: F.silu(linear(x, w[0])) * linear(x, w[1]),
        lambda x, w: linear(x, w[0] + w[1] * w[2]),
        lambda x, w: linear(x, w[0]) * linear(x, w[1]) + linear(x, w[2]) * linear(x, w[3]),
    )
    x, weights = torch.empty(16, 4096, device="meta"), [torch.empty(16384, 4096, device="meta") for _ in range(4)]
    for fn, gpu in itertools.product(programs, ("L4", "A100")):
        (step,) = plan(jit(fn, executors=["triton"]), x, weights, device=gpu).forward
        assert step.build().metadata.shared < machines.named(gpu).shared - (1 << 10), gpu


@pytest.mark.long
def test_wide_weights_fit_in_shared_memory():
    in_a_process(__name__, "build_for_little_shared_memory()")
