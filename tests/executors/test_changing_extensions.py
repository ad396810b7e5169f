"""Executors, claims and passes that users write, under sizes and numbers that change and under tensor subclasses."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from custom_executors import Regions, claiming, fail, from_call, softmax, softmax_backward, tracked
from programs.subclasses import opened, pair, quantized
from reproducers import reproduce

from jitcore import InvalidTrace, KernelWarning, cache_info, explain, jit, last_traces, plan, replace_pattern
from jitcore.executors.common import lru_cache
from jitcore.executors.triton.variant import Binary
from jitcore.ir.trace import symbols_in

aten = torch.ops.aten
ROWS = (3, 4, 6, 7, 6, 8)


def agrees(fn, make, rows=ROWS, **options):
    """Compare with eager for each of `rows`, and return the jitted function."""
    f = jit(fn, strict=True, **options)
    program = oracle.calling(fn, [lambda n=n: make(n) for n in rows])
    for both in zip(oracle.observe(program, lambda fn: fn), oracle.observe(program, lambda _: f), strict=True):
        oracle.assert_same(*both)
    return f


class Watching(Regions):
    def __init__(self, accepts=lambda shape: True, **options):
        super().__init__(**options)
        self.accepts, self.shapes = accepts, []

    def translate(self, kernel):
        region = kernel.region
        assert not region.symbols and not symbols_in(region.nodes, region.inputs)
        self.shapes.append(region.inputs[0].shape)
        return super().translate(kernel) if self.accepts(self.shapes[-1]) else None


@pytest.mark.parametrize("dynamic", [None, True])
def test_regions_forward_and_backward(dynamic):
    executor = Watching()
    f = agrees(
        lambda x, w, c: (x[1:] * c @ w).softmax(0) / len(x),
        lambda n: (tracked(5, n).t(), tracked(5, 2), n / 7),
        executors=[executor],
        dynamic=dynamic,
    )
    assert cache_info(f).misses == 2 and executor.calls["run"]


def test_a_region_is_translated_once_for_each_recent_size(monkeypatch):
    monkeypatch.setattr(lru_cache, "LIMIT", 2)
    executor = Watching()
    agrees(torch.sin, lambda n: [torch.randn(n)], (9, 3, 4, 3, 5, 3, 4), executors=[executor], dynamic=True)
    assert executor.shapes[:4] == [(3,), (4,), (5,), (4,)]


def test_a_region_that_is_declined_at_one_size_is_offered_at_the_next():
    even, rest = Watching(lambda shape: shape[0] % 2 == 0), Watching()
    f = agrees(torch.sin, lambda n: [torch.randn(n)], (9, 3, 4, 5, 6, 3), executors=[even, rest], dynamic=True)
    assert even.shapes == [(3,), (4,), (5,), (6,)] and rest.shapes == [(3,), (5,)]
    rest.name = "rest"
    assert [plan(f, torch.randn(n)).forward[0].executor for n in (2, 3)] == ["mine", "rest"]


@pytest.mark.parametrize("damage", [fail, lambda result, inputs: result + 1], ids=["raises", "values"])
@pytest.mark.parametrize("kind", ["region", "op"])
def test_a_failure_at_a_later_size_is_named_once(kind, damage):
    def at_six(result, inputs):
        return damage(result, inputs) if len(result) >= 6 else result

    on_op = claiming(torch.softmax, lambda x, dim: at_six(softmax(x, dim), [x]))
    with pytest.warns(KernelWarning, match="the mine") as caught:
        f = agrees(
            lambda x, total: torch.softmax(total[1:].add_(x), 0),
            lambda n: (torch.randn(n, 5), torch.randn(n + 1, 5)),
            executors=[Watching(damage=at_six) if kind == "region" else on_op],
        )
    assert len(caught) == 1 and cache_info(f).misses == 2


def test_a_symbolic_triton_kernel_that_fails_has_a_script(monkeypatch):
    launch, flaky = Binary.launch, from_call(4, fail)
    monkeypatch.setattr(Binary, "launch", lambda *args: flaky(launch(*args), ()))
    with pytest.warns(KernelWarning, match="launch failed") as caught:
        agrees(
            lambda x, c: x[1:].mul_(c).sin(),
            lambda n: (torch.randn(n, 5, device=oracle.DEVICE), n / 7),
            executors=["triton"],
        )
    assert len(caught) == 1 and reproduce(caught[0]) == ""


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_check_is_asked_for_each_size(dynamic):
    asked, ran, strides = [], [], []

    def check(x, dim):
        assert all(type(n) is int for n in (*x.shape, *x.stride()))
        asked.append(len(x))
        return len(x) != 7

    def backward(grad, x, dim):
        strides.append((len(x), grad.stride()))
        return softmax_backward(grad, x, dim)

    executor = claiming(
        torch.softmax, lambda x, dim: ran.append(len(x)) or softmax(x, dim), check=check, backward=backward
    )
    f = agrees(
        lambda x: torch.softmax(x * 2, 0).t().sin(),
        lambda n: [tracked(n, n + 1)],
        executors=[executor],
        dynamic=dynamic,
    )
    assert cache_info(f).misses == (1 if dynamic else 2) and set(asked) == set(ROWS)
    assert {6, 8} <= set(ran) and 7 not in ran and {*strides} == {(n, (n + 1, 1)) for n in ran}


@pytest.mark.parametrize("op", [torch.add, aten.add])
def test_a_claim_gets_the_numbers_of_each_call(op):
    seen = []

    def add(x, y, alpha=1):
        seen.append(alpha)
        return x + y * alpha

    executor = claiming(op, add, check=lambda x, y, alpha=1: type(alpha) in (int, float) and alpha != 3.5)
    fn = lambda x, c: torch.add(x, torch.add(x, x.detach(), alpha=len(x)), alpha=c)  # noqa: E731
    f = agrees(fn, lambda n: (torch.randn(n), n / 2), executors=[executor])
    assert cache_info(f).misses == 2 and {(type(n), n) for n in seen} >= {(float, 3.0), (float, 4.0), (int, 7)}
    assert 3.5 not in seen


def test_a_claim_gets_a_shape_that_changes():
    def backward(grad, x, shape):
        assert type(shape) is torch.Size and shape == x.shape[1:]
        with torch.enable_grad():
            return torch.autograd.grad(F.layer_norm(x.requires_grad_(), shape), x, grad)

    executor = claiming(F.layer_norm, F.layer_norm, backward=backward)
    f = agrees(lambda x: F.layer_norm(x, x.shape[1:]), lambda n: [tracked(2, n)], executors=[executor])
    assert cache_info(f).misses == 2 and executor.calls["run"]


def silu(trace):
    return replace_pattern(trace, lambda x: x * x.sigmoid(), F.silu, check=lambda x: x.is_floating_point())


def ops_after(f, stage):
    return [node.op.name for trace in last_traces(f) if trace.stage == stage for node in trace.nodes]


def test_the_ops_inside_a_subclass_are_claimed_rewritten_and_fused():
    claims, regions = claiming(aten.mm, torch.mm), Watching()
    claims.claim(F.linear, fail, check=fail)  # what it means for a subclass is up to the subclass

    def fn(x, w):
        return (y := F.linear(x, w)) * y.sigmoid()

    f = jit(fn, executors=[claims, regions], passes=[silu], strict=True)
    for n in ROWS:
        args = pair(n, 4), quantized(5, 4)
        oracle.assert_same(*(oracle.snapshot(opened(g(*args))) for g in (fn, f)))
    assert cache_info(f).misses == 2 and claims.calls["run"] and regions.calls["run"]
    assert ops_after(f, "silu").count("aten.silu.default") == 2


RULES = {
    "strides": (lambda x, c: x.t().exp(), lambda x: x.exp(), lambda x: x.contiguous().exp(), "copy_"),
    "a size": (lambda x, c: x.mean([0]), lambda x: x.mean([0]), lambda x: x.sum(0) / x.shape[0], "sum"),
    "a float": (lambda x, c: x * c, lambda x, c: x * c, lambda x, c: -(x * -c), "neg"),
    "a shape": (
        lambda x, c: x[1:].view(-1, 5).repeat(len(x) // 2, 1),
        lambda x, r: x.repeat(r),
        lambda x, r: -(-x).repeat(r),
        "neg",
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_replacement_keeps_the_symbols(name):
    fn, pattern, replacement, mark = RULES[name]

    def rewrite(trace):
        return replace_pattern(trace, pattern, replacement)

    f = agrees(fn, lambda n: (tracked(n + 2, 5), n / 7), passes=[rewrite])
    assert cache_info(f).misses == 2 and any(f".{mark}." in op for op in ops_after(f, "rewrite")), explain(f)


def compares(trace):
    return silu(trace) if trace.inputs[0].shape[0] > 5 else trace


def checks(trace):
    return replace_pattern(trace, lambda x: x * x.sigmoid(), F.silu, check=lambda x: len(x) > 5)


def branches(trace):
    return replace_pattern(trace, lambda x: x * x.sigmoid(), lambda x: F.silu(x) if x.shape[0] > 5 else x.sigmoid() * x)


@pytest.mark.parametrize("rewrite", [compares, checks, branches])
def test_a_pass_that_needs_a_size_gets_a_static_trace(rewrite):
    f = jit(lambda x: x * x.sigmoid(), passes=[rewrite], strict=True)
    for n in (3, 7, 4, 8, 4, 7):
        torch.testing.assert_close(f(x := torch.randn(n)), F.silu(x))
        assert ("aten.silu.default" in ops_after(f, rewrite.__name__)) == (n > 5)
    assert cache_info(f) == (2, 4, 0) and "kept its sizes fixed" in explain(f)


def test_a_match_that_turns_on_a_changing_float_is_left_alone():
    def rewrite(trace):
        return replace_pattern(
            trace, lambda x, c: x * c, lambda x, c: x + x, check=lambda x, c: not torch.is_tensor(c) and c == 2
        )

    assert cache_info(agrees(lambda x, c: x * c, lambda n: (torch.randn(2), n / 2), passes=[rewrite])).misses == 2


def test_a_mistake_in_a_pass_is_still_reported():
    with pytest.raises(InvalidTrace, match="ZeroDivisionError"):
        jit(torch.sin, passes=[lambda trace: 1 / 0], dynamic=True)(torch.randn(3))


def test_a_claim_inside_a_function_survives_the_static_compile():
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.softmax(x, 0)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    executor = claiming(torch.softmax, softmax)
    options = {"executors": [executor], "passes": [compares]}
    f = agrees(lambda x: Softmax.apply(torch.softmax(x, 1)), lambda n: [tracked(n, 2)], (3, 4, 4), **options)
    assert "kept its sizes fixed" in explain(f) and executor.calls["run"] == 4


def test_a_pass_that_needs_a_size_only_in_a_later_backward():
    def late(trace):
        return compares(trace) if trace.boxed and 0 in trace.inputs[-1].strides else trace

    f = jit(torch.sin, passes=[late], dynamic=True, strict=True)
    for n in (3, 4, 6):
        x = tracked(n)
        torch.testing.assert_close(torch.autograd.grad(f(x).sum(), x)[0], x.cos())
    assert cache_info(f).misses == 1
