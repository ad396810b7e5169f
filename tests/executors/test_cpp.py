"""The C++ executor."""

import copy
import math
import os
import subprocess
import sys

import oracle
import pytest
import torch
import torch.nn.functional as F
from kernel_cases import BINARY, FLOATS, INTEGERS, SPECIAL, UNARY
from reproducers import script_of

from benchmarks.workloads import WORKLOADS
from jitcore import KernelWarning, cache_info, jit, last_traces, plan
from jitcore.executors.cpp import memory, operations, simd, strips, toolchain


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def fused(fn, make_args, calls=2):
    (f,) = oracle.check(oracle.calling(fn, make_args, calls), "cpp")
    assert (sources := [*oracle.kernels(f)[0].values()]) and all(
        'extern "C" int fused_' in source for source in sources
    )
    return f


@pytest.mark.long
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name):
    fused(WORKLOADS[name].fn, lambda: WORKLOADS[name].make_inputs("cpu", "tiny"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(dtype):
    def everything(a, b):
        reduced = [(a * b).amax(1), (a * b).amin(0), (a + b).sum(1), (a * b).argmax(1), (a + b).softmax(1)]
        return [getattr(torch, n)(a) for n in UNARY], [getattr(torch, n)(a, b) for n in BINARY], reduced

    values = torch.tensor(SPECIAL, dtype=dtype)
    fused(everything, lambda: (values[torch.randperm(len(SPECIAL)), None], values.clone()))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_divide_as_in_eager(dtype):
    def arithmetic(a, b):
        shared = a + b, a * b, a - b, -a, a.abs(), ~a, a // 3, a % 7, a.maximum(b), a ^ b, (a * b).sum(1), a > b
        return *shared, *(a.to(other) for other in (*FLOATS, *INTEGERS, torch.bool))

    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, limits.max, limits.max - 1, limits.min + 1, 0, 1, 100], dtype=dtype)
    fused(arithmetic, lambda: (values[torch.randperm(7), None], values.clone()))


def test_the_exponential_is_as_exact_as_stated():
    x = torch.cat([torch.linspace(-110, 95, 1 << 20), torch.randn(1 << 16), torch.tensor([-math.inf, math.inf])])
    f = jit(torch.exp, executors=["cpp"], strict=True)
    got, exact = [f(x), f(x)][1], x.double().exp()
    spacing = torch.nextafter(exact.float(), torch.tensor(math.inf)).double() - exact.float().double()
    assert torch.equal(got.isinf(), exact.float().isinf())
    assert ((got - exact).abs() / spacing)[got.isfinite()].max() <= 1.5


LARGE = {
    "elements": (lambda x, b: F.gelu(x + b), [(67, 9001), (9001,)]),
    "tiles": (lambda x, y: (x * y.t()).tanh(), [(131, 517), (517, 131)]),
    "rows": (lambda x: x.softmax(-1), [(37, 5003)]),
    "runs of a row": (lambda x, w: F.group_norm(x, 2, w), [(3, 6, 50, 47), (6,)]),
    "columns": (lambda x: (x - x.mean(0)) / x.amax(0), [(7, 9001)]),
    "groups": (lambda x, w, b: F.layer_norm(x, (300,), w, b), [(1024, 300), (300,), (300,)]),
    "short rows": (lambda x: x.softmax(-1), [(4001, 10)]),
    "half vectors": (lambda x: x.softmax(-1), [(1501, 28)]),
    "pairs": (lambda x: torch.stack([x[:, 1::2].sin(), -x[:, ::2]], -1), [(67, 1002)]),
    "wrapping": (lambda x, y: F.pad(torch.cat([x.roll(3, 1), y * 2], 1), (2, 5, 1, 1)), [(67, 701), (67, 90)]),
    "subkernels": (lambda x, y: (x.sin(), y.sum(1)), [(40001,), (300, 301)]),
}


@pytest.mark.parametrize("past_cache", [False, True])
@pytest.mark.parametrize("name", LARGE)
def test_each_kind_of_loop_on_two_threads_with_ragged_edges(name, past_cache, monkeypatch):
    if past_cache:
        monkeypatch.setattr(strips, "_PAST_CACHE", 0)
        monkeypatch.setattr(simd, "_WORTH_COPIES", 0)
    fn, shapes = LARGE[name]
    f = fused(fn, lambda: [torch.randn(shape, requires_grad=True) for shape in shapes])
    assert "omp parallel" in "".join(last_traces(f)[-1].kernels.values())
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    on_two = f(*args)
    torch.set_num_threads(1)
    torch.testing.assert_close(f(*args), on_two, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float16, torch.float64, torch.bool])
def test_streaming_and_whole_row_conditions_for_each_width_of_element(dtype, monkeypatch):
    monkeypatch.setattr(strips, "_PAST_CACHE", 0)
    f = fused(
        lambda x, hidden: x.masked_fill(hidden, 0.1 if dtype.is_floating_point else 1),
        lambda: [(torch.rand(9, 1001) * 2).floor().to(dtype), torch.rand(9, 1) < 0.5],
    )
    assert "stream(&" in "".join(last_traces(f)[-1].kernels.values())


def test_one_library_serves_all_sizes():
    calls = [
        lambda s=s: [torch.randn(s, requires_grad=True), 1 / s[0]] for s in ((3, 4), (5, 6), (300, 301), (2, 5000))
    ]
    f = fused(lambda x, scale: (x * scale).softmax(-1).t().contiguous() + x.sum(0)[:, None], calls)
    assert cache_info(f).misses == 2


