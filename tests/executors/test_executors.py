"""Executors that users write: claims on ops and on regions, and all that they can get wrong."""

import copy
import operator
import pickle
import subprocess
import sys
from collections import Counter

import oracle
import pytest
import torch
import torch.nn.functional as F
from custom_executors import Regions, claiming, fail, from_call, softmax, softmax_backward, tracked
from torch import nn
from torch.utils.checkpoint import checkpoint

from jitcore import Executor, KernelWarning, cache_info, jit, last_backward_traces, last_traces, plan
from jitcore.backend import backend as jitcore_backend

aten = torch.ops.aten


def agrees(fn, make_args, executor, calls=3, **options):
    (f,) = oracle.check(oracle.calling(fn, make_args, calls, **options), executor, exact_strides=True)
    return f


def gradients_agree(fn, make_args, executor):
    """As `agrees`, for the strides of gradients too, and for a cotangent of stride 0."""

    def program(jit):
        f = jit(fn)
        for _ in range(3):
            out = f(*(args := make_args()))
            yield out, torch.autograd.grad(sum(t.sum() for t in oracle.tensors_in(out)), args)

    return oracle.check(program, executor)[0]


def ops(traces):
    return [node.op.name for node in traces[-1].nodes]


def test_a_claim_without_a_backward_leaves_the_derivative_to_torch():
    executor = claiming(torch.softmax, softmax)
    f = agrees(lambda x: torch.softmax(x * 2, 0).sin(), lambda: (tracked(5, 3).t(),), executor)
    assert executor.calls["run"] == 3 and "aten._softmax.default" not in ops(last_traces(f))
    assert "aten._softmax_backward_data.default" in ops(last_backward_traces(f))


def test_a_claim_with_a_backward_replaces_both():
    strides = []

    def backward(grad, x, dim):
        strides.append(grad.stride())
        return softmax_backward(grad, x, dim)

    executor = claiming(torch.Tensor.softmax, softmax, backward=backward)
    f = gradients_agree(lambda x: x.softmax(dim=1), lambda: (tracked(3, 5),), executor)
    assert strides == [(5, 1)] * 3 and not any(
        "aten" in op for op in ops(last_traces(f)) + ops(last_backward_traces(f))
    )
    steps = plan(f, x := tracked(3, 5))
    assert [step.executor for step in (*steps.forward, *steps.backward)] == [
        "mine"
    ] * 2 and steps.saved_bytes == x.nbytes


def test_gradients_follow_the_parameters_of_the_backward():
    def backward(grad, x, weight, bias=None):
        return grad @ weight, grad.t() @ x, grad.sum(0)

    def fn(x, w, b):
        return F.linear(x, bias=b, weight=w), F.linear(w, w), F.linear(x.detach(), w)

    executor = claiming(F.linear, lambda x, weight, bias=0: x @ weight.t() + bias, backward=backward)
    f = gradients_agree(fn, lambda: (tracked(2, 4), tracked(3, 4), tracked(3)), executor)
    assert not any("mm" in op for op in ops(last_traces(f)) + ops(last_backward_traces(f)))


def test_lists_of_tensors_and_several_results():
    executor = claiming(torch.cat, lambda parts: torch.vstack(parts), backward=lambda grad, parts: [grad.split(2)])

    def sort_backward(grads, x):
        assert grads[1] is None
        return torch.zeros_like(x).scatter(-1, x.argsort(), grads[0])

    executor.claim(torch.sort, lambda x: (x.gather(-1, x.argsort()), x.argsort()), backward=sort_backward)
    # Eager's two gradients are views of one tensor, while an executor's results are given memory of their own.
    f = agrees(
        lambda x, y: torch.sort(torch.cat([x, y])),
        lambda: (tracked(2, 4), tracked(2, 4)),
        executor,
        gradients_apart=True,
    )
    assert not any("aten" in op for op in ops(last_traces(f)) + ops(last_backward_traces(f)))


def test_an_op_that_checks_its_indices_is_not_run_as_well():
    def loss(x, target):
        return (x.logsumexp(1) - x.gather(1, target[:, None])[:, 0]).mean()

    def backward(grad, x, target):
        return (x.softmax(1) - F.one_hot(target, x.shape[1])) * grad / len(x)

    executor = claiming(F.cross_entropy, loss, backward=backward)
    f = agrees(F.cross_entropy, lambda: (tracked(4, 6), torch.randint(6, (4,))), executor)
    assert not any("aten" in op for op in ops(last_traces(f)))
    with pytest.raises(IndexError):  # the program's own error, which is no fault of the executor's
        f(tracked(4, 6), torch.full((4,), 6))


