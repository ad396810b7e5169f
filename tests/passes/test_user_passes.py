"""Tests of the passes and lookasides that users write."""

import functools
import os
import zlib
from dataclasses import replace

import oracle
import pytest
import torch
import torch.nn.functional as F

from jitcore import InvalidTrace, TraceError, cache_info, jit, last_traces, lookaside, plan, replace_pattern

aten = torch.ops.aten


def rewritten(fn, make_args, *rule, executor="torch", **options):
    """Compare `fn` under a `replace_pattern` pass with eager, and return the forward's ops just after that pass."""

    def rewrite(trace):
        return replace_pattern(trace, *rule, **options)

    jitted = []

    def with_pass(fn):
        jitted.append(jit(fn, passes=[rewrite], executors=[executor], strict=True))
        return jitted[-1]

    program = oracle.calling(fn, make_args)
    for pair in zip(oracle.observe(program, lambda fn: fn), oracle.observe(program, with_pass), strict=True):
        oracle.assert_same(*pair)
    assert cache_info(jitted[0]) == (2, 1, 0)
    trace = next(trace for trace in last_traces(jitted[0]) if trace.stage == "rewrite")
    return [node.op.name.split(".")[-2] for node in trace.nodes]


def one(tracked=False):
    """Return a function that makes one transposed argument."""
    return lambda: (torch.randn(3, 4, device=oracle.DEVICE).t().requires_grad_(tracked),)


SILU = lambda x: x * torch.sigmoid(x), F.silu


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_every_match_is_replaced_in_either_order(executor):
    def twice(x):
        y = x.sigmoid() * x
        return y * y.sigmoid()

    assert rewritten(twice, one(), *SILU, executor=executor) == ["silu", "silu"]
    # The backward reads the sigmoids.
    assert rewritten(twice, one(True), *SILU, executor=executor) == ["sigmoid", "silu"] * 2


def test_a_parameter_is_one_value():
    assert rewritten(lambda x: x.exp() * x.sigmoid(), one(), *SILU) == ["exp", "sigmoid", "mul"]


def test_constants_are_matched_bound_and_checked():
    def fn(x):
        return x**2, x**3, x**4, torch.add(x, x, alpha=2), x + x

    assert rewritten(fn, one(), lambda x: x**2, lambda x: x * x) == ["mul", "pow", "pow", "add", "add"]
    assert rewritten(fn, one(), lambda x: x + x, lambda x: x * 2) == ["pow", "pow", "pow", "add", "mul"]
    rule = lambda x, n: x.pow(n), lambda x, n: x * x ** (n - 1)
    odd = rewritten(fn, one(), *rule, check=lambda x, n: n == 3 and not x.is_contiguous())
    assert odd == ["pow", "pow", "mul", "pow", "add", "add"]


def test_a_write_inside_a_match_leaves_it_alone():
    def fn(x):
        gate = x.sigmoid()
        return x.add_(1) * gate

    assert rewritten(fn, one(), *SILU) == ["sigmoid", "add_", "mul"]


def test_random_ops_are_never_matched():
    assert rewritten(lambda x: torch.rand_like(x) * 0, one(), lambda x: torch.rand_like(x) * 0, torch.zeros_like)[
        0
    ] == ("rand_like")


def test_the_replacement_gets_eagers_strides():
    assert "copy_" in rewritten(
        lambda x: x.exp().t().view(-1), one(), lambda x: x.exp(), lambda x: x.contiguous().exp()
    )


def negated_twice_and_written(x):
    return x.neg().neg().add_(1).sin()


def test_an_operand_stands_for_the_result_only_where_nobody_could_tell():
    rule = lambda x: -x.neg(), lambda x: x
    assert rewritten(lambda x: x.neg().neg()[1:].sin(), one(), *rule) == ["slice", "sin"]
    assert "copy_" in rewritten(lambda x: x.neg().neg(), one(), *rule)
    assert "copy_" in rewritten(negated_twice_and_written, one(), *rule)


def test_a_view_of_an_operand_is_left_alone():
    def fn(x):
        x.t().t().add_(1)
        return x * 2

    assert rewritten(fn, one(), lambda x: x.t().t(), torch.clone) == ["t", "t", "add_", "mul"]


def test_one_of_several_results():
    rule = lambda x, dim: aten.max(x, dim)[0], lambda x, dim: x.amax(dim)
    assert rewritten(lambda x: x.max(1)[0] + 1, one(), *rule) == ["amax", "add"]
    assert rewritten(lambda x: tuple(x.max(1)), one(True), *rule) == ["max", "amax"]


