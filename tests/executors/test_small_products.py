"""The small matrix products of the C++ executor, and the builtin function through which it launches."""

import itertools
import math
import platform
import random
from dataclasses import replace

import oracle
import pytest
import torch
import torch.nn.functional as F

from jitcore import jit, last_backward_traces, last_traces
from jitcore.executors.cpp import calling, products, toolchain
from jitcore.kernel.product import Product, Strides


def marked(trace):
    return [node.op.name.split(".")[1] for node in trace.nodes if isinstance(node.op.description, Product)]


def multiply(left, right, bias=None, tools=None):
    """Return `bias + left @ right` for batches of matrices, and check that nothing around the result is written."""
    (batches, rows, depth), columns = left.shape, right.shape[-1]
    bias_row = None if bias is None else bias.expand(rows, columns).stride(0)
    product = Product(batches, rows, columns, depth, Strides(*left.stride()), Strides(*right.stride()), bias_row)
    memory = torch.full((batches * rows * columns + 128,), 0.5)
    out = memory[64:-64].view(batches, rows, columns)
    products.function(product, tools or toolchain.find())(left, right, out, *([] if bias is None else [bias]))
    assert memory[:64].eq(0.5).all() and memory[-64:].eq(0.5).all()
    return out


def integers(rng, batches, rows, columns):
    """Return matrices whose products are exact, in a random layout, with NaNs in any gaps."""
    transposed, step = rng.random() < 0.5, rng.choice([1, 1, 1, 2])
    height, width = (columns, rows) if transposed else (rows, columns)
    memory = torch.full((batches, height, width * step + 3), math.nan)
    matrix = memory[..., 1 : 1 + width * step : step].copy_(torch.randint(-9, 10, (batches, height, width)))
    matrix = matrix.mT if transposed else matrix
    return matrix[:1, :1].expand(batches, rows, columns) if rng.random() < 0.1 else matrix


@pytest.mark.parametrize("flags", [(), *[("-mno-avx512f",), ("-mno-avx",)] * (platform.machine() == "x86_64")])
def test_every_edge_of_a_tile_in_every_layout(flags):
    rng, tools = random.Random(0), toolchain.find()
    tools = replace(tools, command=(*tools.command, *flags), identity=tools.identity + "".join(flags))
    for rows, depth, columns in itertools.product((1, 7, 8, 15), (1, 5, 16, 37, 512), (1, 3, 8, 16, 31, 32, 47, 80)):
        batches = rng.choice([1, 3])
        left, right = integers(rng, batches, rows, depth), integers(rng, batches, depth, columns)
        bias = rng.choice([None, torch.arange(float(columns)), torch.ones(rows, columns + 2).cumsum(0)[:, 2:]])
        assert torch.equal(multiply(left, right, bias, tools), left @ right + (0 if bias is None else bias))


@pytest.mark.parametrize(("rows", "depth"), [(1, 16), (1, 128), (8, 64), (2, 512), (64, 8)])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_the_error_is_at_most_twice_eagers(rows, depth, draw):
    torch.manual_seed(0)
    for right in (draw(16, depth, 64), draw(16, 64, depth).mT):
        left = draw(16, rows, depth)
        exact, eager = left.double() @ right.double(), torch.stack([*map(torch.mm, left, right)])
        assert (multiply(left, right) - exact).norm() <= 2 * (eager - exact).norm()


def test_infinities_and_nans_stay_in_their_rows_and_columns():
    left, right = torch.rand(1, 9, 20), torch.rand(1, 35, 20).mT
    left[0, 1, 3], left[0, 2, 19], right[0, 5, 34], right[0, 3, 2] = math.inf, math.nan, -math.inf, 0
    torch.testing.assert_close(multiply(left, right), left @ right, equal_nan=True)


def test_small_products_match_eager_forward_and_backward():
    def fn(x, w, b, column):
        y = F.linear(x, w, b)
        return y @ y.mT, torch.addmm(column, x[0], w.t()), torch.addmm(b, x[1], w.t(), alpha=2), x[1, 1:] @ w[2:].t()

    shapes = (2, 5, 6), (7, 6), (7,), (5, 1)
    (f,) = oracle.check(oracle.calling(fn, lambda: [torch.randn(s, requires_grad=True) for s in shapes]), "cpp")
    assert sorted(marked(last_traces(f)[-1])) == ["addmm", "bmm", "mm"] and marked(last_backward_traces(f)[-1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(128, 128), torch.randn(128, 128)),
        lambda: (torch.randn(1, 600), torch.randn(600, 32)),
        lambda: (torch.randn(1024, 64), torch.randn(64, 1)),
        lambda: (torch.randn(3, 0), torch.randn(0, 4)),
        lambda: (torch.randn(3, 4).double(), torch.randn(4, 4).double()),
        lambda: (torch.randn(3, 4), torch.randn(4, 4, dtype=torch.complex64).conj().imag),
    ],
    ids=["large", "deep", "narrow", "empty", "float64", "negative bit"],
)
def test_other_products_are_left_to_torch(make):
    (f,) = oracle.check(oracle.calling(lambda x, w: x @ w, make), "cpp")
    assert not marked(last_traces(f)[-1])


def test_an_operand_whose_layout_was_only_predicted_is_checked():
    @torch.library.custom_op("small_products::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t() if x[0, 0] > 0 else x.clone()

    copy.register_fake(torch.empty_like)
    f = jit(lambda x, w: copy(x) @ w, executors=["cpp"], strict=True)
    for sign in (-1, -1, 1, -1):
        x, w = torch.rand(4, 5) * sign, torch.randn(5, 6)
        torch.testing.assert_close(f(x, w), x @ w, check_stride=True)
    assert marked(last_traces(f)[-1])


def test_without_the_library_torch_multiplies(monkeypatch):
    monkeypatch.setattr(products, "_library", lambda tools: None)
    (f,) = oracle.check(oracle.calling(lambda x: x @ x, lambda: [torch.randn(4, 4)]), "cpp")
    assert not marked(last_traces(f)[-1])


def test_the_profiler_shows_a_small_product():
    f, x = jit(lambda x: x @ x, executors=["cpp"], strict=True), torch.randn(4, 4)
    unprofiled = [f(x), f(x)][1]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(f(x), unprofiled)
    assert [event.name for event in profile.events()].count("aten::mm") == 1 and marked(last_traces(f)[-1])


def test_a_launch_passes_each_kind_of_argument_and_refuses_a_bad_one():
    source = """struct A { long long constant; double* out; long long integer; double real; };
    extern "C" int entry(int threads, A* a) { *a->out = a->constant * a->integer + a->real; return threads; }"""
    tools, out = toolchain.find(), torch.zeros(2, dtype=torch.float64)
    launch = calling.function(
        tools, tools.library(source).entry, calling.TENSOR + calling.INTEGER + calling.REAL, 3, [10]
    )
    assert launch(out, -1, -1.0) == launch(out[1:].data_ptr(), 1 << 40, 2) == 3
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    for arguments in ((None, 1, 1.0), (freed, 1, 1.0), (out.to_sparse(), 1, 1.0), (out, 1)):
        with pytest.raises(RuntimeError, match="a kernel was given"):
            launch(*arguments)
    for arguments in ((out, 1.5, 1.0), (out, 1 << 63, 1.0), (out, 1, "1")):
        with pytest.raises((TypeError, OverflowError)):
            launch(*arguments)
    assert out.tolist() == [-11, (10 << 40) + 2]