@pytest.mark.parametrize("op", [torch.index_select, aten.index_select])
def test_an_unused_result_still_raises(op):
    f = jit(lambda x, i: (torch.index_select(x, 0, i), x + 1)[1], executors=[claiming(op, torch.index_select)])
    f(torch.ones(2), torch.tensor([1]))
    with pytest.raises(IndexError):
        f(torch.ones(2), torch.tensor([5]))


def test_a_result_that_torch_leaves_out_may_be_left_out():
    def fn(x, weight):
        return F.batch_norm(x, None, None, weight, training=True)

    executor = claiming(aten.native_batch_norm_backward, aten.native_batch_norm_backward)
    agrees(fn, lambda: (torch.randn(4, 3), tracked(3)), executor)
    assert executor.calls["run"] == 3


def test_a_python_operator():
    executor = claiming(operator.matmul, torch.mm)
    f = agrees(lambda x: (x @ x).sin(), lambda: (tracked(3, 3),), executor)
    assert executor.calls["run"] == 3 and "aten.mm.default" not in ops(last_traces(f))


def test_attention_without_dropout():
    executor = claiming(F.scaled_dot_product_attention, lambda q, k, v: softmax(q @ k.mT / 8**0.5, -1) @ v)
    agrees(F.scaled_dot_product_attention, lambda: [tracked(2, 5, 3, 8).transpose(1, 2) for _ in "qkv"], executor)
    assert executor.calls["run"] == 3


def test_an_aten_op_is_claimed_forward_and_backward():
    executor = claiming(aten.mm, lambda a, b: (a[:, :, None] * b).sum(1))
    f = agrees(lambda x, w: F.linear(x, w).relu(), lambda: (tracked(2, 3, 4), tracked(5, 4)), executor)
    steps = plan(f, tracked(2, 3, 4), tracked(5, 4))
    assert [sum(s.executor == "mine" for s in side) for side in (steps.forward, steps.backward)] == [1, 2]


ORIGINAL_CALLS = Counter()


@torch.library.custom_op("jitcore_claims::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    ORIGINAL_CALLS["cube"] += 1
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("named", [cube, torch.ops.jitcore_claims.cube])
def test_a_custom_op(named, training):
    executor = claiming(named, lambda x: x * x * x, backward=(lambda grad, x: 3 * grad * x * x) if training else None)
    f = agrees(lambda x: cube(x + 1), lambda: (torch.randn(4, requires_grad=training),), executor)
    ORIGINAL_CALLS.clear()
    f(torch.randn(4, requires_grad=training))
    assert executor.calls["run"] == 4 and not ORIGINAL_CALLS


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := torch.softmax(x, 0))
        return y * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def overwrites_the_result(x):
    return torch.softmax(x.detach(), 0).mul_(x)


@pytest.mark.parametrize("backward", [None, softmax_backward])
@pytest.mark.parametrize(
    "fn",
    [
        Gated.apply,
        overwrites_the_result,
        lambda x: checkpoint(lambda y: torch.softmax(y, 0).exp(), x, use_reentrant=False),
        lambda x: torch.softmax(x, 0)[1:] if x.abs().sum() > 0 else x,
    ],
)
def test_a_claim_among_other_features(fn, backward):
    executor = claiming(torch.softmax, softmax, backward=backward)
    agrees(fn, lambda: (tracked(5, 3),), executor)
    assert executor.calls["run"] >= 3


def test_a_claim_between_fused_kernels_and_in_a_double_backward():
    executor = claiming(torch.softmax, softmax, backward=softmax_backward)
    f = jit(lambda x: torch.softmax(x.sin(), 0).exp(), executors=[executor, "triton"], strict=True)
    for create_graph in (False, False, True):
        x, seen = torch.randn(5, 3, device=oracle.DEVICE, requires_grad=True), []
        for fn in (f, f.__wrapped__):
            (grad,) = torch.autograd.grad(fn(x)[0].sum(), x, create_graph=create_graph)
            seen.append(torch.autograd.grad(grad.square().sum(), x) if create_graph else grad)
        torch.testing.assert_close(*seen)
    assert [step.executor for step in plan(f, x).forward] == ["triton", "mine", "triton"]


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_claim_runs_in_the_calls_mode(context):
    def backward(grad, a, b):
        return grad @ b.t(), a.t() @ grad

    def program(jit):
        f = jit(torch.mm)
        for _ in range(3):
            args = tracked(3, 4), tracked(4, 5)
            with context():
                out = f(*args)
            yield out, out.requires_grad and torch.autograd.grad(out.sum(), args)

    oracle.check(program, executor := claiming(torch.mm, torch.matmul, backward=backward))
    assert executor.calls["run"] == 3