def test_a_long_sum_does_not_drift():
    x = torch.full((3, 1 << 20), 0.1)
    f = jit(lambda x: (x.sum(1), x.t().contiguous().sum(0)), executors=["cpp"], strict=True)
    for total in [f(x), f(x)][1]:
        torch.testing.assert_close(total, x.double().sum(1).float(), rtol=2e-6, atol=0)


def test_a_bad_index_is_eagers_error():
    f, table = jit(lambda t, i: F.embedding(i, t) * 2, executors=["cpp"], strict=True), torch.randn(5, 8)
    for _ in range(2):
        f(table, torch.tensor([1, 4]))
    with pytest.raises(IndexError):
        f(table, torch.tensor([1, 1 << 40]))


def test_fast_random_draws_what_the_other_executors_draw():
    f = jit(lambda x: F.dropout(x, 0.25), executors=["cpp"], strict=True, fast_random=True)
    x = torch.ones(300, 301, requires_grad=True)
    out = [f(x), f(x)][1]  # its first launch is compared with torch's Philox
    assert abs((out == 0).float().mean() - 0.25) < 0.01 and torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert [step.executor for step in plan(f, x).forward] == ["cpp"]


def test_without_a_compiler_there_is_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    f, x = jit(lambda x: x.sin() + 1, executors=["cpp"], strict=True), torch.randn(4)
    with pytest.warns(KernelWarning, match="no C\\+\\+ compiler 'no-such-compiler'") as caught:
        for size in (4, 4, 3, 2):
            assert torch.equal(f(x[:size]), x[:size].sin() + 1)
    assert len(caught) == 1


def test_a_kernel_that_does_not_build_leaves_a_script(monkeypatch):
    monkeypatch.setitem(operations._TABLES["float"], "sin", "undeclared({0})")
    f, x = jit(lambda x: x.sin() + 1, executors=["cpp"], strict=True), torch.randn(4)
    f(x)
    with pytest.warns(KernelWarning, match="undeclared") as caught:
        assert torch.equal(f(x), x.sin() + 1)
    done = subprocess.run([sys.executable, script_of(caught[0])], capture_output=True, text=True)
    assert done.returncode and "undeclared" in done.stderr and "CalledProcessError" in done.stderr


def test_a_damaged_or_unwritable_cache_only_costs_time(monkeypatch, tmp_path):
    def answer(folder):
        monkeypatch.setenv("JITCORE_CACHE_DIR", str(folder))
        return toolchain.find().library('extern "C" int answer() { return 42; }').answer()

    assert answer(tmp_path) == 42
    (file,) = (tmp_path / "cpp").iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:2000])
    assert answer(tmp_path) == 42 and len(file.read_bytes()) == len(whole) and answer(os.devnull) == 42
    monkeypatch.setattr(toolchain, "_run", None)  # it is not built again
    assert answer(tmp_path) == 42


def test_the_least_recently_used_libraries_make_room(monkeypatch, tmp_path):
    def use(number):
        return toolchain.find().library(f'extern "C" int answer() {{ return {number}; }}').answer()

    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    assert (use(1), use(2)) == (1, 2)
    for file in (files := [*(tmp_path / "cpp").iterdir()]):
        os.utime(file, (0, 0))
    use(1)
    monkeypatch.setattr(toolchain, "_CACHE_BYTES", max(file.stat().st_size for file in files))
    toolchain._make_room.cache_clear()  # as in a new process
    assert use(3) == 3 and sum(file.exists() for file in files) == 1
    monkeypatch.setattr(toolchain, "_run", None)
    assert use(1) == 1


def large_results():
    f = jit(lambda x, w: (x * 2, x @ w), executors=["cpp"], strict=True)
    x, w = torch.randn(1100, 1024), torch.randn(1024, 1024)
    f(x, w)
    return lambda scale: zip(f(x * scale, w), (x * scale * 2, x * scale @ w))


def test_large_results_reuse_memory_that_nothing_holds():
    call = large_results()
    held = [(got[5:].numpy(), want[5:]) for got, want in call(1)]
    addresses = [sorted(got.data_ptr() for got, _ in [*call(scale)]) for scale in (2, 3)]
    assert memory._allocator() and addresses[0] == addresses[1]
    assert all(torch.equal(torch.from_numpy(array), want) for array, want in held)


def test_large_results_are_ordinary_tensors():
    for got, want in large_results()(2):
        assert got._version == 0 and got._base is None and got.stride() == want.stride()
        assert got.untyped_storage().nbytes() == want.untyped_storage().nbytes() and got.data_ptr() % 64 == 0
        assert torch.equal(copy.deepcopy(got), want) and torch.equal(got.resize_(1200, 1024)[:1100], want)
        got.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            got.untyped_storage().resize_(1 << 60)


def test_large_results_need_no_allocator_of_ours(monkeypatch):
    monkeypatch.setattr(memory, "_allocator", lambda: None)
    assert all(torch.equal(got, want) for got, want in large_results()(2))


def test_large_products_are_differentiated():
    shapes = (2, 1100, 8), (1024, 8), (1024,)
    f = fused(
        lambda x, w, b: (F.linear(x, w, b) + 1, x @ x.mT), lambda: [torch.randn(s, requires_grad=True) for s in shapes]
    )
    assert "pooled_addmm(" in str(last_traces(f)[-1]) and "pooled_bmm(" in str(last_traces(f)[-1])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float32, torch.float64])
@pytest.mark.parametrize(("count", "width"), [(5, 3), (200, 1), (200, 2)])
def test_a_condition_as_an_index(dtype, count, width):
    fused(
        lambda table, flags, x: (table[flags.long() % 4], table.index_select(0, (x > 0.5).int())),
        lambda: [(torch.arange(4 * width).view(4, -1) % 5).to(dtype), torch.rand(count) < 0.5, torch.rand(count)],
    )
