"""Large matrix products do the sums after them, in place or as a bias, and float8 products their scales."""

import oracle
import pytest
import random_sums
import torch
import torch.nn.functional as F
from oracle import DEVICE

import jitcore
from jitcore.ir.trace import Kind, is_view

N = 32  # too many rows for a kernel of ours


def randn(*shape, dtype=torch.float32):
    return (torch.randn(shape, device=DEVICE) / 4).to(dtype)


def matrices(dtype=torch.float32):
    return lambda: (*(randn(N, N, dtype=dtype) for _ in range(3)), randn(N, dtype=dtype))


def launches(traces):
    """Return the library calls of a trace by name, with "kernel" for each of ours."""
    nodes = (node for node in traces[-1].nodes if node.op.kind in (Kind.KERNEL, Kind.LIBRARY))
    working = (node for node in nodes if node.writes or not is_view(node))
    return " ".join("kernel" if node.op.kind is Kind.KERNEL else node.op.name.split(".")[1] for node in working)


def _residual(x, a, b, bias):
    x = x @ a
    x = x + x.tanh() @ b
    return x + x.sin() @ a


def _residual_in_place(x, a, b, bias):
    x = x @ a
    x += x.tanh() @ b
    return x


def _into_an_input(x, a, b, bias):
    x += a @ b
    x.t().sub_(b @ b)


def _into_a_slice(x, a, b, bias):
    x[:20] += a[:20] @ b
    x[:, :8] += a @ b[:, :8]


def _read_in_between(x, a, b, bias):
    product = a @ b
    doubled = x * 2
    x += product
    return doubled


def _operand_is_written(x, a, b, bias):
    product = a @ b
    a.mul_(2)
    x.mul_(3)
    x += product


def _addend_lives_on(x, a, b, bias):
    y = x @ a
    return y + a @ b, y.t() * 2 @ b


def _addend_is_an_operand(x, a, b, bias):
    y = x @ a
    return y + y @ b


def _product_is_returned(x, a, b, bias):
    y, z = x @ a, a @ b
    return y + z, y, z