def test_the_check_sees_layouts_and_the_next_executor_gets_the_rest():
    seen = []

    def check(x, dim):
        seen.append((tuple(x.shape), x.stride(), x.dtype, x.device.type, x.requires_grad, dim))
        return x.is_contiguous()

    first, second = claiming(torch.softmax, softmax, check=check), claiming(torch.softmax, softmax)
    f = jit(lambda x: torch.softmax(x, 0) + torch.softmax(x.t(), 1).t(), executors=[first, second], strict=True)
    for _ in range(3):
        torch.testing.assert_close(f(x := tracked(2, 3)), 2 * x.softmax(0))
    assert seen == [((2, 3), (3, 1), torch.float32, "cpu", True, 0), ((3, 2), (1, 3), torch.float32, "cpu", True, 1)]
    assert first.calls == second.calls == {"run": 3}


def test_honest_rounding_does_not_trip_the_comparison():
    def reversed_sum(x, dim):
        return x.flip(dim).cumsum(dim).select(dim, -1)

    executor = claiming(torch.sum, reversed_sum)
    executor.claim(torch.softmax, softmax, backward=softmax_backward)
    f = jit(
        lambda x: (torch.sum(x - x.mean(1, keepdim=True), 1), torch.softmax(x, 1)), executors=[executor], strict=True
    )
    for dtype in (torch.float32, torch.bfloat16, torch.float64) * 2:
        f(torch.randn(40, 300, dtype=dtype, requires_grad=True))[1].sum().backward()  # a gradient of pure noise
    assert cache_info(f) == (3, 3, 0)  # and a KernelWarning would have been an error


def test_regions_forward_and_backward():
    f = agrees(lambda x, w: (x.sin() @ w).softmax(0), lambda: (tracked(4, 3).t(), tracked(4, 2)), Regions())
    steps = plan(f, tracked(4, 3).t(), tracked(4, 2))
    assert [step.executor for step in steps.forward] == ["mine", "torch", "mine"] and steps.backward[
        0
    ].executor == "mine"


def test_a_region_that_is_declined_goes_on_without_a_warning():
    class OnlySines(Regions):
        def translate(self, kernel):
            return super().translate(kernel) if {n.op.name for n in kernel.region.nodes} == {"prims.sin"} else None

    f = jit(lambda x: (x.sin() @ x).exp(), executors=[OnlySines(), "triton"], strict=True)
    for _ in range(2):
        torch.testing.assert_close(f(x := torch.randn(3, 3, device=oracle.DEVICE)), (x.sin() @ x).exp())
    assert [step.executor for step in plan(f, x).forward] == ["mine", "torch", "triton"]


def scribble(result, inputs):
    inputs[0].mul_(2)
    return result


def one_buffer():
    buffer = torch.empty(4, 5)
    return lambda result, inputs: buffer.copy_(result)


DAMAGE = {
    "raises": (lambda: fail, "launch failed"),
    "raises later": (lambda: from_call(4, fail), "launch failed"),
    "values": (lambda: lambda result, inputs: result * 1.001, "elements differ"),
    "one value": (lambda: lambda result, inputs: result.masked_fill(result == result.max(), torch.nan), "1 elements"),
    "shape": (lambda: lambda result, inputs: result[:1], r"shape \[1, 5\] in place of .* shape \[4, 5\]"),
    "dtype": (lambda: lambda result, inputs: result.double(), "float64 .* in place of .*float32"),
    "dtype later": (lambda: from_call(4, lambda result, inputs: result.half()), "float16"),
    "device": (lambda: lambda result, inputs: result.to("meta"), "a meta tensor"),
    "type": (lambda: lambda result, inputs: result.numpy(), "a ndarray"),
    "writes an input": (lambda: scribble, "wrote to an input"),
    "reuses a buffer": (one_buffer, "same memory"),
}


