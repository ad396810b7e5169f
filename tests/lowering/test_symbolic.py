"""Dynamic sizes and numbers become symbols, so that one recording and one kernel serve many calls."""

import itertools
import math
import random

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE
from programs.subclasses import Quantized

import jitcore
from jitcore import cache_info, jit, last_traces
from jitcore.ir import sizes


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def shapes_of(f):
    return [tuple(map(str, proxy.shape)) for proxy in last_traces(f)[-1].inputs]


@pytest.mark.parametrize(("dynamic", "misses"), [(None, 2), (True, 1), (False, 4)])
def test_what_dynamic_means(dynamic, misses):
    f = jit(lambda x: x.view(len(x), 2, -1).sum(1), dynamic=dynamic, strict=True)
    for rows in (3, 5, 8, 13):
        x = randn(rows, 6)
        torch.testing.assert_close(f(x), x[:, :3] + x[:, 3:])
    assert cache_info(f).misses == misses
    assert shapes_of(f) == [{None: ("s0", "6"), True: ("s0", "s1"), False: ("13", "6")}[dynamic]]


def test_strides_are_expressions_and_guards_say_why():
    f = jit(lambda x: x.permute(2, 0, 1) * 2 if x.shape[1] % 2 else x, strict=True)
    for rows, columns in ((2, 3), (4, 5), (6, 7)):
        f(randn(rows, columns, 4))
    (out,) = last_traces(f)[-1].outputs
    assert str(out.strides) == "(1, 4*s1, 4)" and "s1 % 2" in last_traces(f)[-1].prologue
    f(randn(6, 8, 4))
    assert "no longer true that" in jitcore.explain(f).splitlines()[-2] and "% 2" in jitcore.explain(f)


@pytest.mark.parametrize("compile_", [jit, lambda fn: torch.compile(fn, backend="jitcore")], ids=["jit", "backend"])
def test_mark_dynamic_needs_no_second_recording(compile_, monkeypatch):
    torch._dynamo.reset()
    recordings = []
    record = jitcore.runtime.cache.Cache._record
    monkeypatch.setattr(jitcore.runtime.cache.Cache, "_record", lambda *args: recordings.append(1) or record(*args))

    def program(x):
        return x.view(x.shape[0] * 2, -1).softmax(0) / x.shape[0]

    f = compile_(program)
    for rows in (3, 5, 8):
        torch._dynamo.mark_dynamic(x := randn(rows, 4), 0)
        torch.testing.assert_close(f(x), program(x), check_stride=True)
    assert len(recordings) == 1


def test_a_learning_rate_and_a_step_are_arguments_of_one_kernel():
    def program(jit):
        f, p = jit(lambda p, g, lr, step: p.add_(g * step, alpha=-lr * 0.5**step)), randn(8, dtype=torch.float64)
        for step in range(2, 9):
            yield f(p, randn(8, dtype=torch.float64), 0.1 / step, step)

    (f,) = oracle.check(program, "triton")
    assert cache_info(f).misses == 2 and len(oracle.kernels(f)[0]) == 1


LAYOUTS = {
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "columns": lambda x: (x * x).sum(0),
    "transposed": lambda x: x.t().contiguous().sin(),
    "cat": lambda x: torch.cat([x, x[1:] * 2, x]).cos(),
    "gather": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_one_kernel_serves_sizes_far_apart(name):
    shapes = [(3, 4), (9, 10), (4, 70), (300, 5), (3, 9000), (33, 17), (4, 2)]
    (f,) = oracle.check(
        oracle.calling(LAYOUTS[name], [lambda s=s: [randn(*s, requires_grad=True)] for s in shapes]), "triton"
    )
    assert cache_info(f).misses == 2
    assert all("size0" in source for source in oracle.kernels(f)[0].values()) and oracle.kernels(f)[0]


def test_a_long_column_sum_of_changing_length_is_split():
    calls = [lambda n=n: [randn(n, 40)] for n in (2000, 2100, 2049, 7)]
    (f,) = oracle.check(oracle.calling(lambda x: x.sum(0), calls), "triton")
    assert cache_info(f).misses == 2 and len(oracle.kernels(f)[0]) == 2


def test_dequantization_is_part_of_a_kernel():
    def make(rows):
        codes = torch.randint(-99, 99, (6, 16), dtype=torch.int8, device=DEVICE)
        return [randn(rows, 16), Quantized(codes, randn().abs(), 3)]

    (f,) = oracle.check(oracle.calling(F.linear, [lambda n=n: make(n) for n in (4, 5, 7, 9)]), "triton")
    trace = last_traces(f)[-1]
    (kernel,) = (node for node in trace.nodes if node.op.name in trace.kernels)
    assert {value.dtype for value in kernel.inputs} == {torch.int8, torch.float32}, trace
    assert [node.op.name for node in trace.nodes if node.op.name.startswith("aten.")] == ["aten.mm.default"]
    assert cache_info(f).misses == 2


def test_a_library_op_that_disagrees_with_its_fake_kernel_is_named():
    @torch.library.custom_op("jitcore_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x[: len(x) // 2].clone()

    halve.register_fake(lambda x: x.new_empty(x.shape[0] - 3))  # right for 5 and 6 alone
    f = jit(lambda x: halve(x) * 2, strict=True)
    for length in (5, 6, 10):
        x = randn(length)
        torch.testing.assert_close(f(x), x[: length // 2] * 2)
    assert "jitcore_test.halve" in jitcore.explain(f)


def test_the_algebra_of_sizes_agrees_with_integers():
    rng = random.Random(0)
    symbols = [sizes.Symbol(name, 5, 2) for name in "ab"]
    points = [dict(zip(symbols, values)) for values in itertools.product((2, 3, 7, 40), repeat=2)]

    def polynomial():
        terms = (math.prod(map(sizes.of, rng.choices(symbols, k=rng.randrange(3)))) for _ in range(rng.randint(1, 3)))
        return sum(term * rng.choice([1, 1, 2, 4, -1]) for term in terms)

    proved = 0
    for _ in range(500):
        p, q = polynomial(), polynomial()
        pairs = [(sizes.evaluate(p, point), sizes.evaluate(q, point)) for point in points]
        assert [sizes.evaluate(p * q - p, point) for point in points] == [m * n - m for m, n in pairs]
        if sizes.below(p, q):
            proved += 1
            assert all(m < n for m, n in pairs)
        if sizes.below(0, q):
            assert [sizes.evaluate(p // q, x) for x in points] == [m // n for m, n in pairs]
            assert [sizes.evaluate(p % q, x) for x in points] == [m % n for m, n in pairs]
            assert sizes.divides(q, p * q) and (not sizes.divides(q, p) or all(m % n == 0 for m, n in pairs))
    assert proved > 50
    with pytest.raises(sizes.Undecided):
        bool(sizes.of(symbols[0]) < sizes.of(symbols[1]))