CASES = {
    "bias": (lambda x, a, b, bias: (x.view(2, -1, N) @ a + bias) @ b, "addmm mm"),
    "bias in place": (lambda x, a, b, bias: (x @ a).add_(bias), "addmm"),
    "computed bias": (lambda x, a, b, bias: x @ a + bias.exp(), "kernel addmm"),
    "bias that fuses": (lambda x, a, b, bias: (x @ a + bias).relu(), "mm kernel"),
    "bias of columns": (lambda x, a, b, bias: x @ a + bias[:, None], "mm kernel"),
    "bias of a transpose": (lambda x, a, b, bias: (x @ a).t() + bias, "mm kernel"),
    "strided bias": (lambda x, a, b, bias: x @ a + b[:, 0], "mm kernel"),
    "sum of products": (lambda x, a, b, bias: x @ a + a @ b - b @ x, "mm addmm_ addmm_"),
    "transposed product": (lambda x, a, b, bias: x @ a + (a @ b).t(), "mm addmm_"),
    "batches": (lambda x, a, b, bias: (x @ a)[None] + a[None] @ b[None], "mm baddbmm_"),
    "addmm": (lambda x, a, b, bias: torch.addmm(x @ a, a, b, beta=0.5, alpha=2), "mm addmm_"),
    "addmm of an input": (lambda x, a, b, bias: torch.addmm(x, a, b), "addmm"),
    "addend is an input": (lambda x, a, b, bias: x + a @ b, "mm kernel"),
    "addend is inlined": (lambda x, a, b, bias: x * 2 + a @ b, "mm kernel"),
    "addend is subtracted": (lambda x, a, b, bias: -(x @ a) * 2 - a @ b, "mm mm kernel"),
    "residual": (_residual, "mm kernel addmm_ kernel addmm_"),
    "residual in place": (_residual_in_place, "mm kernel addmm_"),
    "into an input": (_into_an_input, "addmm_ addmm_"),
    "into a slice": (_into_a_slice, None),
    "read in between": (_read_in_between, "kernel addmm_"),
    "operand is written": (_operand_is_written, "mm kernel"),
    "addend lives on": (_addend_lives_on, "mm mm kernel mm"),
    "addend is an operand": (_addend_is_an_operand, "mm mm kernel"),
    "product is returned": (_product_is_returned, "mm mm kernel"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_product_does_the_sum_after_it_only_where_that_pays(case):
    fn, expected = CASES[case]
    (f,) = oracle.check(oracle.calling(fn, matrices(), 2), "triton", exact_strides=True)
    assert expected in (launches(jitcore.last_traces(f)), None), launches(jitcore.last_traces(f))


def test_bfloat16_is_no_less_accurate_and_float16_overflows_as_in_eager():
    fn = CASES["sum of products"][0]
    f, args = jitcore.jit(fn, executors=["triton"], strict=True), matrices(torch.bfloat16)()
    exact, (_, got) = fn(*(t.double() for t in args)), (f(*args), f(*args))
    ours, eager = (got - exact).norm(), (fn(*args) - exact).norm()
    assert "addmm_" in launches(jitcore.last_traces(f))
    assert ours < eager or (DEVICE == "cuda" and torch.equal(got, fn(*args)))  # cuBLAS may round before it adds

    def make():
        ones = torch.ones(N, N, dtype=torch.float16, device=DEVICE)
        return ones * -60000, ones * 50, ones * 50, None

    oracle.check(oracle.calling(lambda x, a, b, _: x.add_(a @ b), make, 2), "triton")


def test_a_backward_adds_up_the_gradients_of_a_shared_input_in_place():
    def make():
        return [t.requires_grad_() for t in (randn(N, N), randn(N, N), randn(N, N), randn(N, N))]

    def fn(x, *weights):
        q, k, v = (F.linear(x, weight) for weight in weights)
        return q * k * v

    (f,) = oracle.check(oracle.calling(fn, make, 2), "triton")
    assert launches(jitcore.last_backward_traces(f)).count("addmm_") == 2


def test_a_whole_step_accumulates_into_older_gradients():
    def program(jit):
        model = torch.nn.Sequential(torch.nn.Linear(N, 24), torch.nn.Tanh(), torch.nn.Linear(24, N)).to(DEVICE)

        @jit
        def step(x):
            model(x).square().mean().backward()
            return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        for _ in range(4):
            yield step(randn(N, N)), [parameter.grad for parameter in model.parameters()]

    (f,) = oracle.check(program, "triton")
    assert launches(jitcore.last_traces(f)).count("addmm_") == 2


def test_sizes_may_change():
    makers = [lambda n=n: (randn(n, N), randn(N, N), randn(N, N), None) for n in (20, 24, 28, 40)]
    (f,) = oracle.check(oracle.calling(_residual, makers), "triton")
    assert launches(jitcore.last_traces(f)) == CASES["residual"][1] and jitcore.cache_info(f).misses == 2


needs_float8 = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no float8 products"
)


def quantized(x):
    scale = x.abs().amax().float().clamp_min(1e-12) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


@needs_float8
def test_a_float8_product_takes_its_scales_and_its_bias():
    def fn(x, w, first, second, bias):
        one = torch.ones((), device=DEVICE)
        return torch._scaled_mm(x, w.t(), one, one, out_dtype=torch.bfloat16) * first * second * 0.5 + bias

    def make():
        (x, first), (w, second) = quantized(randn(N, N)), quantized(randn(N, N))
        return x, w, first, second, randn(N, dtype=torch.bfloat16)

    f = jitcore.jit(fn, executors=["triton"], strict=True)
    for _ in range(2):
        torch.testing.assert_close(f(*(args := make())), fn(*args), rtol=0.03, atol=0.01, check_stride=True)
    assert launches(jitcore.last_traces(f)) == "kernel _scaled_mm"


@needs_float8
def test_the_casts_around_a_float8_product_fuse_in_both_layouts():
    def fn(x, w):
        (x, first), (w, second) = quantized(x), quantized(w)
        return torch._scaled_mm(x, w.t().contiguous().t(), first, second, out_dtype=torch.float32).relu()

    (f,) = oracle.check(oracle.calling(fn, lambda: (randn(N, 48), randn(48, N)), 2), "triton")
    assert set(launches(jitcore.last_traces(f)).split()) == {"kernel", "_scaled_mm"}


@pytest.mark.long
def test_random_sums_of_products():
    assert sum(map(random_sums.check, range(40))) > 10


@pytest.mark.parametrize("executor", ["triton", "cpp"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a, b, bias: x @ a + bias,
        lambda x, a, b, bias: x @ a + x.sin() @ b,
        lambda x, a, b, bias: x.view(2, -1, N) @ a,
        lambda x, a, b, bias: x[:4].view(2, 2, N) @ (a * 2),
    ],
)
def test_a_result_without_grad_can_be_updated_in_place_with_grad(fn, executor):
    def program(jit):
        frozen = jit(fn)
        for _ in range(3):
            with torch.no_grad():
                out = frozen(*(t.to("cpu" if executor == "cpp" else DEVICE) for t in matrices()()))
            out += (adapter := torch.ones_like(out, requires_grad=True))  # autograd would refuse this for a view
            yield out, torch.autograd.grad(out.square().sum(), adapter)

    oracle.check(program, executor)