def update(x, total):
    return torch.softmax(total.add_(x), 0)


def on_the_op(damage):
    return claiming(torch.softmax, lambda x, dim: damage(softmax(x, dim), [x]))


def on_the_region(damage):
    """The first input that it only reads comes first."""
    return Regions(lambda result, inputs: damage(result, inputs[::-1]))


@pytest.mark.parametrize("kind", [on_the_op, on_the_region])
@pytest.mark.parametrize("name", DAMAGE)
def test_a_failing_executor_is_named_once_and_ends_in_eagers_result(name, kind):
    make, mentions = DAMAGE[name]
    f = jit(update, executors=[kind(make())], strict=True)
    total, expected, results = torch.zeros(4, 5), torch.zeros(4, 5), []
    with pytest.warns(KernelWarning, match=f"the mine .*test_executors.py.*{mentions}") as caught:
        for _ in range(6):
            x = torch.randn(4, 5)
            results.append(
                [(f(given := x.clone(), total), given, total.clone()), (update(x, expected), x, expected + 0)]
            )
    torch.testing.assert_close(*zip(*results))
    assert len(caught) == 1 and cache_info(f) == (5, 1, 0)


@pytest.mark.parametrize("name", ["raises", "raises later", "values", "shape", "dtype"])
def test_a_failing_backward_ends_in_eagers_gradient(name):
    damage, mentions = DAMAGE[name][0](), DAMAGE[name][1]
    executor = claiming(torch.softmax, softmax, backward=lambda *args: damage(softmax_backward(*args), args))
    with pytest.warns(KernelWarning, match=f"the mine executor .* backward of torch.softmax.*{mentions}") as caught:
        agrees(lambda x: torch.softmax(x, 0), lambda: (tracked(4, 5),), executor, calls=6)
    assert len(caught) == 1 and executor.calls["run"] == 6


@pytest.mark.parametrize("translate", [lambda kernel: 1 / 0, lambda kernel: "source"])
def test_an_executor_that_fails_to_build(translate):
    class Broken(Executor):
        def translate(self, kernel):
            return translate(kernel)

    with pytest.warns(KernelWarning, match="the Broken kernel .* so torch runs it") as caught:
        agrees(update, lambda: (torch.randn(4, 5), torch.randn(4, 5)), Broken())
    assert len(caught) == 1


def test_a_failing_claim_goes_to_the_next_claim():
    second = claiming(torch.softmax, softmax)
    f = jit(lambda x: torch.softmax(x, 0), executors=[on_the_op(fail), second], strict=True)
    with pytest.warns(KernelWarning, match="launch failed"):
        for _ in range(3):
            torch.testing.assert_close(f(x := torch.randn(4)), x.softmax(0))
    assert second.calls["run"] == 3


@pytest.mark.parametrize("kind", [on_the_op, on_the_region])
@pytest.mark.parametrize("change", [lambda t: t.t().contiguous().t(), lambda t: torch.stack([t, t], -1)[..., 1]])
def test_wrong_strides_are_corrected(change, kind):
    executor = kind(lambda result, inputs: change(result))
    f = jit(lambda x: torch.softmax(x, 0).view(-1), executors=[executor], strict=True)
    for _ in range(3):
        torch.testing.assert_close(out := f(x := torch.randn(4, 5)), x.softmax(0).view(-1), check_stride=True)
    assert executor.calls["run"] == 3 and not out.storage_offset()


def test_a_result_that_is_an_input_is_copied():
    agrees(lambda x: torch.clone(x).add_(1), lambda: (torch.randn(3),), executor := claiming(torch.clone, lambda x: x))
    assert executor.calls["run"] == 3


@pytest.mark.parametrize(
    ("op", "fn", "options", "mentions"),
    [
        (F.dropout, lambda x: F.dropout(x, 0.5), {}, "random numbers"),
        (F.dropout, lambda x: F.dropout(x, 0.5), {"backward": lambda grad, x, p: grad}, "random numbers"),
        (aten.rand_like, lambda x: torch.rand_like(x) * x, {}, "random numbers"),
        (torch.Tensor.relu_, lambda x: (x + 1).relu_(), {}, "writes to an argument"),
        (torch.t, lambda x: torch.t(x) * 2, {}, "returns a view"),
        (torch.exp, torch.exp, {"check": lambda x: bool(x.sum() > 0)}, "its check raised"),
        (cube, cube, {}, "eager autograd"),
    ],
)
def test_what_cannot_be_claimed_is_left_to_torch_with_a_warning(op, fn, options, mentions):
    executor = claiming(op, fail, **options)
    with pytest.warns(KernelWarning, match=f"the mine executor .*{mentions}") as caught:
        agrees(fn, lambda: (tracked(4, 5),), executor)
    assert len(caught) == 1 and not executor.calls