@torch.library.custom_op("jitcore_tests::linear_relu", mutates_args=())
def linear_relu(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return (x @ w).relu()


linear_relu.register_fake(lambda x, w: x.new_empty(len(x), w.shape[1]))


def test_a_custom_op_as_the_replacement():
    def arguments():
        return torch.randn(3, 4, requires_grad=True), torch.randn(4, 2, requires_grad=True)

    rule = lambda x, w: F.relu(x @ w), linear_relu
    assert rewritten(lambda x, w: (x @ w).relu().sum(0), arguments, *rule) == ["linear_relu", "sum"]


@pytest.mark.parametrize(
    ("pattern", "replacement", "mentions"),
    [
        (lambda x: x.softmax(0), torch.sin, "softmax appears in no lowered trace"),
        (lambda x: x.sine(), torch.sin, "sine appears in no lowered trace"),
        (lambda x: x, torch.sin, "result of one op"),
        (lambda x, y: x.sin(), torch.add, "does not use its parameter y"),
        (lambda x: x.sin() if x > 0 else x, torch.sin, "cannot branch"),
        (lambda x: x.sin(), lambda x: x.double(), "gives .*float64.* in place of .*float32"),
        (lambda x: x.sin(), lambda x: x.sin_(), "writes to one of its arguments"),
    ],
)
def test_a_bad_pattern_gets_a_clear_error(pattern, replacement, mentions):
    with pytest.raises(InvalidTrace, match=f"the pass 'rewrite' raised .*{mentions}"):
        rewritten(torch.sin, one(), pattern, replacement)


def defines_twice(trace):
    return replace(trace, nodes=[trace.nodes[0], *trace.nodes])


def reverses(trace):
    trace.nodes.reverse()
    return trace


def edits_a_node_in_place(trace):
    first, second = trace.nodes[:2]
    assert first.inputs
    first.args = second.outputs
    return trace


def moves_a_write(trace):
    return replace(trace, nodes=[trace.nodes[-1], *trace.nodes[:-1]])


def drops_an_input(trace):
    return replace(trace, inputs=(), nodes=[])


def sets_an_op(trace):
    trace.nodes[0].op = torch.cos
    return trace


@pytest.mark.parametrize(
    ("broken", "mentions"),
    [
        (defines_twice, "defined twice"),
        (reverses, "undefined"),
        (edits_a_node_in_place, "undefined"),
        (moves_a_write, "other writes"),
        (drops_an_input, "inputs"),
        (sets_an_op, "replace_pattern"),
    ],
)
def test_a_pass_that_breaks_the_trace_is_named(broken, mentions, monkeypatch):
    monkeypatch.delenv("JITCORE_VERIFY")
    f = jit(lambda x: (x.sin().cos(), x.add_(1)), passes=[lambda trace: trace, functools.partial(broken)])
    with pytest.raises(InvalidTrace, match=f"'{broken.__name__}'.*{mentions}"):
        f(torch.ones(2))


def test_a_lookaside_is_guarded_like_the_program():
    settings = {"gain": 2}

    def scaled(x, *, offset=0):
        return x * settings["gain"] * (os.getpid() > 0) + offset

    @lookaside(scaled)
    def recordable(x, *, offset=0):
        return x * settings["gain"] + offset

    f = jit(lambda x, fn: fn(x, offset=1), strict=True)
    for settings["gain"] in (2, 2, 3, 3):
        torch.testing.assert_close(f(x := torch.randn(3), scaled), scaled(x, offset=1))
    torch.testing.assert_close(f(x, lambda x, offset: x - offset), x - 1)
    assert cache_info(f) == (2, 3, 0)
    lookaside(scaled)(lambda x, offset: x * 0)
    assert not f(x, scaled).any()


def test_a_lookaside_may_call_the_original():
    def double(x):
        return x * 2

    lookaside(double)(lambda x: double(x) + 1)
    f = jit(lambda x: double(double(x)), strict=True)
    assert [f(torch.ones(1)).item() for _ in range(2)] == [7, 7] and double(1) == 2 and cache_info(f).hits == 1


def test_lookasides_for_methods_and_for_callables_written_in_c():
    class Meter:
        def scale(self, x):
            return x * (os.getpid() > 0) * self.gain

    meter, checksum = Meter(), functools.partial(zlib.crc32, b"")
    f = jit(lambda x, fn: meter.scale(x) + fn(), strict=True)
    meter.gain = 2
    with pytest.raises(TraceError, match="getpid"):
        plan(f, torch.ones(2), checksum)
    lookaside(Meter.scale)(lambda self, x: x * self.gain)
    lookaside(checksum)(lambda: 0)
    for meter.gain in (2, 2, 3):
        assert f(torch.ones(1), checksum).item() == meter.gain
    assert f(torch.ones(1), functools.partial(abs, -4)).item() == 7 and cache_info(f) == (1, 3, 0)
    with pytest.raises(TypeError, match="through its class"):
        lookaside(meter.scale)
    with pytest.raises(TypeError, match="function to replace"):
        lookaside("scale")
    with pytest.raises(TypeError, match="must be a function"):
        lookaside(Meter.scale)(None)