@pytest.mark.parametrize(
    ("mistake", "error", "mentions"),
    [
        (lambda: Executor(3), TypeError, "non-empty string"),
        (lambda: Executor().claim(softmax, softmax), TypeError, "jitcore.lookaside"),
        (lambda: Executor().claim("softmax", softmax), TypeError, "torch operator"),
        (lambda: Executor().claim(torch.Tensor.__matmul__, torch.mm), ValueError, "operator.matmul"),
        (lambda: Executor().claim(torch.softmax, None), TypeError, "run must be a function"),
        (lambda: Executor().claim(torch.softmax, softmax, check=True), TypeError, "check must be a function"),
        (lambda: Executor().claim(aten.softmax, softmax), ValueError, "no lowered trace"),
        (lambda: Executor().claim(aten.mm, softmax, backward=softmax), ValueError, "differentiated before"),
        (lambda: jit(torch.sin, executors=[Executor("idle")]), ValueError, "idle would run nothing"),
        (lambda: jit(torch.sin, executors=[Regions]), TypeError, r"did you mean Regions\(\)"),
        (lambda: jit(torch.sin, executors=Regions()), TypeError, "must be a list"),
    ],
)
def test_mistakes_get_clear_errors(mistake, error, mentions):
    with pytest.raises(error, match=mentions):
        mistake()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_module_keeps_its_executors(clone):
    executor = Executor("mine")
    executor.claim(aten.addmm.default, torch.addmm)
    f, x = clone(jit(layer := nn.Linear(3, 3), executors=[executor], strict=True)), torch.randn(2, 3)
    torch.testing.assert_close([f(x), f(x)], [layer(x)] * 2)
    assert [step.executor for step in plan(f, x).forward] == ["mine"]


def test_the_backend_of_torch_compile_takes_executors():
    executor = claiming(torch.softmax, softmax)
    f = jitcore_backend(torch.fx.symbolic_trace(lambda x: torch.softmax(x, 0)), [], {"executors": [executor]})
    for _ in range(3):
        torch.testing.assert_close(f(x := torch.randn(4)), x.softmax(0))
    assert executor.calls["run"] == 3


PLUGIN = """
import torch, jitcore
ready = jitcore.Executor("plugged")
ready.claim(torch.sigmoid, lambda x: 1 / (1 + (-x).exp()))
def make():
    return ready
"""
ENTRY_POINTS = """
[jitcore.executors]
plugged = jitcore_plugin:ready
made = jitcore_plugin:make
missing = jitcore_plugin:nothing
number = jitcore_plugin:torch.pi
"""


def test_an_installed_executor_is_found_by_name(tmp_path, monkeypatch):
    (tmp_path / "jitcore_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "jitcore_plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: jitcore-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="'nvfuser', 'cpp', 'torch', 'made', 'missing', 'number', 'plugged'"):
        jit(torch.sigmoid, executors=["pluged"])
    assert "jitcore_plugin" not in sys.modules
    for name in ("plugged", "made"):
        f = agrees(torch.sigmoid, lambda: (tracked(4),), name)
        assert plan(f, tracked(4)).forward[0].executor == "plugged"
    with pytest.raises(ImportError, match="jitcore_plugin:nothing"):
        jit(torch.sigmoid, executors=["missing"])
    with pytest.raises(TypeError, match="must give a jitcore.Executor"):
        jit(torch.sigmoid, executors=["number"])


def test_nvfuser_says_how_to_install_it():
    script = """
import sys
sys.modules["nvfuser_direct"] = None
import torch, jitcore
assert "triton" not in sys.modules and "torch._dynamo" not in sys.modules
f = jitcore.jit(lambda x: x.sin() * 2, executors=["nvfuser"], strict=True)
for _ in range(2):
    x = torch.randn(3)
    assert torch.equal(f(x), x.sin() * 2)
assert jitcore.cache_info(f).hits == 1
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert "KernelWarning" in errors and errors.count("pip install --pre torch==2.10.0 nvfuser-cu128-torch210") == 1
